"""The constants, options, running state, inputs and outputs of RepFace's rule.

c_y and c_n are a sample's cosines with its label and its nearest negative, and its gap is c_n - c_y. It is *top-1* if
the gap is at most 0. mu is the mean of the *auxiliary* cosines, those of random samples with random wrong classes.
"""

from typing import NamedTuple

from torch import Tensor

from fastloss.ops.repface.bank import Bank
from fastloss.ops.rng import RngState

# csrc/per_sample/repface_rule.h has the same constants.
TOP1_RATE_MOMENTUM = 0.01
CLASS_RATE_DECAY = 0.9  # of a class's two rates, for each of its samples in a batch
MIN_CLASS_RATE = 0.15  # up to which a class's samples are protected

# The fixed rule.
FIXED_TAU = 0.2
FIXED_START_RATE = 0.2  # the top-1 rate, above chance, at which correction begins
SIGMOID_SLOPE = 10.0  # relabel_fraction = sigmoid(SIGMOID_SLOPE gap)

# The adaptive rule's schedule.
ADAPTIVE_START_RATE = 0.04
INITIAL_MARGIN_STRENGTH = 0.4  # at a progress of 0
# A margin that the top-1 samples cannot attain crowds the classes together, so the progress follows their mean gap.
MIN_ATTAINED_GAP, MAX_ATTAINED_GAP = 0.2, 0.7  # in units of the margin's m; between these it rises from 0 to 1
MAX_MARGIN = 0.5  # replaces a larger m, and that of a margin without a scalar m
MIN_PROGRESS_STEP = 1e-4  # for each call
MIN_AGREEMENT, MAX_AGREEMENT = 0.5, 0.8  # between which the confidence rises from 0 to 1

# The adaptive rule's decisions. Cosine differences are in units of u, the estimate TOP1_COSINE.
MIN_RELATIVE_TOP1_RATE = 0.5  # of a class, against the overall top-1 rate times its above-threshold rate
TAU_INTERCEPT, TAU_SLOPE, MIN_TAU = 0.2, 0.16, 0.27  # tau = TAU_INTERCEPT - TAU_SLOPE log(noise odds)
RAMP_WIDTH = 0.3  # over which the noise probability rises from 0 to 1
MIN_TOP1_GAP, MAX_TOP1_GAP = 0.12, 0.5  # below the maximum, tau and the ramp shrink in proportion to the top-1 gap,
MIN_SIMILAR_ODDS, MAX_SIMILAR_ODDS = 0.2, 0.9  # to the extent that the odds of a similar-class flip are in this range
MIN_NEGATIVE_COSINE = 0.6  # c_n - mu counts as at least this
NEGATIVE_DISCOUNT = 0.4  # under uniform noise, the part of c_n - mu beyond that counts this much less
OUTLIER_THRESHOLD = 0.5  # an uncorrected sample with c_y - mu below this loses
OUTLIER_DOWNWEIGHT = 0.85  # up to this fraction of its noise probability in weight
MIN_TRUST_RATE, MAX_TRUST_RATE = 0.1, 0.25  # of noise, between which the trust falls from 1 to 0
TRUST_FLIP_WEIGHT = 2.0  # of the flip rate in that rate; a minority mode does not cause flips
RELABEL_THRESHOLD, RELABEL_SLOPE = 1.1, 0.4  # on c_n - mu: RELABEL_THRESHOLD - RELABEL_SLOPE flip rate + 1 - confidence
SEARCH_FRACTION = 0.3  # the search threshold is this far from the top-1 samples' mean c_n to their mean c_y

# The default list of `suspects()`.
MIN_SUPPORT = 2  # the number of other top-1 samples that make a class's center evidence about a sample
LARGE_CLASS_RATIO = 1.5  # to the mean class size. Beyond it, the minimum gap rises by
SIZE_SLOPE, MAX_SIZE_SHIFT = 0.3, 0.45  # SIZE_SLOPE u times the logarithm of the excess, up to MAX_SIZE_SHIFT u

