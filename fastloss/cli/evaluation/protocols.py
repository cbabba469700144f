"""Runs each protocol of `fastloss.metrics`, and arranges its result for the terminal, metrics.json and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloss import metrics
from fastloss.cli.evaluation.folds import compute_fold_accuracies
from fastloss.cli.readers.datasets import compute_fold_order

MIN_PLOTTED_RANK = 20
NUM_PLOTTED_RATES = 100


class Evaluation(NamedTuple):
    protocol: str  # verification, retrieval or identification
    name: str  # of the data
    summary: str  # the numbers of pairs or queries
    rows: dict[str, str]  # the title and the formatted value of each metric
    values: dict[str, Any]  # for metrics.json
    curve: tuple[np.ndarray, np.ndarray]  # x and y


class LabeledEmbeddings(NamedTuple):
    embeddings: np.ndarray
    class_names: np.ndarray  # of each row, as text, so that two files' labels compare
    cameras: np.ndarray | None


def _format_rates(titles: str, limits: Sequence[float], rates: Sequence[float], num_impostors: int) -> dict[str, str]:
    """Format the rate at each false positive limit, with a remark where `num_impostors` cannot resolve the limit."""
    return {
        f"{titles} {limit:g}": f"{rate:.2%}" + ("  (too few impostors)" if 0 < limit * num_impostors < 1 else "")
        for limit, rate in zip(limits, rates, strict=True)
    }


@dataclass(frozen=True)
class Protocols:
    """The operating points at which to report, and the device of the matmuls."""

    far: Sequence[float]
    p_target: float
    ranks: Sequence[int]
    fpir: Sequence[float]
    device: torch.device

    def _report_verification(self, name: str, result: metrics.VerificationResult) -> Evaluation:
        rows = {"EER": f"{result.eer:.2%}", f"minDCF at p {self.p_target:g}": f"{result.min_dcf:.4f}"}
        rows |= _format_rates("TAR at FAR", self.far, result.tar, result.num_impostor_pairs)
        values = {"far": self.far, "p_target": self.p_target} | vars(result)
        del values["roc"]
        summary = f"{result.num_genuine_pairs:,} genuine and {result.num_impostor_pairs:,} impostor pairs"
        return Evaluation("verification", name, summary, rows, values, (result.roc.far, result.roc.tar))

    def evaluate_all_pairs(self, name: str, data: LabeledEmbeddings) -> Evaluation:
        result = metrics.evaluate_verification(
            data.embeddings, data.class_names, far=self.far, p_target=self.p_target, device=self.device
        )
        return self._report_verification(name, result)

    def evaluate_pairs(self, name: str, scores: np.ndarray, is_genuine: np.ndarray) -> Evaluation:
        result = metrics.evaluate_pairs(scores, is_genuine, far=self.far, p_target=self.p_target)
        evaluation, order = self._report_verification(name, result), compute_fold_order(is_genuine)
        accuracies = compute_fold_accuracies(scores[order], is_genuine[order])
        evaluation.rows[f"{len(accuracies)}-fold accuracy"] = f"{accuracies.mean():.2%} +- {accuracies.std():.2%}"
        evaluation.values.update(accuracy=accuracies.mean(), accuracy_std=accuracies.std())
        return evaluation

    def evaluate_retrieval(
        self, name: str, queries: LabeledEmbeddings, gallery: LabeledEmbeddings | None
    ) -> Evaluation:
        """Without a `gallery`, each query searches the other queries."""
        plotted_ranks = np.unique([*np.geomspace(1, max(*self.ranks, MIN_PLOTTED_RANK), 200).round(), *self.ranks])
        has_cameras = queries.cameras is not None and (gallery is None or gallery.cameras is not None)
        result = metrics.evaluate_retrieval(
            queries.embeddings,
            queries.class_names,
            *(() if gallery is None else (gallery.embeddings, gallery.class_names)),
            ranks=plotted_ranks.astype(int),
            query_cameras=queries.cameras if has_cameras else None,
            gallery_cameras=gallery.cameras if has_cameras and gallery is not None else None,
            device=self.device,
        )
        cmc = [result.cmc[index] for index in plotted_ranks.searchsorted(self.ranks)]
        rows = {"mAP": f"{result.mean_average_precision:.2%}"}
        rows |= {f"rank-{rank}": f"{rate:.2%}" for rank, rate in zip(self.ranks, cmc, strict=True)}
        summary = f"{result.num_queries:,} of {len(queries.embeddings):,} queries have a match"
        summary += " from another camera" if has_cameras else ""
        summary += " among the others" if gallery is None else f" in the gallery of {len(gallery.embeddings):,}"
        values = {"ranks": self.ranks} | vars(result) | {"cmc": cmc}
        return Evaluation("retrieval", name, summary, rows, values, (plotted_ranks, np.array(result.cmc)))

    def evaluate_identification(self, name: str, queries: LabeledEmbeddings, gallery: LabeledEmbeddings) -> Evaluation:
        plotted_rates, count = np.geomspace(1 / len(queries.embeddings), 1, NUM_PLOTTED_RATES), len(self.fpir)
        result = metrics.evaluate_identification(
            queries.embeddings,
            queries.class_names,
            gallery.embeddings,
            gallery.class_names,
            fpir=[*self.fpir, *plotted_rates],
            device=self.device,
        )
        tpir = result.tpir[:count]
        rows = _format_rates("TPIR at FPIR", self.fpir, tpir, result.num_impostor_queries)
        values = {"fpir": self.fpir} | vars(result) | {"tpir": tpir, "thresholds": result.thresholds[:count]}
        summary = f"{result.num_mated_queries:,} mated and {result.num_impostor_queries:,} impostor queries"
        return Evaluation("identification", name, summary, rows, values, (plotted_rates, np.array(result.tpir[count:])))
