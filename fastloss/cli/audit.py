"""Finds wrong labels, outliers and duplicate classes. It writes report.html for reviewing them, and suspects.csv,
duplicates.csv and classes.csv. `fastloss apply` then writes the corrected table."""

import argparse
import dataclasses
import logging
from pathlib import Path

import fastloss
from fastloss import AuditReport
from fastloss.cli.errors import InputError, UsageError
from fastloss.cli.readers.datasets import EmbeddingDataset
from fastloss.cli.readers.formats import read_dataset
from fastloss.cli.readers.options import DataOptions, add_data_arguments
from fastloss.cli.review.findings import Dataset
from fastloss.cli.review.output import check_output_directory, write_audit
from fastloss.cli.trainer.batches import BatchLoader
from fastloss.cli.trainer.config import TrainingConfig
from fastloss.cli.trainer.embeddings import audit_labels
from fastloss.cli.trainer.encoder import add_encoder_arguments, load_encoder
from fastloss.cli.trainer.runtime import Runtime

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="images in any format of `fastloss train`, a table whose rows match those of --embeddings, "
        "or an .npz or Parquet file with labels and embeddings",
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY", help="where to write the reports")
    parser.add_argument("--skip-damaged", action="store_true", help="log and skip unreadable images")
    add_encoder_arguments(parser)
    add_data_arguments(parser, embeddings=True)


def _audit_dataset(dataset: Dataset, args: argparse.Namespace) -> AuditReport:
    if isinstance(dataset, EmbeddingDataset):
        if args.run or args.pretrained or args.backbone:
            raise UsageError(f"{args.data} already has embeddings; omit --run, --backbone and --pretrained")
        try:
            return fastloss.audit(dataset.embeddings, dataset.labels, device=Runtime.from_arguments(args).device)
        except ValueError as error:
            raise InputError(f"the labels cannot be audited: {error}") from error
    encoder = load_encoder(args, dataset.images)
    runtime = dataclasses.replace(encoder.runtime, skip_damaged=args.skip_damaged)
    args.output.mkdir(parents=True, exist_ok=True)
    report = audit_labels(encoder, BatchLoader(dataset, encoder.shape, TrainingConfig(), runtime), args.output)
    assert report is not None  # This process is rank 0.
    return report


def run(args: argparse.Namespace) -> None:
    options = DataOptions.from_arguments(args)
    dataset = read_dataset(args.data, options)
    if len(dataset.class_names) < 2:
        raise InputError(f"{args.data} has only the class {dataset.class_names[0]}; expected two or more")
    check_output_directory(args.output, dataset)
    logger.info(f"Auditing {len(dataset):,} samples of {len(dataset.class_names):,} classes, into {args.output}")
    write_audit(args.output, dataset, args.data, options, _audit_dataset(dataset, args))
