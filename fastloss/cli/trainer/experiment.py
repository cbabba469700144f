"""Trains each head in turn on the same data, and compares the results."""

import argparse
import contextlib
import logging
import time
import zlib
from dataclasses import asdict, fields
from pathlib import Path

import fastloss
from fastloss import Suspects
from fastloss.cli.readers.names import RunNames, compute_index_mapping
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.review.output import write_audit
from fastloss.cli.review.repface import RepFaceResult
from fastloss.cli.trainer import output, plots
from fastloss.cli.trainer.backbones import build_backbone, build_feature_extractor, load_backbone
from fastloss.cli.trainer.batches import BatchLoader
from fastloss.cli.trainer.config import WEIGHTS_FILE_NAME, TrainingConfig
from fastloss.cli.trainer.data import load_data
from fastloss.cli.trainer.embeddings import audit_labels
from fastloss.cli.trainer.encoder import Encoder, select_shape
from fastloss.cli.trainer.image_matching import check_same_images, compute_image_mapping
from fastloss.cli.trainer.runtime import Runtime
from fastloss.cli.trainer.training import TrainingRun
from fastloss.cli.trainer.validation import build_validator

logger = logging.getLogger(__name__)


class Experiment:
    """All ranks train. Rank 0 also runs validation and writes the reports."""

    def __init__(self, options: argparse.Namespace, runtime: Runtime) -> None:
        self.options, self.runtime = options, runtime
        self.config = TrainingConfig(**{field.name: getattr(options, field.name) for field in fields(TrainingConfig)})
        self.source_names = None if options.source_run is None else RunNames.load(options.source_run)
        self.data = load_data(options, self.source_names)
        original_dataset, self.dataset = self.data.original_train_set, self.data.train_set
        self.names = RunNames.from_dataset(original_dataset, options.data, self.data.held_out_names)
        self.shape = select_shape(original_dataset.images, options.image_size)
        self.validators = {
            name: build_validator(name, dataset, self.shape, options.far)
            for name, dataset in self.data.validation_sets.items()
            if runtime.rank == 0
        }
        self.settings = asdict(self.config) | {
            "flip_labels": options.flip_labels,
            "image_shape": list(self.shape),
            "images": len(original_dataset),
            "classes": len(original_dataset.class_names),
            "labels_checksum": zlib.crc32(original_dataset.labels.tobytes()),
        }
        if options.audit_only:
            self.settings["audit_only"] = True

    def run(self) -> None:
        options = self.options
        dataset_name = "glyphs" if options.data is None else options.data.resolve().stem
        lock = output.lock_run_directory(options.output, dataset_name, self.settings, options.resume)
        with lock if self.runtime.rank == 0 else contextlib.nullcontext(Path()) as directory:
            self.output_directory = self.runtime.broadcast_object(directory)
            if options.audit_only:
                self._audit_without_training()
            else:
                self._train_heads()
            if self.runtime.rank == 0:
                logger.info(f"\nIn {directory}: {', '.join(sorted(path.name for path in directory.glob('[!.]*')))}")

    def _audit_without_training(self) -> None:
        logger.info(
            f"Auditing {len(self.dataset):,} images of {len(self.dataset.class_names):,} classes, "
            f"into {self.output_directory}"
        )
        if self.options.init is None:
            backbone = build_feature_extractor(self.config.backbone, self.shape)
        else:
            backbone = build_backbone(self.config.backbone, self.shape, self.config.embedding_size)
            load_backbone(backbone, self.options.init)
        encoder = Encoder(backbone.to(self.runtime.device), self.shape, self.config.mirror, self.runtime)
        self._report_label_errors(encoder, None)

    def _train_heads(self) -> None:
        if self.runtime.rank == 0:
            if self.options.resume:
                check_same_images(self.output_directory, self.names)
            self.names.save(self.output_directory)
        num_flipped = self.data.flipped_mask.sum()
        flipped_text = f", {num_flipped:,} of them with a flipped label" if num_flipped else ""
        logger.info(
            f"Training on {len(self.dataset):,} images of {len(self.dataset.class_names):,} classes{flipped_text}, "
            f"into {self.output_directory}"
        )
        histories = {head_name: self._train_head(head_name) for head_name in self.options.heads}
        if self.runtime.rank == 0:
            self._report_comparison(histories)

    def _train_head(self, head_name: str) -> plots.History:
        run = TrainingRun(head_name, self.dataset, self.shape, self.config, self.runtime)
        head_directory = self.output_directory / head_name.lower()
        if self.options.resume and fastloss.checkpoint.exists(head_directory / "checkpoint"):
            run.load_checkpoint(head_directory / "checkpoint")
            logger.info("%s resumes after epoch %d", head_name, len(run.history))
        elif self.source_names is not None:
            class_mapping = compute_index_mapping(self.source_names.classes, self.names.classes)
            sample_mapping = compute_image_mapping(self.source_names.images, self.names.images)
            source_checkpoint = self.options.source_run / head_name.lower() / "checkpoint"
            num_added = run.load_remapped_checkpoint(source_checkpoint, class_mapping, sample_mapping)
            num_kept, num_dropped = (class_mapping >= 0).sum(), (class_mapping < 0).sum()
            logger.info(f"{head_name} keeps {num_kept:,} classes, drops {num_dropped:,} and adds {num_added:,}")
        elif self.options.init is not None:
            load_backbone(run.backbone, self.options.init)
        if len(run.history) == self.config.epochs:  # Training is complete, but the validation sets may be new.
            self._run_validation(run)
        while len(run.history) < self.config.epochs:
            start_time = time.perf_counter()
            metrics = run.train_epoch()
            validation_text = self._run_validation(run)
            run.save_checkpoint(head_directory / "checkpoint")
            corrected_text = f"  corrected {metrics['noisy']:5.1%}" if "noisy" in metrics else ""
            logger.info(
                f"{head_name} {len(run.history):3}/{self.config.epochs}  loss {metrics['loss']:5.2f}  "
                f"{validation_text}{corrected_text}  {time.perf_counter() - start_time:.0f} s"
            )
        suspects = run.get_suspects()
        if self.runtime.rank == 0:
            output.write_weights(head_directory / WEIGHTS_FILE_NAME, run.backbone)
        if head_name == "RepFace" and suspects is None:
            logger.info("No suspects: RepFace had not learned enough to start correcting labels. Train for longer.")
        elif head_name == ("RepFace" if "RepFace" in self.options.heads else self.options.heads[-1]):
            self._report_label_errors(run.encoder, suspects)
        return run.history

    def _run_validation(self, run: TrainingRun) -> str:
        """Add the validation metrics to `run.history[-1]`, and return them formatted for the log."""
        summaries = []
        for name, validator in self.validators.items():
            values = validator.evaluate_encoder(run.encoder)
            run.history[-1] |= {f"{name}: {key}": value for key, value in values.items()}
            texts = (f"{title} {values[key]:5.1%}" for key, title in validator.titles.items())
            summaries.append(f"{name}: {', '.join(texts)}")
        return "  ".join(summaries)

    def _report_label_errors(self, encoder: Encoder, suspects: Suspects | None) -> None:
        """Run the audit unless it is disabled, and write the reports. Collective. `suspects` are RepFace's, if any."""
        directory = self.output_directory
        loader = BatchLoader(self.data.audit_set, self.shape, self.config, self.runtime)
        report = None if self.options.no_audit else audit_labels(encoder, loader, directory)
        if self.runtime.rank == 0 and (report is not None or suspects is not None):
            write_audit(
                directory,
                self.data.audit_set,
                self.options.data,
                DataOptions.from_arguments(self.options),
                report,
                repface=None if suspects is None else RepFaceResult(self.dataset, suspects),
                flipped_mask=self.data.flipped_mask,
                plot_shape=self.shape,
            )

    def _report_comparison(self, histories: dict[str, plots.History]) -> None:
        plot_titles = {}
        for name, validator in self.validators.items():
            plotted_key, plotted_title = [*validator.titles.items()][-1]
            plot_titles[f"{name}: {plotted_key}"] = f"{plotted_title}, {name}"
            logger.info(f"\n{name:16}{''.join(f'{title:>20}' for title in validator.titles.values())}")
            for head_name, history in histories.items():
                values = {
                    key.removeprefix(f"{name}: "): value
                    for key, value in history[-1].items()
                    if key.startswith(f"{name}: ")
                }
                cells = (f"{validator.format_metric(values, key):>20}" for key in validator.titles)
                logger.info(f"{head_name:{max(16, len(name))}}{''.join(cells)}")
        plot_titles["accuracy"] = "Agreement with the training labels"
        plots.plot_curves(self.output_directory / "curves.png", histories, plot_titles, self.options.flip_labels)
        output.write_json(self.output_directory / "history.json", histories)
