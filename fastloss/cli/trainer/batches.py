"""Loads shuffled and augmented batches. The global batches do not depend on the world size."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fastloss import IndexedDataset
from fastloss.cli.errors import InputError
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.config import TrainingConfig
from fastloss.cli.trainer.runtime import Runtime
from fastloss.native.integers import ceil_div

IGNORE_INDEX = -100  # the default `ignore_index` of the heads
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # images, labels and sample indices
logger = logging.getLogger(__name__)


class _DecodedDataset(Dataset[tuple[np.ndarray, int, str]]):
    """Each item is (pixels, label, error message). The message is empty if the image is readable.

    The error is returned instead of raised, because DataLoader adds the worker's traceback to its message.
    """

    def __init__(self, dataset: IdentityDataset, shape: Shape) -> None:
        self.dataset, self.shape = dataset, shape

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int, str]:
        dataset = self.dataset
        try:
            return dataset.images.load_pixels(dataset.image_indices[index], self.shape), int(dataset.labels[index]), ""
        except InputError as error:
            return np.zeros(self.shape, np.uint8), IGNORE_INDEX, str(error)


def augment_images(images: torch.Tensor, shifts: torch.Tensor, mirror_mask: torch.Tensor) -> torch.Tensor:
    """Translate `images` [B, H, W, C] by `shifts` [B, 2] with edge padding, and mirror those in `mirror_mask` [B].

    Both transforms are applied in one gather.
    """
    batch_size, height, width, _ = images.shape
    batch_indices, rows, columns = (torch.arange(size, device=images.device) for size in (batch_size, height, width))
    rows = (rows - shifts[:, :1]).clamp(0, height - 1)
    columns = (columns - shifts[:, 1:]).clamp(0, width - 1)
    columns = torch.where(mirror_mask[:, None], columns.flip(1), columns)
    return images[batch_indices[:, None, None], rows[:, :, None], columns[:, None, :]]


class BatchLoader:
    """Yields this rank's slice of each global batch."""

    def __init__(self, dataset: IdentityDataset, shape: Shape, config: TrainingConfig, runtime: Runtime) -> None:
        self.dataset = IndexedDataset(_DecodedDataset(dataset, shape))
        self.config, self.runtime, self.labels = config, runtime, dataset.labels
        self.batch_size = min(config.batch_size, len(dataset))
        if self.batch_size < 2 * runtime.world_size:
            raise InputError(f"a batch size of {self.batch_size} is too small: batch norm needs 2 images on each rank")

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the shuffled and augmented batches of `epoch`, on this rank's device."""
        config, runtime = self.config, self.runtime
        rng = np.random.default_rng([config.seed, epoch])
        rank_slice = slice(runtime.rank, None, runtime.world_size)
        batch_indices = rng.permutation(len(self.dataset))[: len(self) * self.batch_size].reshape(len(self), -1)
        for images, labels, indices in self._load_batches(batch_indices[:, rank_slice]):
            shifts = torch.tensor(rng.integers(-config.shift, config.shift + 1, (self.batch_size, 2))[rank_slice])
            mirror_mask = torch.tensor(rng.random(self.batch_size)[rank_slice] < 0.5 * config.mirror)
            images, labels, indices, shifts, mirror_mask = (
                tensor.to(runtime.device, non_blocking=True)
                for tensor in (images, labels, indices, shifts, mirror_mask)
            )
            yield augment_images(images, shifts, mirror_mask), labels, indices

    def iterate_sequentially(self, classes: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield batches in dataset order, on the CPU and without augmentation, of all samples or those of `classes`.

        The last batch is padded by repeating the first samples.
        """
        indices = np.arange(len(self.dataset)) if classes is None else np.flatnonzero(np.isin(self.labels, classes))
        batch_indices = np.resize(indices, (ceil_div(len(indices), self.batch_size), self.batch_size))
        return self._load_batches(batch_indices[:, self.runtime.rank :: self.runtime.world_size])

    def _load_batches(self, batch_indices: np.ndarray) -> Iterator[Batch]:
        data_loader = DataLoader(
            self.dataset,
            batch_sampler=list(batch_indices),
            num_workers=self.runtime.num_workers,
            pin_memory=self.runtime.device.type == "cuda",
        )
        for images, labels, error_messages, indices in data_loader:
            for message in filter(None, error_messages):
                self._handle_image_error(message)
            yield images, labels, indices

    def _handle_image_error(self, message: str) -> None:
        if not self.runtime.skip_damaged:
            raise InputError(f"{message}. --skip-damaged trains without such images")
        if message not in self.runtime.logged_errors:
            self.runtime.logged_errors.add(message)
            logger.error("Skipping: %s", message)
