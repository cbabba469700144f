"""RepFace's three stages in PyTorch: `compute_schedule`, `look_up_state` and `apply_rule`.

args.py defines the notation.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.checks import check_range
from fastloss.ops.margin_softmax.per_sample import compute_cosines, get_update_mask, is_known_in_range
from fastloss.ops.repface import args as constants
from fastloss.ops.repface.args import RepFaceConfig, RepFaceInput, RepFaceOutput, RepFaceState, Schedule, StateLookup
from fastloss.ops.repface.bank import MIN_SCORE, record_samples
from fastloss.ops.repface.suspects import SuspectThresholds
from fastloss.ops.rng import AUXILIARY_CLASSES


class NoiseEstimates(NamedTuple):
    """What a call knows from the calls before it."""

    top1_cosine: Tensor  # u
    noise_odds: Tensor  # that a label is wrong
    uniform_fraction: Tensor  # of those odds
    similar_odds: Tensor  # the rest of them
    top1_gap: Tensor  # the mean of c_y - c_n over the top-1 samples, in units of u
    attained_gap: Tensor  # its slow average, as a difference of cosines
    flip_rate: Tensor
    confidence: Tensor  # from 0 to 1: how far the nearest class can be relied on
    trust: Tensor  # from 0 to 1: the minimum weight of a sample that is near no class


def _compute_ratios(averages: Tensor) -> Tensor:
    """[FAST and SLOW, NUM_ESTIMATES]; 0 for an estimate with no observations."""
    return averages[:, 0] / averages[:, 1].clamp_min(constants.MIN_DENOMINATOR)


def estimate_noise_rate(averages: Tensor) -> Tensor:
    """The larger of two underestimates: one misses memorized wrong labels, and the other those with a small gap."""
    slow = _compute_ratios(averages)[constants.SLOW]
    return torch.maximum(slow[constants.UNIFORM_NOISE_RATE], slow[constants.FLAGGED_RATE]).clamp_max(1)


def estimate_noise(averages: Tensor, progress: Tensor) -> NoiseEstimates:
    fast, slow = _compute_ratios(averages)
    # A correct label that is not learned yet looks wrong too, so a rate that is still falling is extrapolated.
    rates = (fast + (fast - slow).clamp_max(0)).clamp(0, constants.MAX_NOISE_RATE)
    agreement_range = constants.MAX_AGREEMENT - constants.MIN_AGREEMENT
    confidence = (
        ((slow[constants.AGREEMENT] - constants.MIN_AGREEMENT) / agreement_range).maximum(progress).clamp_max(1)
    )
    noise_rate = torch.maximum(fast[constants.UNIFORM_NOISE_RATE], fast[constants.FLAGGED_RATE])
    noise_rate = torch.add(noise_rate, fast[constants.FLIP_RATE], alpha=constants.TRUST_FLIP_WEIGHT)
    trust = (constants.MAX_TRUST_RATE - noise_rate) / (constants.MAX_TRUST_RATE - constants.MIN_TRUST_RATE)
    uniform_rate, u = rates[constants.UNIFORM_NOISE_RATE], fast[constants.TOP1_COSINE]
    uniform_odds = uniform_rate / (1 - uniform_rate) + constants.MIN_NOISE_ODDS
    similar_odds = rates[constants.SIMILAR_NOISE_RATE] * confidence * constants.SIMILAR_ODDS_WEIGHT
    u = torch.where(u == 0, constants.INITIAL_TOP1_COSINE, u.clamp_min(constants.MIN_TOP1_COSINE))
    noise_odds = uniform_odds + similar_odds
    return NoiseEstimates(
        top1_cosine=u,
        noise_odds=noise_odds,
        uniform_fraction=uniform_odds / noise_odds,
        similar_odds=similar_odds,
        top1_gap=1 - fast[constants.NEGATIVE_COSINE] / u,
        attained_gap=slow[constants.TOP1_COSINE] - slow[constants.NEGATIVE_COSINE],
        flip_rate=slow[constants.FLIP_RATE],
        confidence=confidence,
        trust=trust.clamp(0, 1),
    )


def compute_suspect_thresholds(averages: Tensor) -> SuspectThresholds:
    """The fixed rule's thresholds apply until some sample has been top-1."""
    slow, noise_rate = _compute_ratios(averages)[constants.SLOW].tolist(), estimate_noise_rate(averages).item()
    u, negative_cosine = slow[constants.TOP1_COSINE], slow[constants.NEGATIVE_COSINE]
    if u <= 0:
        return SuspectThresholds()
    # With little noise, most samples with a positive gap are merely hard. With few flips, most wrong ones are outliers.
    min_gap = u * (0.4 - 0.2 * min(1, noise_rate / 0.1))
    fraction = 0.8 - 0.5 * min(1, slow[constants.FLIP_RATE] / max(noise_rate, constants.MIN_DENOMINATOR))
    min_cosine = slow[constants.CHANCE_COSINE] + negative_cosine + fraction * (u - negative_cosine)
    return SuspectThresholds(min_gap, min_cosine, u)


