"""The RepFace head: it connects `ops.repface` to the stages of a margin softmax call."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from fastloss.checks import check_float, check_int
from fastloss.distributed import BatchExchange, get_shard_range
from fastloss.nn import pickling, step
from fastloss.nn.centers import MAX_NUM_CLASSES
from fastloss.nn.margin_softmax import DEFAULT_MARGIN, MarginSoftmaxLoss
from fastloss.nn.margins import Margin, move_scalar
from fastloss.nn.mining import Mining, MVSoftmax
from fastloss.nn.remapping import IndexMapping
from fastloss.nn.replay import guard_against_replay
from fastloss.nn.stateful import PER_CLASS_SUFFIX
from fastloss.nn.stats import RepFaceStats
from fastloss.nn.validation import Options
from fastloss.ops.margin_softmax.context import ForwardContext, LabelCorrection
from fastloss.ops.margin_softmax.function import find_nearest_negatives
from fastloss.ops.margin_softmax.per_sample import NEAREST, TARGET
from fastloss.ops.repface import kernels, rule
from fastloss.ops.repface.args import (
    FIXED_TAU,
    NUM_ESTIMATES,
    SOFT_PROBABILITIES,
    RepFaceConfig,
    RepFaceInput,
    RepFaceState,
    Schedule,
    StateLookup,
)
from fastloss.ops.repface.bank import BANK_KEYS, EMPTY, Bank, remap_classes_
from fastloss.ops.repface.suspects import SuspectThresholds, find_suspects
from fastloss.ops.rng import RngState
from fastloss.suspects import Suspects

CONFIG_NAMES = ("adaptive", "alpha", "tau", "beta", "protect_classes", "num_auxiliary", "correction_start", "shard")


class RepFaceLoss(MarginSoftmaxLoss):
    """A margin softmax that first drops, and later corrects, samples whose labels look wrong. See docs/repface.md.

    Args:
        num_classes: the number of classes.
        embedding_size: the length of an embedding.
        num_samples: the size of the data set. It enables the memory bank, which calls with `indices=` then fill.
        margin: as for `MarginSoftmaxLoss`. The adaptive rule warms it up as the samples attain it.
        scale: as for `MarginSoftmaxLoss`. The adaptive rule starts lower, and never exceeds it.
        mining: as for `MarginSoftmaxLoss`, but used only while correcting. "auto" is none for the adaptive rule, and
            `MVSoftmax(1.1)` for the fixed one.
        adaptive: whether the thresholds, margin and scale follow the training and the estimated noise. False is the
            paper's rule with fixed thresholds.
        alpha: while cleaning, how far a sample's cosine with its label must exceed the cosine with a random class.
        tau: how far the cosine with another class must exceed the label's for the label to count as wrong. None adapts
            it, or is 0.2 for the fixed rule.
        beta: the fraction of an ambiguous sample's target that stays with its label; more if `tau` adapts.
        num_auxiliary: the number of random cosines that each call draws.
        bank_slots: the number of classes that the bank stores for each sample, up to 16.
        correction_start: "auto", the number of training calls to clean for, or None to never correct.
        protect_classes: whether the samples of classes that are not learned yet are never dropped or relabeled.
        **options: the other options of `MarginSoftmaxLoss`, except `label_smoothing`.
    """

    stats_class = RepFaceStats
    share: Tensor  # the running top-1 rate
    correcting: Tensor
    progress: Tensor
    averages: Tensor
    class_rates: Tensor
    bank_classes: Tensor
    bank_scores: Tensor
    bank_labels: Tensor
    bank_doubts: Tensor  # the running gaps
    _cached_config: RepFaceConfig | None  # until one of `CONFIG_NAMES` is set

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        num_samples: int | None = None,
        margin: Margin = DEFAULT_MARGIN,
        scale: float = 64.0,
        mining: Mining | Literal["auto"] | None = "auto",
        adaptive: bool = True,
        alpha: float = 0.05,
        tau: float | None = None,
        beta: float = 0.9,
        num_auxiliary: int = 32,
        bank_slots: int = 4,
        correction_start: int | str | None = "auto",
        protect_classes: bool = True,
        **options: Any,
    ) -> None:
        if "label_smoothing" in options:
            raise TypeError("RepFaceLoss takes no label_smoothing, because it computes its own soft targets")
        if mining == "auto":
            mining = None if adaptive else MVSoftmax(1.1)
        check_int("num_classes", num_classes, 2, MAX_NUM_CLASSES)
        self.alpha, self.tau, self.beta, self.protect_classes = alpha, tau, beta, protect_classes
        self.adaptive, self.num_auxiliary, self.correction_start = adaptive, num_auxiliary, correction_start
        self._build_config(num_classes)  # validates the options before the weight is allocated
        self.num_samples = None if num_samples is None else check_int("num_samples", num_samples, 1)
        self.bank_slots = check_int("bank_slots", bank_slots, 1, 16)
        super().__init__(num_classes, embedding_size, margin=margin, scale=scale, mining=mining, **options)
        self._register_rule_state()

    def _register_rule_state(self) -> None:
        shard = self.shard
        with self.weight.device:
            self.register_state("share", 0)
            self.register_state("correcting", 0)
            self.register_state("progress", 0, if_absent=1)  # release 0.1.0 trained at the full margin
            self.register_state("averages", 0, (2, 2, NUM_ESTIMATES), if_absent=0)
            self.register_state("class_rates", 0, (shard.stop - shard.start, 2))
            if self.num_samples is not None:
                check_int("num_samples", self.num_samples, shard.world_size)
                self._sample_start, stop = get_shard_range(self.num_samples, shard.rank, shard.world_size)
                count = stop - self._sample_start
                self.register_state("bank_classes", EMPTY, (count, self.bank_slots), torch.int32, table=True)
                self.register_state("bank_scores", 0, (count, self.bank_slots), table=True)
                self.register_state("bank_labels", EMPTY, (count,), torch.int32, table=True)
                self.register_state("bank_doubts", 0, (count,), table=True)

    def _pack_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        del state["_cached_config"]
        state.pop("_sample_start", None)
        return super()._pack_attributes(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cached_config = None
        if self.num_samples is not None:
            self._sample_start = get_shard_range(self.num_samples, self.shard.rank, self.shard.world_size)[0]
        if pickling.is_from_0_1_0(state):  # it had only the fixed rule, and less running state
            self.adaptive = False
            self._register_rule_state()
            for name, spec in self.state_specs.items():
                setattr(self, name, state[name] if name in state else getattr(self, name).fill_(spec.if_absent))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in CONFIG_NAMES:
            self._cached_config, self._cached_backends = None, {}  # other kernels need their own self-test
        super().__setattr__(name, value)

    def _build_config(self, num_classes: int) -> RepFaceConfig:
        if isinstance(self.correction_start, str):
            if self.correction_start != "auto":
                raise ValueError(f"correction_start must be 'auto', a count or None, got {self.correction_start!r}")
        elif self.correction_start is not None:
            check_int("correction_start", self.correction_start, 0)
        for name, value in (("adaptive", self.adaptive), ("protect_classes", self.protect_classes)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        default_tau = None if self.adaptive else FIXED_TAU
        return RepFaceConfig(
            adaptive=self.adaptive,
            alpha=check_float("alpha", self.alpha, -2, 2),
            tau=default_tau if self.tau is None else check_float("tau", self.tau, 0, 2),
            beta=check_float("beta", self.beta, 0, 1),
            protect_classes=self.protect_classes,
            num_auxiliary=check_int("num_auxiliary", self.num_auxiliary, 1, 2**16),
            correction_start=self.correction_start,
            chance_top1_rate=0.8 / num_classes,
            initial_scale=2 * math.log(num_classes),  # enough for one class to outweigh all others
        )

    def _get_config(self) -> RepFaceConfig:
        if torch.compiler.is_compiling():
            return self._build_config(self.num_classes)
        if self._cached_config is None:
            self._cached_config = self._build_config(self.num_classes)
        return self._cached_config

    def _get_state(self) -> RepFaceState:
        bank = None
        if self.num_samples is not None:
            bank = Bank(self.bank_classes, self.bank_scores, self.bank_labels, self.bank_doubts, self._sample_start)
        margin: Any = self.margin
        m = margin._m if "m" in margin.settings and "m" + PER_CLASS_SUFFIX not in margin.state_specs else None
        if m is not None and m.device != self.share.device:
            m = move_scalar(m, self.share)
        return RepFaceState(
            calls=self.calls,
            scale=self._scale,
            margin=m,
            top1_rate=self.share,
            correcting=self.correcting,
            progress=self.progress,
            averages=self.averages,
            class_rates=self.class_rates,
            class_start=self.shard.start,
            num_samples=self.num_samples or 0,
            bank=bank,
        )

    def _configure_call(self, options: Options, indices: Tensor | None) -> tuple[Options, int | None]:
        if indices is not None and self.num_samples is None:
            raise ValueError("indices needs the memory bank: build the head with num_samples=len(dataset), got None")
        if not self.training:
            return options._replace(mining=None), None
        # With every sample's soft classes among the sampled ones, a sampled step would train like a full one, which is
        # worse where sampling helps. So under the adaptive rule only a sample that could be relabeled adds a class.
        has_soft_classes = indices is not None and not (self.adaptive and options.sample_rate < 1)
        return options, self.bank_slots if has_soft_classes else 0

    def _run_call(
        self, context: ForwardContext, options: Options, indices: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.training:
            loss, stats = super()._run_call(context, options, indices)
            ones = torch.ones_like(stats["nearest_cosine"])
            stats |= {"correcting": self.correcting > 0, "threshold": ones[0] * torch.nan}
            return loss, stats | {"sample_weights": ones, "category": 0 * ones, "averages": self.averages.clone()}

        config, state, batch, is_sampled = self._get_config(), self._get_state(), context.batch, options.sample_rate < 1
        training = step.begin_training(context, RngState(self.seed, state.calls), self._history, self.replica_group)
        decisions = training.decisions
        if "schedule" not in decisions:
            indices = None if indices is None else _gather_indices(context, training, indices)
            decisions["schedule"] = (kernels if context.use_kernels else rule).compute_schedule(
                state, config, training.labels, indices
            )
        context.is_mining, scale, context.margin_strength = decisions["schedule"]
        if scale is not None:
            context.args = context.args._replace(scale=scale.to(context.args.scale.dtype))
        # The fixed rule precedes a sampled forward pass, whose classes must include those of its soft targets.
        is_rule_first = is_sampled and not config.adaptive
        if is_rule_first:
            nearest = find_nearest_negatives(context, batch.labels >= 0)
        else:
            candidates = _find_relabel_candidates(context, training, state)[None] if is_sampled else None
            step.run_forward(context, options, training, candidates)
            nearest = batch.row_stats[NEAREST], context.nearest_class
        if "correction" not in decisions:
            call_config = config._replace(beta=1.0) if is_sampled and config.adaptive else config
            decisions["correction"] = _correct_labels(context, training, state, call_config, indices, *nearest)
        context.correction, stats = decisions["correction"]
        if is_rule_first:
            classes, soft_classes = nearest[1][None], context.correction.soft_classes
            step.run_forward(
                context, options, training, classes if soft_classes is None else torch.cat([classes, soft_classes])
            )
        stats = stats | {"labels": batch.labels, "row_stats": batch.row_stats}
        return step.compute_loss(context, options), stats | {"nearest_cosine": nearest[0], "nearest_class": nearest[1]}

    def _get_self_test_factory(self) -> Callable[..., MarginSoftmaxLoss]:
        names = "adaptive", "num_auxiliary", "bank_slots", "protect_classes"  # these select the kernels
        options = {name: getattr(self, name) for name in names}
        options["tau"] = None if self.tau is None else FIXED_TAU  # its value is a run-time argument of the kernels
        return functools.partial(RepFaceLoss, num_samples=1024, correction_start=0, **options)

    def _list_state_users(self) -> list[str]:
        return [type(self).__name__, *super()._list_state_users()]

    def _describe_setup(self) -> dict[str, str]:
        options = self._get_config()._asdict() | {"num_samples": self.num_samples, "bank_slots": self.bank_slots}
        return super()._describe_setup() | {name: str(value) for name, value in options.items()}

    def suspects(self, min_score: float | None = None) -> Suspects:
        """The samples whose labels are probably wrong, worst first. Every rank of a sharded head must call it.

        Args:
            min_score: lists the samples whose running gap, the cosine with the nearest other class less the cosine with
                the label, is above this. By default it is `tau` if that is a number. Otherwise it follows the noise and
                the class's size, and a sample is listed only if its label's class or its suggested class has at least
                two other samples that agree with their label. `coverage` then counts only such samples.
        """
        self.ensure_initialized()
        config = self._get_config()
        min_score = config.tau if min_score is None else check_float("min_score", min_score)
        if (bank := self._get_state().bank) is None or self.num_samples is None:
            raise RuntimeError("suspects() needs the memory bank: build the head with num_samples=len(dataset)")
        if not self.has_intact_tables():
            raise RuntimeError("this head is an average, and has no memory bank; ask the head that was trained")
        if not self.shard.all_reduce_((bank.labels != EMPTY).sum()):
            reason = "no call while correcting has passed indices=" if self.correcting else "correction has not begun"
            raise RuntimeError(f"suspects() has nothing recorded yet: {reason}")
        thresholds = rule.compute_suspect_thresholds(self.averages) if config.adaptive else SuspectThresholds()
        if min_score is not None:
            thresholds = thresholds._replace(min_gap=min_score, unit=None)
        suspects, evaluated_count = find_suspects(bank, self.shard, thresholds)
        if self.shard.world_size > 1:
            suspects = Suspects._make(map(BatchExchange(self.shard.group, len(suspects.indices)).all_gather, suspects))
        suspects.coverage = evaluated_count / self.num_samples
        return suspects.sort_by_score()

    @torch.inference_mode(False)
    def remap_samples(self, mapping: Any, num_samples: int) -> None:
        """Renumbers, drops and adds the samples in the bank. Every rank of a sharded head makes the same call.

        Args:
            mapping: for each present sample, its new index, or -1 to forget it. Indices that none gets have no record.
            num_samples: the new size of the data set.
        """

        def parse_arguments() -> tuple[IndexMapping]:
            if self.num_samples is None:
                raise ValueError("remap_samples() needs the memory bank: build the head with num_samples=len(dataset)")
            count = check_int("num_samples", num_samples, self.shard.world_size)
            return (self._parse_mapping(mapping, self.num_samples, count),)

        (samples,) = self._parse_on_all_ranks(parse_arguments)
        self.remap_sample_tensors(samples, self._get_tensor, self._replace_tensor)
        self.num_samples = samples.new_count
        self._sample_start = get_shard_range(samples.new_count, self.shard.rank, self.shard.world_size)[0]

    def _remap_table_classes_(self, get_table: Callable[[str], Tensor], mapping: Tensor) -> None:
        if self.num_samples is not None:
            classes, scores, labels, running_gaps = map(get_table, BANK_KEYS)
            remap_classes_(Bank(classes, scores, labels, running_gaps, self._sample_start), mapping)

    def get_sharded_layout(self) -> dict[str, tuple[int, int]]:
        layout = super().get_sharded_layout() | {"class_rates": (self.shard.start, self.num_classes)}
        if self.num_samples is not None:
            layout |= dict.fromkeys(BANK_KEYS, (self._sample_start, self.num_samples))
        return layout


def _gather_indices(context: ForwardContext, training: step.TrainingState, indices: Tensor) -> Tensor:
    """Returns the `indices` of all shards and replicas."""
    if context.exchange is not None:
        indices = context.exchange.all_gather(indices)
    if indices.shape[0] == 0:
        indices = indices.new_zeros(1)
    return indices.contiguous() if training.replicas is None else training.replicas.all_gather(indices)


def _find_relabel_candidates(context: ForwardContext, training: step.TrainingState, state: RepFaceState) -> Tensor:
    """The nearest negative of each sample that could be relabeled, and -1 for the others.

    A wrong label's true class is rarely sampled, so samples that fit their label badly search all classes.
    """
    decisions = training.decisions
    if "search_threshold" not in decisions:
        decisions["search_threshold"] = rule.compute_search_threshold(
            state.averages, decisions["schedule"].is_correcting
        )
    batch, threshold = context.batch, decisions["search_threshold"]
    cosines, classes = find_nearest_negatives(context, (batch.row_stats[TARGET] < threshold) & (batch.labels >= 0))
    return classes.where(cosines > threshold, -1)


def _correct_labels(
    context: ForwardContext,
    training: step.TrainingState,
    state: RepFaceState,
    config: RepFaceConfig,
    indices: Tensor | None,
    nearest_cosine: Tensor,
    nearest_class: Tensor,
) -> tuple[LabelCorrection, dict[str, Tensor]]:
    """Applies the rule to the samples of all ranks.

    Returns this replica's targets and its stats.

    A sample with several labels enters the rule with its first, and as top-1 if another of them is its nearest class.
    It is neither corrected nor recorded.
    """
    args, shard, replicas, weights = context.args, context.shard, training.replicas, context.loss_weights
    schedule: Schedule = training.decisions["schedule"]
    is_mixed, x_normalized = None, args.x_normalized
    if weights is not None and weights.label_weights is not None and len(weights.labels) > 1:
        is_mixed = (weights.label_weights > 0).sum(0) > 1
        is_own_label = is_mixed & (weights.labels == nearest_class).any(0)
        nearest_cosine = torch.where(
            is_own_label, nearest_cosine.minimum(context.batch.row_stats[TARGET]), nearest_cosine
        )
        if indices is not None:
            indices = indices.masked_fill(is_mixed if replicas is None else replicas.all_gather(is_mixed), -1)
    if replicas is not None:
        nearest_cosine, nearest_class, x_normalized = map(
            replicas.all_gather, (nearest_cosine, nearest_class, x_normalized)
        )
    inputs = RepFaceInput(
        labels=training.labels,
        target_cosine=training.target_cosine,
        nearest_cosine=nearest_cosine,
        nearest_class=nearest_class,
        indices=indices,
        x_normalized=x_normalized,
        weight=args.weight,
        sub_centers=args.sub_centers,
        num_classes=shard.num_classes,
        rng=training.rng,
        schedule=schedule,
    )
    ops = kernels if context.use_kernels else rule
    lookup = ops.look_up_state(inputs, state, config)
    if shard.world_size > 1:
        classes = None if lookup.soft_classes is None else shard.all_reduce_(lookup.soft_classes + 1) - 1
        lookup = StateLookup(shard.all_reduce_(lookup.auxiliary_cosines), shard.all_reduce_(lookup.values), classes)
    targets, threshold, averages = ops.apply_rule(inputs, lookup, state, config)
    guard_against_replay(state.calls)

    soft_classes = soft_probabilities = None
    if context.num_soft_classes:
        soft_classes, soft_probabilities = lookup.soft_classes, lookup.values[SOFT_PROBABILITIES:].to(targets.dtype)
    if replicas is not None:
        targets = replicas.select_local(targets)
        if soft_classes is not None and soft_probabilities is not None:
            soft_classes, soft_probabilities = map(replicas.select_local, (soft_classes, soft_probabilities))
    sample_weights, relabel_fraction, soft_fraction, category = targets.unbind()
    if is_mixed is not None:
        neutral_weight = 1.0 if schedule.scale is None else state.scale.to(schedule.scale) / schedule.scale
        sample_weights = torch.where(is_mixed, neutral_weight, sample_weights)
        relabel_fraction, soft_fraction, category = targets[1:].masked_fill(is_mixed, 0)
    stats = {"correcting": schedule.is_correcting, "threshold": threshold, "averages": averages}
    stats |= {"sample_weights": sample_weights, "category": category}
    if schedule.margin_strength is not None:
        stats["margin_strength"] = schedule.margin_strength
    return LabelCorrection(sample_weights, relabel_fraction, soft_fraction, soft_classes, soft_probabilities), stats
