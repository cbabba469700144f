"""Compares losses with the same network, batches and schedule, for the attribute and ordinal examples."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastloss.cli.arguments import parse_device, parse_non_negative_int, parse_positive_float, parse_positive_int
from fastloss.cli.errors import InputError, exit_on_error
from fastloss.cli.progress import track_progress
from fastloss.cli.readers.dialect import add_dialect_options
from fastloss.cli.readers.images import ImageFiles, Shape
from fastloss.cli.readers.samples import Samples
from fastloss.cli.trainer.backbones import build_backbone
from fastloss.cli.trainer.encoder import ImageBatches
from fastloss.cli.trainer.schedule import compute_one_cycle_lr

HIDDEN_SIZE = 256  # number of input features of the head
LossFunction = Callable[[Tensor, Tensor], Tensor]


def build_parser(
    name: str, description: str, data_help: str, default_runs: int, default_epochs: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m examples.{name}", description=description)
    parser.add_argument("data", nargs="?", type=Path, help=data_help)
    parser.add_argument("--images", type=Path, help="root directory of a table's image paths (default: the table's)")
    parser.add_argument("--image-column", metavar="COLUMN", help="column of image paths (default: detected)")
    parser.add_argument(
        "--person",
        metavar="COLUMN",
        help="column of person IDs, for splitting by person, or none to split by row (default: detected by name)",
    )
    parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN", help="table columns to ignore")
    parser.add_argument(
        "--runs",
        type=parse_positive_int,
        default=default_runs,
        help="number of seeds, each with its own split unless the dataset defines one (default: %(default)s)",
    )
    parser.add_argument("--epochs", type=parse_positive_int, default=default_epochs, help="default: %(default)s")
    parser.add_argument("--batch-size", type=parse_positive_int, default=128, help="default: %(default)s")
    parser.add_argument(
        "--lr",
        type=parse_positive_float,
        help="peak learning rate of AdamW (default: 0.01 for features, 0.001 for images)",
    )
    parser.add_argument(
        "--backbone", default="small", help="for images: small, or a timm model such as resnet50 (default: %(default)s)"
    )
    parser.add_argument("--pretrained", action="store_true", help="initialize a timm model with pretrained weights")
    parser.add_argument("--image-size", type=parse_positive_int, help="default: the first image's size, at most 112")
    parser.add_argument(
        "--workers", type=parse_non_negative_int, default=0, help="number of DataLoader workers (default: %(default)s)"
    )
    parser.add_argument("--device", type=parse_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add_dialect_options(parser)
    return parser


def run_command(command: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Call `command(options)`. On an `InputError` or `OSError`, exit with a one-line message and no traceback."""
    with exit_on_error():
        if options.data is not None and not options.data.exists():
            raise InputError(f"{options.data} does not exist")
        command(options)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))} |")


def format_mean_and_std(values: Sequence[float], decimals: int) -> str:
    std_text = f" ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{decimals}f}{std_text}"


class Trainer:
    """Trains on one train/test split.

    Features are standardized with the statistics of the training rows, and missing values are imputed with the mean.
    """

    def __init__(self, samples: Samples, seed: int, options: argparse.Namespace) -> None:
        self.seed, self.options = seed, options
        self.train_indices, self.test_indices = map(torch.from_numpy, samples.split_indices(seed))
        self.inputs: Tensor | ImageBatches
        if isinstance(samples.inputs, ImageFiles):
            size = options.image_size
            shape = Shape(size, size, 3) if size else samples.inputs.get_default_shape()
            self.inputs = ImageBatches(samples.inputs, shape)
        else:
            features = samples.inputs.astype(np.float64)
            with warnings.catch_warnings(action="ignore"):  # NumPy warns about all-NaN columns.
                mean, std = np.nanmean(features[self.train_indices], 0), np.nanstd(features[self.train_indices], 0)
            features = np.nan_to_num((features - mean) / np.where(std > 1e-12 * np.abs(mean), std, np.inf))
            self.inputs = torch.from_numpy(features).to(options.device, torch.float32)

    def _build_encoder(self) -> nn.Module:
        if isinstance(self.inputs, Tensor):
            return nn.Sequential(nn.Linear(self.inputs.shape[1], HIDDEN_SIZE), nn.ReLU())
        backbone = build_backbone(self.options.backbone, self.inputs.shape, HIDDEN_SIZE, self.options.pretrained)
        return nn.Sequential(backbone, nn.ReLU())

    def _load_inputs(self, batches: Sequence[Tensor]) -> Iterable[Tensor]:
        if isinstance(self.inputs, Tensor):
            return (self.inputs[indices] for indices in batches)
        return (pixels.to(self.options.device) for pixels in self.inputs.iterate(batches, self.options.workers))

    def fit_predict(
        self, loss_name: str, build_head: Callable[[int], nn.Module], loss_fn: LossFunction, targets: Tensor
    ) -> Tensor:
        """Train a new model on `targets`, one for each training row, and return its outputs for the test rows."""
        options = self.options
        torch.manual_seed(self.seed)
        model = nn.Sequential(self._build_encoder(), build_head(HIDDEN_SIZE)).to(options.device)
        generator = torch.Generator().manual_seed(self.seed)
        # Batch norm needs at least two rows in each batch.
        steps_per_epoch = min(math.ceil(len(targets) / options.batch_size), len(targets) // 2)
        permutations = (torch.randperm(len(targets), generator=generator) for _ in range(options.epochs))
        batches = [batch for permutation in permutations for batch in permutation.tensor_split(steps_per_epoch)]
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        peak_lr = options.lr or (0.01 if isinstance(self.inputs, Tensor) else 0.001)
        targets = targets.to(options.device)
        steps = zip(batches, self._load_inputs([self.train_indices[batch] for batch in batches]), strict=True)
        progress_bar = track_progress(steps, f"run {self.seed + 1}, {loss_name}", len(batches))
        for step, (batch, inputs) in enumerate(progress_bar):
            optimizer.param_groups[0]["lr"] = compute_one_cycle_lr(peak_lr, step / len(batches))
            optimizer.zero_grad()
            loss_fn(model(inputs), targets[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            test_inputs = self._load_inputs(self.test_indices.split(options.batch_size))
            outputs = torch.cat([model.eval()(inputs) for inputs in test_inputs]).cpu()
        if not outputs.isfinite().all():
            raise InputError(f"training with {loss_name} diverged; try a lower --lr")
        return outputs
