"""Tests of batch loading and augmentation."""

import torch

from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.batches import BatchLoader, augment_images
from fastloss.cli.trainer.config import TrainingConfig
from fastloss.cli.trainer.runtime import Runtime
from tests.cli.dataset_files import generate_images
from tests.ranks import run_ranks


def test_augment_images_translates_and_mirrors():
    images = torch.arange(9).view(1, 3, 3, 1).expand(2, 3, 3, 1)
    actual = augment_images(images, torch.tensor([[1, -1], [0, 0]]), torch.tensor([False, True]))
    assert actual[..., 0].tolist() == [[[1, 2, 2], [1, 2, 2], [4, 5, 5]], [[2, 1, 0], [5, 4, 3], [8, 7, 6]]]


def test_iterate_epoch_partitions_single_process_batches_across_ranks():
    images, labels = generate_images(16, 12)
    dataset = IdentityDataset.from_class_names(ImageArray(images, "x"), labels)

    def load_epoch():
        loader = BatchLoader(dataset, Shape(8, 8, 3), TrainingConfig(batch_size=32, mirror=True), Runtime())
        return list(loader.iterate_epoch(5))

    global_batches = load_epoch()
    assert torch.cat([indices for *_, indices in global_batches]).sort().values.tolist() == list(range(len(dataset)))
    for rank, batches in enumerate(run_ranks(3, load_epoch)):
        torch.testing.assert_close(batches, [[tensor[rank::3] for tensor in batch] for batch in global_batches])
