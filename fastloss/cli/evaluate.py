"""Computes recognition metrics and plots them, for images with a trained network, or for embeddings. By default it
verifies all pairs of DATA, and searches for each sample among the others. If DATA has a query set and a gallery, as
Market-1501 does, or with --gallery, it reports retrieval, and open-set identification if some queries have no match."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastloss.cli.arguments import name_paths, parse_fraction, parse_positive_int, parse_probability
from fastloss.cli.errors import InputError, UsageError
from fastloss.cli.evaluation import reports
from fastloss.cli.evaluation.protocols import Evaluation, LabeledEmbeddings, Protocols
from fastloss.cli.readers.datasets import EmbeddingDataset, IdentityDataset
from fastloss.cli.readers.formats import has_embeddings, read_dataset, read_identities, read_pairs, read_retrieval
from fastloss.cli.readers.image_directories import read_image_directory
from fastloss.cli.readers.images import ImageSource
from fastloss.cli.readers.names import FILE_NAME as NAMES_FILE_NAME
from fastloss.cli.readers.names import RunNames
from fastloss.cli.readers.options import DataOptions, add_data_arguments
from fastloss.cli.readers.trials import score_trials
from fastloss.cli.trainer.encoder import Encoder, add_encoder_arguments, load_encoder
from fastloss.cli.trainer.output import create_run_directory, read_settings
from fastloss.cli.trainer.runtime import Runtime

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="labeled images as for `fastloss train`, a table with --embeddings, or an .npz or Parquet file of both",
    )
    parser.add_argument("--output", type=Path, metavar="DIRECTORY", help="default: a new directory in runs/")
    add_encoder_arguments(parser)

    group = parser.add_argument_group("protocol (default: all of DATA)")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--held-out", action="store_true", help="use only the classes that --run held out of DATA")
    choice.add_argument(
        "--pairs",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="pair lists, trial lists, IJB's template pairs or insightface .bin files. "
        "DATA holds their embeddings, or is the root of their paths (default: each list's directory)",
    )
    choice.add_argument("--gallery", type=Path, metavar="DATA", help="the gallery in which DATA's samples are searched")
    group.add_argument("--gallery-embeddings", type=Path, metavar="FILE", help="as --embeddings, for --gallery")

    group = parser.add_argument_group("operating points")
    for option, parse_value, default, description in (
        ("--far", parse_fraction, [1e-3, 1e-4], "false accept rates"),
        ("--ranks", parse_positive_int, [1, 5, 10], "ranks of retrieval"),
        ("--fpir", parse_fraction, [0.01, 0.1], "false positive identification rates"),
    ):
        help_text = f"{description} (default: {' '.join(map(str, default))})"
        group.add_argument(option, type=parse_value, nargs="+", default=default, help=help_text)
    group.add_argument(
        "--p-target", type=parse_probability, default=0.01, help="minDCF's prior of a genuine pair (default: 0.01)"
    )
    add_data_arguments(parser, embeddings=True)


def _check_arguments(args: argparse.Namespace) -> None:
    if args.data is None and (not args.pairs or args.embeddings):
        raise UsageError("DATA is required, except with --pairs of images")
    if args.data is not None and read_settings(args.data) is not None:
        raise UsageError(f"{args.data} is a run, not a dataset; use: fastloss evaluate DATA --run {args.data}")
    if args.gallery_embeddings and not args.gallery:
        raise UsageError("--gallery-embeddings requires --gallery")
    if args.held_out and not args.run:
        raise UsageError("--held-out requires --run")
    for name in reports.FILE_NAMES:
        if args.output is not None and (args.output / name).exists():
            raise InputError(f"{args.output} already contains {name}; choose another --output")


def _read_gallery(path: Path, options: DataOptions) -> IdentityDataset | EmbeddingDataset:
    if path.is_dir() and options.embeddings is None:
        return read_image_directory(path, options, keep_distractors=True)
    return read_dataset(path, options)


class _Evaluator:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.options = args, DataOptions.from_arguments(args)
        self.protocols = Protocols(args.far, args.p_target, args.ranks, args.fpir, Runtime.from_arguments(args).device)
        self.encoder: Encoder | None = None
        self.has_embeddings = args.data is not None and has_embeddings(args.data, self.options)
        if self.has_embeddings and (args.run or args.pretrained):
            raise UsageError("--run and --pretrained embed images, but DATA already has embeddings")

    def _embed_images(self, images: ImageSource, indices: np.ndarray | None = None) -> np.ndarray:
        self.encoder = self.encoder or load_encoder(self.args, images)
        return self.encoder.embed_images(images, indices)

    def _embed_dataset(self, dataset: IdentityDataset | EmbeddingDataset) -> LabeledEmbeddings:
        if isinstance(dataset, EmbeddingDataset):
            embeddings = dataset.embeddings
        else:
            embeddings = self._embed_images(dataset.images, dataset.image_indices)
        return LabeledEmbeddings(embeddings, dataset.class_names.astype(str)[dataset.labels], dataset.cameras)

    def _evaluate_pair_list(self, name: str, path: Path) -> Evaluation:
        data_path = self.args.data
        if self.has_embeddings:
            return self.protocols.evaluate_pairs(name, *score_trials(path, data_path, self.options))
        if data_path is not None and not data_path.is_dir():
            raise InputError(f"with --pairs, DATA must hold embeddings or be a directory of images, got {data_path}")
        pairs = read_pairs(path, data_path, self.options)
        return self.protocols.evaluate_pairs(
            name, pairs.compute_scores(self._embed_images(pairs.images)), pairs.is_genuine
        )

    def _select_classes(self, dataset: IdentityDataset | EmbeddingDataset) -> IdentityDataset | EmbeddingDataset:
        """Apply --held-out, or report that the network was trained on classes of `dataset`."""
        if self.args.run is None or not (self.args.held_out or (self.args.run / NAMES_FILE_NAME).exists()):
            return dataset
        run_names, class_names = RunNames.load(self.args.run), dataset.class_names.astype(str)
        if self.args.held_out:
            if not (class_mask := np.isin(class_names, run_names.held_out)).any():
                raise InputError(f"{self.args.run} held out no class of {self.args.data}; omit --held-out")
            return dataset.select_samples(class_mask[dataset.labels])
        if num_trained := np.isin(class_names, run_names.classes).sum():
            logger.warning(
                f"{num_trained:,} of the {len(class_names):,} classes have the name of a training class, and such "
                f"classes inflate the metrics.{' --held-out omits them.' if len(run_names.held_out) else ''}"
            )
        return dataset

    def iterate_evaluations(self) -> Iterator[Evaluation]:
        args, options, protocols = self.args, self.options, self.protocols
        if args.pairs:
            yield from (self._evaluate_pair_list(name, path) for name, path in name_paths(args.pairs).items())
            return
        name = args.data.resolve().name
        if args.gallery is not None:
            gallery_options = options.adapt_to_other_file(args.gallery_embeddings)
            datasets = read_dataset(args.data, options), _read_gallery(args.gallery, gallery_options)
        elif not args.held_out and (retrieval_set := read_retrieval(args.data, options)) is not None:
            datasets = retrieval_set.queries, retrieval_set.gallery
        else:
            data = self._embed_dataset(self._select_classes(self._read_evaluation_set()))
            yield protocols.evaluate_all_pairs(name, data)
            yield protocols.evaluate_retrieval(name, data, None)
            return
        queries, gallery = map(self._embed_dataset, datasets)
        yield protocols.evaluate_retrieval(name, queries, gallery)
        if not np.isin(queries.class_names, gallery.class_names).all():
            yield protocols.evaluate_identification(name, queries, gallery)

    def _read_evaluation_set(self) -> IdentityDataset | EmbeddingDataset:
        if self.has_embeddings:
            return read_dataset(self.args.data, self.options)
        dataset, bundled_eval_set = read_identities(self.args.data, self.options)
        if bundled_eval_set is None or self.args.held_out:
            return dataset
        logger.info("Using the evaluation arrays of %s", self.args.data)
        return bundled_eval_set


def run(args: argparse.Namespace) -> None:
    _check_arguments(args)
    evaluations = []
    try:
        for evaluation in _Evaluator(args).iterate_evaluations():
            print(reports.format_evaluation(evaluation), flush=True)
            evaluations.append(evaluation)
    except ValueError as error:  # `fastloss.metrics` rejects data on which a metric is undefined.
        raise InputError(f"{args.data or args.pairs[0]} cannot be evaluated: {error}") from error
    directory = args.output or create_run_directory(f"{(args.data or args.pairs[0]).resolve().stem}-evaluation")
    directory.mkdir(parents=True, exist_ok=True)
    print(f"\nIn {directory}: {', '.join(reports.write_reports(directory, evaluations))}")
