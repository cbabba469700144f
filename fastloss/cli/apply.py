"""Writes a copy of the audited table with samples relabeled or dropped, and classes merged. It never changes the
input."""

import argparse
import logging
import shlex
from pathlib import Path

from fastloss.cli.errors import InputError
from fastloss.cli.readers.embeddings import write_remaining_embeddings
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.review.corrections import compute_corrections
from fastloss.cli.review.decisions import DecisionReader, Decisions
from fastloss.cli.review.findings import Dataset
from fastloss.cli.review.manifest import FILE_NAMES, Manifest
from fastloss.cli.review.spellings import ClassSpellings

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="the output directory of `fastloss audit` or `fastloss train`"
    )
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--decisions",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the file that report.html exports, or an edited suspects.csv or duplicates.csv",
    )
    group.add_argument("--accept-all", action="store_true", help="accept every suggestion, including the merges")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the corrected table, in the input's format; for an image directory, a CSV file of images and labels",
    )


def _check_output_paths(output_paths: list[Path], input_paths: list[Path]) -> None:
    for output_path in filter(Path.exists, output_paths):
        for input_path in filter(Path.exists, input_paths):
            if output_path.samefile(input_path):
                raise InputError(
                    f"writing {output_path} would overwrite the input {input_path}; choose another --output"
                )


def _read_decisions(paths: list[Path], manifest: Manifest, dataset: Dataset) -> Decisions:
    reader = DecisionReader(manifest, ClassSpellings(list(map(str, dataset.class_names.tolist()))))
    for path in paths:
        reader.read_file(path)
    return reader.decisions


def run(args: argparse.Namespace) -> None:
    manifest = Manifest.load(args.directory)
    dataset, options = manifest.read_dataset(), DataOptions.from_dict(manifest.options)
    source = dataset.source
    assert source is not None
    decisions = (
        Decisions.accept_all(manifest) if args.accept_all else _read_decisions(args.decisions, manifest, dataset)
    )
    new_labels, dropped_rows, merged_names = compute_corrections(dataset, decisions)

    output_paths = [args.output]
    input_paths = [source.table.path, *(args.decisions or []), *(args.directory / name for name in FILE_NAMES)]
    if options.embeddings is not None:
        output_paths.append(args.output.with_suffix(".embeddings.npy"))
        input_paths.append(options.embeddings)
    _check_output_paths(output_paths, input_paths)
    source.write_corrected(args.output, new_labels, dropped_rows)
    logger.info(
        f"Wrote {args.output}: {len(new_labels):,} labels changed, {len(dropped_rows):,} samples dropped, "
        f"{len(merged_names):,} classes merged into others"
    )
    if options.embeddings is not None:
        write_remaining_embeddings(options.embeddings, output_paths[1], dropped_rows, options.embedding_column)
        logger.info("Wrote %s, whose rows match it", output_paths[1])
    # The paths in a table are relative to its directory. A generated listing's are relative to the output's.
    table_path = source.table.path
    is_listing = table_path.is_dir() or table_path.suffix.lower() == ".rec"
    has_image_paths = source.image_column is not None and dataset.images is not None and not is_listing
    image_directory = options.image_directory or table_path.parent
    if has_image_paths and not image_directory.samefile(args.output.parent):
        logger.info("To read its images, pass --images %s", shlex.quote(str(image_directory)))
    num_undecided = (
        len(manifest.suspects) - len(decisions.labels),
        len(manifest.duplicates) - len(decisions.merged_names),
    )
    if any(num_undecided):
        logger.info("%d suspects and %d duplicate pairs have no decision, and are unchanged", *num_undecided)
    if new_names := sorted(set(new_labels.values()) - set(map(str, dataset.class_names.tolist()))):
        logger.info("New classes: %s", ", ".join(map(repr, new_names)))
