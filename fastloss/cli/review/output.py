"""Writes the files of an audit, for `fastloss audit` and `fastloss train`."""

import logging
from pathlib import Path

import numpy as np

from fastloss import AuditReport, Suspects
from fastloss.cli.errors import InputError
from fastloss.cli.readers.images import Shape
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.review.csv_reports import write_csv_reports
from fastloss.cli.review.findings import Dataset, Findings, collect_findings
from fastloss.cli.review.html_report import write_html_report
from fastloss.cli.review.manifest import FILE_NAMES, MANIFEST_NAME, REPORT_NAME, Manifest
from fastloss.cli.review.repface import RepFaceResult, merge_suspects

__all__ = ["FILE_NAMES", "check_output_directory", "write_audit"]
logger = logging.getLogger(__name__)


def check_output_directory(directory: Path, dataset: Dataset) -> None:
    """Raise `InputError` if `directory` has reports that are not those of an audit of the same data."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--output {directory} is a file; expected a directory")
    if (directory / MANIFEST_NAME).exists():
        if dataset.source is None or Manifest.load(directory).checksum != dataset.source.compute_checksum():
            raise InputError(f"{directory} contains an audit of other data; choose another --output")
    elif name := next((name for name in FILE_NAMES if (directory / name).exists()), None):
        raise InputError(f"{directory} already contains a {name} that is not from an audit; choose another --output")


def _archive_previous_audit(directory: Path, audit_id: str) -> None:
    """Move the page and the manifest of a different audit to a subdirectory, where its review can continue."""
    if (directory / MANIFEST_NAME).exists() and (previous_id := Manifest.load(directory).id) != audit_id:
        (directory / previous_id).mkdir(exist_ok=True)
        for name in (REPORT_NAME, MANIFEST_NAME):
            if (directory / name).exists():
                (directory / name).replace(directory / previous_id / name)
        logger.info("Moved the previous %s and %s to %s", REPORT_NAME, MANIFEST_NAME, directory / previous_id)


def _log_summary(findings: Findings, suspects: Suspects, flipped_mask: np.ndarray | None) -> None:
    if findings.noise_rate is not None:
        logger.info(
            f"Estimated label noise rate: {findings.noise_rate:.1%}. "
            f"Pairs of duplicate classes: {len(findings.duplicates):,}"
        )
    num_suspects, num_outliers = len(suspects.indices), int((suspects.suggested < 0).sum())
    summary = f"{num_suspects:,} suspects, {num_suspects - num_outliers:,} to relabel and {num_outliers:,} to drop"
    if flipped_mask is not None and flipped_mask.any():
        true_positives = flipped_mask[suspects.indices.numpy()].sum()
        precision, recall = true_positives / max(num_suspects, 1), true_positives / flipped_mask.sum()
        summary += f": precision {precision:.1%} and recall {recall:.1%} on the flipped labels"
    logger.info(summary)


def write_audit(
    directory: Path,
    dataset: Dataset,
    data_path: Path | None,
    data_options: DataOptions,
    report: AuditReport | None,
    *,
    repface: RepFaceResult | None = None,
    flipped_mask: np.ndarray | None = None,
    plot_shape: Shape | None = None,
) -> None:
    """Write `FILE_NAMES` into `directory`, and log a summary.

    Args:
        dataset: what was audited, as read from `data_path` with `data_options`.
        report: the audit of `dataset`. It may be None if `repface` is given.
        repface: suspects from training, which are merged with those of `report`.
        flipped_mask: the samples that are known to be mislabeled, to log the suspects' precision and recall.
        plot_shape: if given, the image shape for suspects.png, outliers.png and duplicates.png.
    """
    if repface is not None:
        suspects = merge_suspects(repface, dataset, report)
    else:
        assert report is not None
        suspects = report.suspects
    findings = collect_findings(dataset, suspects, report)
    manifest = Manifest.from_findings(findings, data_path, data_options)
    directory.mkdir(parents=True, exist_ok=True)
    _archive_previous_audit(directory, manifest.id)
    manifest.save(directory)
    write_csv_reports(directory, findings, manifest.id)
    dataset_name = "glyphs" if data_path is None else data_path.resolve().name
    write_html_report(directory / REPORT_NAME, findings, manifest.id, dataset_name)
    if plot_shape is not None:
        from fastloss.cli.review.plots import plot_findings  # Matplotlib is slow to import.

        plot_findings(directory, findings, plot_shape)
    _log_summary(findings, suspects, flipped_mask)
    logger.info("To review them, open %s", (directory / REPORT_NAME).absolute().as_uri())
