"""The `audit` entry point and its report."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastloss.arrays import TensorLike
from fastloss.auditing.duplicates import Duplicates
from fastloss.auditing.fitting import Fit, fit_models, get_max_pass_count
from fastloss.auditing.noise import Posterior
from fastloss.auditing.reader import EmbeddingReader
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.suspects import DROP, Suspects

SUSPECT_PROBABILITY = 2 / 3  # above 1/2, which is that of each of two samples that only disagree with each other
# The list continues down to this probability for as long as its expected precision stays at MIN_PRECISION.
MIN_PROBABILITY, MIN_PRECISION = 0.2, 0.95
MIN_INFORMATION_FRACTION = 0.05  # of the labels' entropy, that the embeddings must explain
MIN_INFORMATION = 8.0  # in nats over all samples; chance can produce less


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit`. Its tensors are on the CPU.

    Attributes:
        scores: [N], the log odds that each label is wrong, or -inf for an ignored row.
        suspects: the rows to relabel (`suggested` >= 0) or to drop (-1), in descending order of score.
        duplicates: the pairs of classes that are probably one identity.
        noise_rate: the estimated fraction of the judged rows that are mislabeled or outliers, or NaN if the embeddings
            are too weak. A label that is a duplicate of the correct class does not count.
        noise_probabilities: [N], the probability that each label is wrong, or NaN for a row that cannot be judged.
            It is None in a report that release 0.2.0 saved.
        class_names: for string labels, the name of each class index in the report.
        warning: why no label could be judged, or None. `audit` also issues it as a `UserWarning`.
    """

    scores: Tensor
    suspects: Suspects
    duplicates: Duplicates
    noise_rate: float
    noise_probabilities: Tensor | None = None
    class_names: list[str] | None = None
    warning: str | None = None


def _check_information(posterior: Posterior, class_sizes: Tensor) -> str | None:
    """Return a warning if the embeddings say too little about the labels. `class_sizes` is per judged sample."""
    information = posterior.information
    entropy = (len(posterior.log_odds) / class_sizes).log().sum().item()
    if information >= max(MIN_INFORMATION, MIN_INFORMATION_FRACTION * entropy):
        return None
    fraction = max(information, 0) / max(entropy, MIN_INFORMATION)
    return (
        f"the embeddings are too weak to judge the labels: they explain {fraction:.1%} of the entropy of "
        f"{len(class_sizes):,} labels. Check that the embeddings and the labels are in the same order, "
        "or use a stronger model or more samples"
    )


def _select_suspects(probabilities: Tensor, class_sizes: Tensor) -> Tensor:
    """Return a mask of the suspects. `class_sizes` [N] is the size of each sample's class."""
    is_suspect = probabilities > SUSPECT_PROBABILITY
    is_eligible = is_suspect | ((probabilities > MIN_PROBABILITY) & (class_sizes > 2))
    descending = probabilities[is_eligible].cpu().double().sort(descending=True).values
    accepted = descending[(descending - MIN_PRECISION).cumsum(0) >= 0]
    return is_suspect | (is_eligible & (probabilities >= accepted[-1].item())) if len(accepted) else is_suspect


def _build_duplicates(reader: EmbeddingReader, pairs: Tensor, cosines: Tensor) -> Duplicates:
    cosines, order = cosines.sort(descending=True, stable=True)
    duplicates = Duplicates(reader.class_ids[pairs[order]].cpu(), cosines.cpu())
    duplicates.sizes = reader.class_sizes[pairs[order]].cpu()
    return duplicates


def _build_report(reader: EmbeddingReader, fit: Fit) -> AuditReport:
    log_odds, suggested = fit.posterior.log_odds, fit.posterior.suggested
    has_center, probabilities = fit.has_center[reader.labels], log_odds.sigmoid()
    is_suspect = _select_suspects(probabilities, reader.class_sizes[reader.labels])
    # The only sample of a class can be judged only by its match with a larger class.
    is_judged = has_center | (is_suspect & (suggested != DROP) & fit.has_center[suggested])
    pair_count, noise_rate, warning = len(fit.pairs), 0.0, None
    if not has_center.any():
        warning = "the labels cannot be judged, because every class has only one sample"
    elif warning := _check_information(fit.posterior, reader.class_sizes[reader.labels[has_center]]):
        pair_count, noise_rate, is_judged = 0, math.nan, torch.zeros_like(is_judged)
    else:
        noise_rate = probabilities[is_judged].sum().item() / len(reader)

    def expand_to_rows(values: Tensor, default: float) -> Tensor:
        return values.new_full((reader.row_count,), default, device="cpu").index_put_(
            (reader.row_indices,), values.cpu()
        )

    suggested = reader.class_ids[suggested].masked_fill(suggested == DROP, DROP)
    columns = reader.row_indices.to(reader.device), reader.class_ids[reader.labels], suggested, log_odds
    suspects = Suspects._make(column[is_suspect & is_judged].cpu() for column in columns)
    suspects.coverage = int(is_judged.sum()) / reader.row_count
    return AuditReport(
        expand_to_rows(log_odds, -math.inf),
        suspects.sort_by_score(),
        _build_duplicates(reader, fit.pairs[:pair_count], fit.pair_cosines[:pair_count]),
        noise_rate,
        expand_to_rows(probabilities.masked_fill(~is_judged, math.nan), math.nan),
        reader.class_names,
        warning,
    )


def audit(
    embeddings: TensorLike,
    labels: TensorLike | Sequence[int | str | None],
    head: MarginSoftmaxLoss | None = None,
    *,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> AuditReport:
    """Detect mislabeled rows, outliers and duplicate classes, without training.

    Args:
        embeddings: [N, D], as a tensor on any device, a NumPy array, a memory map, a DataFrame or a pandas column of
            vectors. It is read in batches. Only the direction of each row matters.
        labels: [N] integers or strings. Missing values are skipped, and so are rows labeled `head.ignore_index`, or
            -100 if `head` is None.
        head: supplies prior class centers, which count as far as they are accurate and have not memorized these rows.
            It is not modified. If it is sharded, every rank must call `audit`, and gets the report for its own rows.
        device: the device to compute on. Defaults to the device of `head`, or else of `embeddings`.
        progress: whether to show a progress bar. By default it is shown in a terminal or a notebook.
    """
    if head is not None and not isinstance(head, MarginSoftmaxLoss):
        raise TypeError(f"head must be a MarginSoftmaxLoss, a RepFaceLoss or None, got {type(head).__name__}")
    with torch.inference_mode(False), torch.no_grad():  # the calibration uses autograd
        reader = EmbeddingReader(embeddings, labels, head, device)
        total, disable = get_max_pass_count(head) * len(reader), None if progress is None else not progress
        with (
            tqdm(desc="audit", total=total, unit="row", unit_scale=True, leave=False, disable=disable) as progress_bar,
            torch.autocast(reader.device.type, enabled=False),
        ):
            reader.on_batch_read = progress_bar.update
            report = _build_report(reader, fit_models(reader, head))
            progress_bar.update(total - progress_bar.n)  # the iterations may stop early
    if report.warning is not None:
        warnings.warn(report.warning, stacklevel=2)
    return report