# Each estimate is the ratio of two running averages that start at 0, so it needs no initial guess.
# `averages` is [FAST and SLOW, numerator and denominator, NUM_ESTIMATES].
(
    UNIFORM_NOISE_RATE,  # twice the fraction with c_y below the auxiliary median, as half of all random labels are
    SIMILAR_NOISE_RATE,  # FLIP_RATE, less the part that uniform noise explains
    FLIP_RATE,  # the fraction with a gap above MIN_FLIP_GAP, among the samples that are near some class
    TOP1_COSINE,  # u, the mean of c_y - mu over the top-1 samples
    NEGATIVE_COSINE,  # the mean of c_n - mu over the top-1 samples
    CHANCE_COSINE,  # mu
    AGREEMENT,  # the fraction that is top-1 or relabeled, among the samples that correction would not drop
    FLAGGED_RATE,  # the fraction with a noise probability above 0, regardless of class protection
) = range(NUM_ESTIMATES := 8)
FAST, SLOW = range(2)
FAST_MOMENTUM, SLOW_MOMENTUM = 0.1, 0.02
FULL_BATCH_SIZE = 128  # a smaller batch multiplies both by sqrt(B / FULL_BATCH_SIZE), or its variance reads as noise
NEAR_CLASS_THRESHOLD = 0.98  # in units of u; below 1, which a single top-1 sample would equal
MIN_FLIP_GAP = 0.15  # in units of u
INITIAL_TOP1_COSINE, MIN_TOP1_COSINE = 0.5, 0.05
SIMILAR_ODDS_WEIGHT = 8.0  # a flip to a similar class is harder to detect, and so counts for more
MIN_NOISE_ODDS, MAX_NOISE_RATE = 0.005, 0.8
MIN_DENOMINATOR = 1e-12
MEDIAN_SAMPLE_SIZE = 32  # the auxiliary median is that of the first so many cosines

ABOVE_THRESHOLD_RATE, CLASS_TOP1_RATE, RUNNING_GAP, SOFT_PROBABILITIES = range(4)  # the rows of `StateLookup.values`
SAMPLE_WEIGHT, RELABEL_FRACTION, SOFT_FRACTION, CATEGORY = range(4)  # the rows of `RepFaceOutput.targets`
CLEAN, AMBIGUOUS, NOISY = range(3)  # the categories


class RepFaceConfig(NamedTuple):
    adaptive: bool
    alpha: float
    tau: float | None  # None adapts it
    beta: float
    protect_classes: bool
    num_auxiliary: int
    correction_start: int | str | None
    chance_top1_rate: float  # 0.8 / C
    initial_scale: float


class RepFaceState(NamedTuple):
    calls: Tensor
    scale: Tensor  # the user's
    margin: Tensor | None  # the margin's m, if that is a scalar
    top1_rate: Tensor
    correcting: Tensor
    progress: Tensor
    averages: Tensor
    class_rates: Tensor  # [classes on this rank, 2]: the above-threshold rate and the top-1 rate
    class_start: int
    num_samples: int  # on all ranks; 0 without a bank
    bank: Bank | None


class Schedule(NamedTuple):
    """The settings of one call, as scalar tensors. The fixed rule leaves the scale and the margin as they are."""

    is_correcting: Tensor
    scale: Tensor | None = None
    margin_strength: Tensor | None = None


class RepFaceInput(NamedTuple):
    """The B samples of all ranks. Only `weight` differs between the ranks."""

    labels: Tensor  # -1 for an ignored sample
    target_cosine: Tensor
    nearest_cosine: Tensor  # among the sampled classes; under the fixed rule, among all
    nearest_class: Tensor
    indices: Tensor | None  # into the data set; -1 is not recorded
    x_normalized: Tensor
    weight: Tensor
    sub_centers: int
    num_classes: int
    rng: RngState
    schedule: Schedule


class StateLookup(NamedTuple):
    """What one rank contributes to a call. An entry that another rank holds is 0, or -1 for a class."""

    auxiliary_cosines: Tensor
    values: Tensor  # [SOFT_PROBABILITIES + slots, B]: the class's rates before the call, the sample's record after it
    soft_classes: Tensor | None  # [slots, B]


class RepFaceOutput(NamedTuple):
    targets: Tensor  # [4, B]
    threshold: Tensor  # mu + alpha
    averages: Tensor  # a copy of the state's, after the call