def compute_search_threshold(averages: Tensor, is_correcting: Tensor) -> Tensor:
    """In a sampled call, only a sample with c_y below this and c_n above it can be relabeled. -inf while cleaning."""
    fast = _compute_ratios(averages)[constants.FAST]
    centered_threshold = fast[constants.NEGATIVE_COSINE].lerp(fast[constants.TOP1_COSINE], constants.SEARCH_FRACTION)
    threshold = fast[constants.CHANCE_COSINE] + centered_threshold.clamp_min(constants.MIN_TOP1_COSINE)
    return torch.where(is_correcting, threshold, -torch.inf)


def _has_learned(state: RepFaceState, config: RepFaceConfig) -> Tensor:
    """Whether enough samples are top-1. A run that is at its full margin already needs more of them."""
    fixed_rate, adaptive_rate = constants.FIXED_START_RATE, constants.ADAPTIVE_START_RATE
    if not config.adaptive:
        return state.top1_rate > fixed_rate + config.chance_top1_rate
    return state.top1_rate > adaptive_rate + config.chance_top1_rate + (fixed_rate - adaptive_rate) * state.progress


def compute_schedule(state: RepFaceState, config: RepFaceConfig, labels: Tensor, indices: Tensor | None) -> Schedule:
    """Also checks the `indices` of the valid samples, before the call changes any state."""
    if indices is not None and not is_known_in_range(indices, 0, state.num_samples):
        check_range("indices", indices, state.num_samples, labels < 0)
    is_correcting, start = state.correcting > 0, config.correction_start
    if start is not None:
        is_correcting = is_correcting | (
            _has_learned(state, config) if isinstance(start, str) else state.calls >= start
        )
    if not config.adaptive:
        return Schedule(is_correcting)
    remaining = 1 - state.progress
    scale = state.scale - (state.scale - config.initial_scale).clamp_min(0) * remaining
    return Schedule(is_correcting, scale, 1 - (1 - constants.INITIAL_MARGIN_STRENGTH) * remaining)


def _draw_auxiliary_cosines(inputs: RepFaceInput, class_start: int, count: int) -> Tensor:
    labels, num_classes = inputs.labels, inputs.num_classes
    draws, valid_counts = inputs.rng.draw_integers(AUXILIARY_CLASSES, 2 * count), (labels >= 0).cumsum(0)
    samples = torch.searchsorted(valid_counts, draws[:count] % valid_counts[-1].clamp_min(1), right=True)
    samples = samples.clamp_max(labels.shape[0] - 1)
    wrong_classes = (labels[samples] + 1 + draws[count:] % (num_classes - 1)) % num_classes
    x_normalized = inputs.x_normalized[samples]
    return compute_cosines(x_normalized, wrong_classes, inputs.weight, inputs.sub_centers, class_start)[0]


def _find_local_classes(labels: Tensor, state: RepFaceState) -> tuple[Tensor, Tensor]:
    """Whether this rank holds each label's class, and its rank-local index or else 0."""
    indices = labels - state.class_start
    is_local = (indices >= 0) & (indices < state.class_rates.shape[0])
    return is_local, indices * is_local


def look_up_state(inputs: RepFaceInput, state: RepFaceState, config: RepFaceConfig) -> StateLookup:
    """Reads this rank's class rates, and records the batch in this rank's part of the bank."""
    labels, c_y, c_n = inputs.labels, inputs.target_cosine, inputs.nearest_cosine
    auxiliary_cosines = _draw_auxiliary_cosines(inputs, state.class_start, config.num_auxiliary)
    is_local, class_indices = _find_local_classes(labels, state)
    class_rates = state.class_rates[class_indices].T * is_local
    if inputs.indices is None or state.bank is None:
        return StateLookup(auxiliary_cosines, F.pad(class_rates, (0, 0, 0, 1)), None)
    gap = c_n - c_y
    top_class, score = torch.where(gap > 0, inputs.nearest_class, labels), torch.maximum(c_y, c_n).clamp_min(MIN_SCORE)
    mask = get_update_mask(labels, gap) & inputs.schedule.is_correcting
    classes, probabilities, running_gap = record_samples(
        state.bank, inputs.indices, mask, labels, top_class, score, gap
    )
    values = torch.cat([class_rates, running_gap[None], probabilities.masked_fill(classes == labels[:, None], 0).T])
    return StateLookup(auxiliary_cosines, values, classes.T.long().contiguous())


