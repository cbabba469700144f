"""Embeds images in one process, with a backbone that is in training, saved in a run, or pretrained."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from fastloss.cli.arguments import parse_positive_int
from fastloss.cli.errors import InputError, UsageError
from fastloss.cli.progress import track_progress
from fastloss.cli.readers.images import ImageSource, Shape
from fastloss.cli.trainer.backbones import build_backbone, build_feature_extractor, load_backbone
from fastloss.cli.trainer.config import HEAD_NAMES, WEIGHTS_FILE_NAME
from fastloss.cli.trainer.output import read_settings
from fastloss.cli.trainer.runtime import Runtime, add_runtime_arguments

BATCH_SIZE = 128


class ImageBatches(Dataset[np.ndarray | InputError]):
    """Maps an array of image indices to a batch of pixels.

    An `InputError` is returned instead of raised, because DataLoader adds the worker's traceback to its message.
    """

    def __init__(self, images: ImageSource, shape: Shape) -> None:
        self.images, self.shape = images, shape

    def __getitem__(self, indices: np.ndarray | torch.Tensor) -> np.ndarray | InputError:
        try:
            return np.stack([self.images.load_pixels(index, self.shape) for index in indices.tolist()])
        except InputError as error:
            return error

    def iterate(self, batches: Sequence[np.ndarray | torch.Tensor], num_workers: int) -> Iterator[torch.Tensor]:
        for pixels in DataLoader(self, None, sampler=batches, num_workers=num_workers):
            if isinstance(pixels, InputError):
                raise pixels
            yield pixels


@dataclass(frozen=True)
class Encoder:
    """A backbone on `runtime.device`, and its preprocessing."""

    backbone: nn.Module
    shape: Shape
    mirror: bool  # whether the outputs for each image and its horizontal flip are summed
    runtime: Runtime

    @torch.no_grad()
    def embed_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the L2-normalized embeddings of uint8 [B, H, W, C], on the CPU."""
        self.backbone.eval()
        pixels = pixels.to(self.runtime.device)
        with self.runtime.autocast():
            outputs = [self.backbone(view) for view in ([pixels, pixels.flip(2)] if self.mirror else [pixels])]
        return F.normalize(torch.stack(outputs).float().sum(0)).cpu()

    def embed_images(self, images: ImageSource, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the embeddings of the images at `indices`, by default all, with a progress bar."""
        indices = np.arange(len(images)) if indices is None else indices
        batches = np.split(indices, range(BATCH_SIZE, len(indices), BATCH_SIZE))
        loader = ImageBatches(images, self.shape).iterate(batches, self.runtime.num_workers)
        progress_bar = track_progress(loader, "embedding", len(batches))
        return torch.cat([self.embed_pixels(pixels) for pixels in progress_bar]).numpy()


def add_encoder_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the network, if DATA holds images")
    group.add_argument("--run", type=Path, metavar="DIRECTORY", help="the output directory of `fastloss train`")
    group.add_argument(
        "--head", type=str.lower, choices=HEAD_NAMES, help="which of the run's networks (default: repface, or its only)"
    )
    group.add_argument("--backbone", metavar="NAME", help="a timm model such as resnet50, with --pretrained")
    group.add_argument("--pretrained", action="store_true", help="download the timm model's pretrained weights")
    group.add_argument(
        "--image-size",
        type=parse_positive_int,
        nargs=2,
        metavar=("H", "W"),
        help="with --pretrained (default: the first image's size, at most 112)",
    )
    group.add_argument("--mirror", action="store_true", help="add each flipped image's embedding (default: the run's)")
    add_runtime_arguments(group)


def _find_weights(run_directory: Path, head_name: str | None) -> Path:
    paths = {name: path for name in HEAD_NAMES if (path := run_directory / name / WEIGHTS_FILE_NAME).is_file()}
    if not paths:
        raise InputError(f"{run_directory} has no trained network; if its run was interrupted, finish it with --resume")
    head_name = head_name or (next(iter(paths)) if len(paths) == 1 else "repface")
    if head_name not in paths:
        raise InputError(f"{run_directory} has the heads {', '.join(paths)}; select one with --head")
    return paths[head_name]


def load_encoder(args: argparse.Namespace, images: ImageSource) -> Encoder:
    """Load the network that the options of `add_encoder_arguments` select. `images` give the default image size."""
    runtime, mirror = Runtime.from_arguments(args), args.mirror
    if args.run is not None:
        if args.backbone or args.pretrained or args.image_size:
            raise UsageError("--run determines the network; omit --backbone, --pretrained and --image-size")
        if (settings := read_settings(args.run)) is None:
            raise InputError(f"--run {args.run} is not the output directory of `fastloss train`")
        shape, mirror = Shape(*settings["image_shape"]), mirror or settings["mirror"]
        backbone = build_backbone(settings["backbone"], shape, settings["embedding_size"])
        load_backbone(backbone, _find_weights(args.run, args.head))
    elif args.pretrained and args.backbone not in (None, "small"):
        shape = select_shape(images, args.image_size)
        backbone = build_feature_extractor(args.backbone, shape)
    else:
        raise UsageError(
            "images need a network: pass --run DIRECTORY or --backbone NAME --pretrained, "
            "or pass their embeddings as --embeddings FILE"
        )
    return Encoder(backbone.to(runtime.device), shape, mirror, runtime)


def select_shape(images: ImageSource, image_size: Sequence[int] | None) -> Shape:
    shape = images.get_default_shape()
    return shape._replace(height=image_size[0], width=image_size[1]) if image_size else shape
