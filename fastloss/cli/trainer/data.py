"""Reads the datasets that the trainer's options name, and divides them into training and validation sets."""

import argparse
import logging
from dataclasses import dataclass, replace

import numpy as np

from fastloss.cli.arguments import name_paths
from fastloss.cli.errors import InputError
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.formats import read_identities, read_pairs, read_retrieval
from fastloss.cli.readers.names import RunNames
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.splits import flip_labels, hold_out_classes
from fastloss.cli.trainer import glyphs
from fastloss.cli.trainer.validation import ValidationSet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerData:
    original_train_set: IdentityDataset  # before --flip-labels
    train_set: IdentityDataset
    audit_set: IdentityDataset  # `train_set` and the held-out classes, in the order of DATA
    flipped_mask: np.ndarray  # for each sample of `audit_set`
    validation_sets: dict[str, ValidationSet]
    held_out_names: np.ndarray


def _read_eval_set(options: argparse.Namespace, data_options: DataOptions) -> ValidationSet | None:
    """Return the set that --eval names, or else DATA's queries and gallery."""
    if options.eval is None:
        return None if options.data is None else read_retrieval(options.data, data_options)
    eval_options = data_options.adapt_to_other_file()
    if (retrieval_set := read_retrieval(options.eval, eval_options)) is not None:
        return retrieval_set
    main_set, bundled_eval_set = read_identities(options.eval, eval_options)
    return bundled_eval_set or main_set


def load_data(options: argparse.Namespace, source_names: RunNames | None) -> TrainerData:
    """`source_names` are those of the run given by --from, if any."""
    data_options = DataOptions.from_arguments(options)
    full_set, bundled_eval_set = (
        glyphs.generate_glyphs() if options.data is None else read_identities(options.data, data_options)
    )
    if len(full_set.class_names) < 2:
        raise InputError(f"{options.data} has only the class {full_set.class_names[0]}; expected two or more")
    original_train_set, held_out_names = full_set, full_set.class_names[:0]
    validation_sets: dict[str, ValidationSet] = {}
    if not options.audit_only:
        eval_set = _read_eval_set(options, data_options) or bundled_eval_set
        if eval_set is None and not options.pairs:
            original_train_set, eval_set = hold_out_classes(
                full_set, None if source_names is None else source_names.held_out
            )
            held_out_names = eval_set.class_names
            logger.info(
                "Holding out %d classes for verification; pass --eval or --pairs to train on all", len(held_out_names)
            )
        if eval_set is not None:
            validation_sets["unseen classes" if isinstance(eval_set, IdentityDataset) else "queries"] = eval_set
        for name, path in name_paths(options.pairs).items():
            validation_sets[name] = read_pairs(path, options.pairs_root, data_options)

    train_set = flip_labels(original_train_set, options.flip_labels, options.seed)
    is_training_class, audit_labels = ~np.isin(full_set.class_names, held_out_names), full_set.labels.copy()
    audit_labels[is_training_class[full_set.labels]] = np.flatnonzero(is_training_class)[train_set.labels]
    audit_set, flipped_mask = replace(full_set, labels=audit_labels), audit_labels != full_set.labels
    return TrainerData(original_train_set, train_set, audit_set, flipped_mask, validation_sets, held_out_names)