def _update_class_rates(
    state: RepFaceState, labels: Tensor, mask: Tensor, is_above_threshold: Tensor, is_top1: Tensor
) -> None:
    """Moves each class's rates toward their values over its samples in `mask`."""
    is_local, class_indices = _find_local_classes(labels, state)
    sorted_indices, order = class_indices.sort()
    flags = torch.stack([is_above_threshold, is_top1, is_local], 1) & (mask & is_local)[:, None]
    cumulative = F.pad(flags[order].cumsum(0), (0, 0, 1, 0))
    stops, starts = (
        torch.searchsorted(sorted_indices, class_indices, right=True),
        torch.searchsorted(sorted_indices, class_indices),
    )
    sums = cumulative[stops] - cumulative[starts]
    rates, count = state.class_rates[class_indices], sums[:, 2:].float()
    momentum = 1 - constants.CLASS_RATE_DECAY**count
    state.class_rates[class_indices] = rates + momentum * (sums[:, :2] / count.clamp_min(1) - rates)


def _compute_noise_probability(
    gap: Tensor, running_gap: Tensor, negative_cosine: Tensor, estimates: NoiseEstimates
) -> Tensor:
    """The adaptive rule's probability that each label is wrong. `negative_cosine` is c_n - mu in units of u."""
    # An outlier is far from every class, and a wrong label that is being memorized had a larger gap before.
    u, surplus = estimates.top1_cosine, negative_cosine - constants.MIN_NEGATIVE_COSINE
    max_gap = torch.maximum(gap / u - surplus.clamp_max(0), running_gap / u)
    score = torch.addcmul(max_gap, estimates.uniform_fraction, surplus.clamp_min(0), value=-constants.NEGATIVE_DISCOUNT)
    # Where the classes are crowded, a flip to a similar class has a gap as small as that of the top-1 samples.
    crowding = 1 - estimates.top1_gap.clamp(constants.MIN_TOP1_GAP, constants.MAX_TOP1_GAP) / constants.MAX_TOP1_GAP
    odds_range = constants.MAX_SIMILAR_ODDS - constants.MIN_SIMILAR_ODDS
    similar_weight = ((estimates.similar_odds - constants.MIN_SIMILAR_ODDS) / odds_range).clamp(0, 1)
    tau = (constants.TAU_INTERCEPT - constants.TAU_SLOPE * estimates.noise_odds.log()).clamp_min(constants.MIN_TAU)
    score = score / (1 - crowding * similar_weight) - tau
    return (score / constants.RAMP_WIDTH + 0.5).clamp(0, 1) * (max_gap > 0)


def _compute_next_progress(
    state: RepFaceState, config: RepFaceConfig, is_correcting: Tensor, attained_gap: Tensor
) -> Tensor:
    if not config.adaptive:
        return torch.ones_like(state.progress)
    has_learned, gap_range = _has_learned(state, config), constants.MAX_ATTAINED_GAP - constants.MIN_ATTAINED_GAP
    margin: Tensor | float = constants.MAX_MARGIN
    if state.margin is not None:
        margin = state.margin.float().clamp(constants.MIN_DENOMINATOR, constants.MAX_MARGIN)
    target = (attained_gap / margin - constants.MIN_ATTAINED_GAP) / gap_range * (has_learned | is_correcting)
    return torch.add(state.progress, has_learned, alpha=constants.MIN_PROGRESS_STEP).maximum(target).clamp_max(1)


