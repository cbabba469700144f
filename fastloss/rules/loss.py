"""The LCP loss: binary cross-entropy, plus penalties for the rules that the targets activate."""

from torch import Tensor, nn

from fastloss.checks import NUMBERS, check_float, check_tensor
from fastloss.native.autograd import compute_fused_loss
from fastloss.native.options import check_options, register_weights
from fastloss.rules.inputs import check_logits
from fastloss.rules.reference import compute_lcp_reference
from fastloss.rules.ruleset import Rules


def _check_hyperparameters(rules: Rules, lam: float, alpha: float, beta: float, focal_gamma: float) -> None:
    if not isinstance(rules, Rules):
        raise TypeError(f"rules must be a Rules, such as Rules(names, [Excludes(...)]), got {type(rules).__name__}")
    check_float("lam", lam, 0, 1)
    for name, value in (("alpha", alpha), ("beta", beta), ("focal_gamma", focal_gamma)):
        check_float(name, value, 0)


def _broadcast_weight(name: str, weight: Tensor | None, logits: Tensor) -> Tensor | None:
    if weight is None:
        return None
    check_tensor(name, weight, NUMBERS, logits.device)
    padded_shape = (1, 1, *weight.shape)
    if (
        len(padded_shape) > 4
        or padded_shape[-2] not in (1, logits.shape[0])
        or padded_shape[-1] not in (1, logits.shape[1])
    ):
        raise ValueError(f"{name} must broadcast to the logits' {list(logits.shape)}, got {list(weight.shape)}")
    return weight.expand_as(logits)


def lcp_loss(
    logits: Tensor,
    targets: Tensor,
    rules: Rules,
    *,
    lam: float = 0.5,
    alpha: float = 1.0,
    beta: float = 1.0,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    focal_gamma: float = 0.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the LCP loss, which for each row is ((1 - lam) * sum_k BCE_k + lam * (alpha * E + beta * D)) / K.

    E sums -log(1 - p_b) over each false b and each true attribute that excludes it. D sums -log P(some member is
    true) over the Requires, Implies, AtLeastOne and ExactlyOne rules that the targets activate and satisfy. With soft
    targets, each term is weighted by the probability that labels sampled from them would activate it.

    Args:
        logits: [N, K].
        targets: [N, K] from 0 to 1, in any dtype. NaN marks a missing label. No gradient flows to them.
        rules: the rules among the K attributes.
        lam: the weight of the rule terms, from 0 to 1; 0 gives plain BCE.
        alpha: the weight of the exclusion term E.
        beta: the weight of the dependency term D.
        weight: multiplies BCE_k; broadcasts to [N, K].
        pos_weight: multiplies the positive term of BCE_k; broadcasts to [N, K].
        focal_gamma: multiplies BCE_k by (1 - p_t) ** focal_gamma, where p_t is the target's predicted probability.
        reduction: "mean" or "sum" over the rows; "none" gives [N].
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """
    check_options(reduction, backend)
    _check_hyperparameters(rules, lam, alpha, beta, focal_gamma)
    K, tables = rules.num_attributes, rules.loss_tables
    check_logits(logits, K)
    check_tensor("targets", targets, NUMBERS, logits.device)
    if targets.shape != logits.shape:
        raise ValueError(f"targets must have the logits' shape, {list(logits.shape)}, got {list(targets.shape)}")
    targets = targets.detach() if targets.requires_grad else targets
    weight, pos_weight = (
        _broadcast_weight("weight", weight, logits),
        _broadcast_weight("pos_weight", pos_weight, logits),
    )

    def compute_reference(z: Tensor) -> Tensor:
        return compute_lcp_reference(z, targets, tables, lam, alpha, beta, weight, pos_weight, focal_gamma, reduction)

    float_options = ((1 - lam) / K, lam * alpha / K, lam * beta / K, focal_gamma)
    options = ("fastloss_compute_lcp", reduction, (tables.num_sets, tables.num_clauses), float_options)
    extra_tensors = (tables.native_table.on(logits.device), weight, pos_weight, None)
    return compute_fused_loss(backend, options, compute_reference, logits, targets, extra_tensors)


class LCPLoss(nn.Module):
    """Binary cross-entropy plus penalties for logical rules. See `lcp_loss` for the formula.

    Call it with logits [N, K] and targets [N, K] from 0 to 1, in which NaN marks a missing label.

    Args:
        rules: the rules among the K attributes.
        lam: the weight of the rule terms, from 0 to 1; 0 gives plain BCE.
        alpha: the weight of the exclusion term E.
        beta: the weight of the dependency term D.
        weight: multiplies BCE_k; broadcasts to [N, K].
        pos_weight: multiplies the positive term of BCE_k; broadcasts to [N, K].
        focal_gamma: multiplies BCE_k by (1 - p_t) ** focal_gamma, where p_t is the target's predicted probability.
        reduction: "mean" or "sum" over the rows; "none" gives [N].
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
        rules: Rules,
        *,
        lam: float = 0.5,
        alpha: float = 1.0,
        beta: float = 1.0,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        focal_gamma: float = 0.0,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_options(reduction, backend)
        _check_hyperparameters(rules, lam, alpha, beta, focal_gamma)
        self.rules, self.lam, self.alpha, self.beta, self.focal_gamma = rules, lam, alpha, beta, focal_gamma
        self.reduction, self.backend = reduction, backend
        register_weights(self, weight=weight, pos_weight=pos_weight)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return lcp_loss(
            logits,
            targets,
            self.rules,
            lam=self.lam,
            alpha=self.alpha,
            beta=self.beta,
            weight=self.weight,
            pos_weight=self.pos_weight,
            focal_gamma=self.focal_gamma,
            reduction=self.reduction,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{self.rules!r}, lam={self.lam}, alpha={self.alpha}, beta={self.beta}, focal_gamma={self.focal_gamma}"
