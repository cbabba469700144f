"""Combines the suspects that RepFace recorded during training with those of the audit."""

from typing import NamedTuple

import numpy as np
import torch

from fastloss import AuditReport, Suspects
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.review.findings import Dataset
from fastloss.suspects import DROP


class RepFaceResult(NamedTuple):
    dataset: IdentityDataset  # the training set, which is a subset of the audited dataset
    suspects: Suspects  # with the sample indices and labels of `dataset`


def _find_indices(values: np.ndarray, queries: np.ndarray) -> torch.Tensor:
    order = values.argsort()
    return torch.from_numpy(order[np.searchsorted(values, queries, sorter=order)])


def merge_suspects(repface: RepFaceResult, dataset: Dataset, report: AuditReport | None) -> Suspects:
    """Return the suspects of `repface` and `report`, with the sample indices and labels of `dataset`.

    RepFace decides between the training classes, because it saw the mislabeled images before the backbone could
    memorize them. Its suspects between duplicate classes are removed. The audit adds the outliers, and decides
    wherever the given or the suggested class was held out. RepFace's suspects come first, because its scores are cosine
    differences and the audit's are log odds.
    """
    sample_mapping = _find_indices(dataset.row_indices, repface.dataset.row_indices)
    class_mapping = _find_indices(dataset.class_names, repface.dataset.class_names)
    indices, labels, suggested, scores = (column.cpu() for column in repface.suspects)
    suggested = torch.where(suggested == DROP, DROP, class_mapping[suggested])
    suspects = Suspects(sample_mapping[indices], class_mapping[labels], suggested, scores)
    if report is None:
        return suspects
    audited = report.suspects
    is_outlier = audited.suggested == DROP
    is_held_out = ~torch.isin(audited.labels, class_mapping) | ~(
        is_outlier | torch.isin(audited.suggested, class_mapping)
    )
    duplicate_pairs = {frozenset(pair) for pair in report.duplicates.pairs.tolist()}
    label_pairs = torch.stack([suspects.labels, suspects.suggested], 1).tolist()
    repface_mask = torch.tensor([frozenset(pair) not in duplicate_pairs for pair in label_pairs], dtype=torch.bool)
    repface_mask &= ~torch.isin(suspects.indices, audited.indices[is_held_out])
    audit_mask = (is_outlier | is_held_out) & ~torch.isin(audited.indices, suspects.indices[repface_mask])
    columns = (
        torch.cat([repface_column[repface_mask], audit_column[audit_mask]])
        for repface_column, audit_column in zip(suspects, audited, strict=True)
    )
    return Suspects._make(columns)