def apply_rule(inputs: RepFaceInput, lookup: StateLookup, state: RepFaceState, config: RepFaceConfig) -> RepFaceOutput:
    """Computes every sample's weight and target, and updates the running state other than the bank."""
    labels, c_y, c_n = inputs.labels, inputs.target_cosine, inputs.nearest_cosine
    is_correcting, scale, _ = inputs.schedule
    estimates, mu, gap = estimate_noise(state.averages, state.progress), lookup.auxiliary_cosines.mean(), c_n - c_y
    u, threshold, mask = estimates.top1_cosine, mu + config.alpha, get_update_mask(labels, gap)
    is_above_threshold, is_top1, centered_c_y, centered_c_n = c_y > threshold, gap <= 0, c_y - mu, c_n - mu

    is_cleaned, is_corrected = mask & ~is_above_threshold, mask & is_correcting
    if config.protect_classes:
        above_threshold_rate = lookup.values[constants.ABOVE_THRESHOLD_RATE]
        min_top1_rate: Tensor | float = constants.MIN_CLASS_RATE
        if config.adaptive:
            min_top1_rate = constants.MIN_RELATIVE_TOP1_RATE * state.top1_rate * above_threshold_rate
        is_cleaned = is_cleaned & (above_threshold_rate > constants.MIN_CLASS_RATE)
        is_corrected = is_corrected & (lookup.values[constants.CLASS_TOP1_RATE] > min_top1_rate)
    if config.adaptive:
        negative_cosine, running_gap = centered_c_n / u, lookup.values[constants.RUNNING_GAP]
        if config.tau is None:
            noise_probability = _compute_noise_probability(gap, running_gap, negative_cosine, estimates)
        else:
            noise_probability = (gap > config.tau).to(gap.dtype)
        reduction = torch.add(estimates.confidence, estimates.flip_rate, alpha=constants.RELABEL_SLOPE)
        fits_negative = negative_cosine > constants.RELABEL_THRESHOLD + 1 - reduction
        is_noisy = fits_negative & (torch.minimum(noise_probability, gap) > 0) & is_corrected
        # A small class would memorize its wrong labels while it is protected. The samples of a class that a similar
        # one has absorbed have a noise probability too, but they are near their own center.
        is_outlier = mask & (centered_c_y < constants.OUTLIER_THRESHOLD * u)
        outlier_drop = constants.OUTLIER_DOWNWEIGHT * noise_probability * is_outlier
        uncorrected_drop = torch.where(is_cleaned, 1, outlier_drop) * estimates.noise_odds.clamp_max(1)
        weight = 1 - torch.where(is_corrected, noise_probability * ~is_noisy, uncorrected_drop)
    else:
        assert config.tau is not None
        exceeds_tau = gap > config.tau
        noise_probability = torch.sigmoid(constants.SIGMOID_SLOPE * gap) * exceeds_tau
        is_noisy, weight = exceeds_tau & is_corrected, (is_correcting | ~is_cleaned).to(gap.dtype)
    # A sample of a minority mode is near no class until it is learned, and it is never learned if it is dropped.
    is_near_class = torch.maximum(centered_c_y, centered_c_n) > constants.NEAR_CLASS_THRESHOLD * u
    trust = estimates.trust.to(gap.dtype) * ~is_near_class if config.tau is None else torch.zeros_like(gap)
    kept_weight = torch.where(is_correcting, weight, weight * (1 - noise_probability))
    weight = weight.maximum(trust)
    is_ambiguous = (is_corrected & ~(is_top1 | is_noisy) & (weight > 0)).to(gap.dtype)
    targets = torch.stack(
        [
            weight if scale is None else weight * (state.scale / scale),  # so that the gradient keeps its magnitude
            torch.where(is_noisy, noise_probability, 0),
            is_ambiguous * (1 - config.beta) * (1 - trust),
            torch.add(is_ambiguous, is_noisy, alpha=constants.NOISY),
        ]
    )

    is_uniform = 2.0 * (c_y < lookup.auxiliary_cosines[: constants.MEDIAN_SAMPLE_SIZE].median())
    is_flipped, ones = is_near_class & (gap > constants.MIN_FLIP_GAP * u), torch.ones_like(gap)
    fractions = {  # each estimate's numerator and denominator, in the order of the estimates
        constants.UNIFORM_NOISE_RATE: (is_uniform, ones),
        constants.SIMILAR_NOISE_RATE: (is_flipped * (1 - is_uniform), is_near_class),
        constants.FLIP_RATE: (is_flipped, is_near_class),
        constants.TOP1_COSINE: (is_top1 * centered_c_y, is_top1),
        constants.NEGATIVE_COSINE: (is_top1 * centered_c_n, is_top1),
        constants.CHANCE_COSINE: (mu * ones, ones),
        constants.AGREEMENT: (kept_weight * (is_top1 | is_noisy), kept_weight),
        constants.FLAGGED_RATE: (noise_probability > 0, ones),
    }
    observations = torch.stack([fraction[part] for part in range(2) for fraction in fractions.values()])
    count = mask.sum()
    means, has_samples = (torch.where(mask, observations, 0).sum(1) / count.clamp_min(1)).float().view(2, -1), count > 0
    progress = _compute_next_progress(state, config, is_correcting, estimates.attained_gap)
    state.progress.copy_(torch.where(has_samples, progress, state.progress))
    top1_change = constants.TOP1_RATE_MOMENTUM * has_samples * (means[1, constants.TOP1_COSINE] - state.top1_rate)
    state.top1_rate.copy_(state.top1_rate + top1_change)
    state.calls.add_(has_samples)
    state.correcting.logical_or_(is_correcting & has_samples)
    batch_factor = (count / constants.FULL_BATCH_SIZE).clamp_max(1).sqrt()
    momenta = torch.stack([constants.FAST_MOMENTUM * batch_factor, constants.SLOW_MOMENTUM * batch_factor])
    averages = state.averages.lerp(means, momenta[:, None, None].float())
    state.averages.copy_(averages)
    _update_class_rates(state, labels, mask, is_above_threshold, is_top1)
    return RepFaceOutput(targets, threshold, averages)
