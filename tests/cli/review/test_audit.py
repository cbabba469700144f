"""Tests of the recognition trainer's label audit: without training, after training, and on several ranks."""

import csv

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from fastloss.cli import main
from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.batches import BatchLoader
from fastloss.cli.trainer.config import TrainingConfig
from fastloss.cli.trainer.embeddings import audit_labels
from fastloss.cli.trainer.encoder import Encoder
from fastloss.cli.trainer.runtime import Runtime
from tests.cli.dataset_files import generate_images, write_image_directory
from tests.ranks import run_ranks

# The dataset has one flipped label, one outlier image, and a class 12 that duplicates class 7.
IMAGES, TRUE_LABELS = generate_images(12, 12, noise_std=10)
LABELS = TRUE_LABELS.copy()
FLIPPED_INDEX, OUTLIER_INDEX = np.flatnonzero(TRUE_LABELS == 1)[0], np.flatnonzero(TRUE_LABELS == 2)[0]
LABELS[FLIPPED_INDEX], LABELS[np.flatnonzero(TRUE_LABELS == 7)[::2]] = 5, 12
IMAGES[OUTLIER_INDEX] = generate_images(1, 1, seed=9)[0][0]


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


class PretrainedModelStub(torch.nn.Flatten):
    """Replaces `timm.create_model`, to avoid a download. Its features are the pixels."""

    def __init__(self, name, pretrained, num_classes, **_):
        super().__init__()
        assert pretrained and num_classes == 0


def test_main_audit_only_with_pretrained_backbone(tmp_path, monkeypatch):
    paths, run_directory = write_image_directory(tmp_path / "faces", IMAGES, LABELS), tmp_path / "run"
    (tmp_path / "faces" / "id03" / "corrupt.png").write_bytes(b"not an image")
    monkeypatch.setattr(timm, "create_model", PretrainedModelStub)
    options = ["--audit-only", "--backbone", "resnet18", "--pretrained", "--skip-damaged", "--device", "cpu"]
    main(["train", str(tmp_path / "faces"), "--output", str(run_directory), *options])
    actual = [(row["image"], row["label"], row["suggested"]) for row in read_csv(run_directory / "suspects.csv")]
    assert actual == [(str(paths[FLIPPED_INDEX]), "id05", "id01"), (str(paths[OUTLIER_INDEX]), "id02", "")]
    assert [(row["label"], row["twin"]) for row in read_csv(run_directory / "duplicates.csv")] == [("id07", "id12")]
    for name in ("suspects.png", "outliers.png", "duplicates.png"):
        assert np.asarray(Image.open(run_directory / name)).std() > 5
    assert not (run_directory / "history.json").exists()


def test_main_audit_only_with_init_matches_audit_after_arcface_training(tmp_path):
    np.savez(tmp_path / "set.npz", x=IMAGES, y=LABELS, x_eval=IMAGES[:24], y_eval=TRUE_LABELS[:24])
    arguments = [str(tmp_path / "set.npz"), "--embedding-size", "32", "--batch-size", "32", "--device", "cpu"]
    training_options = ["--heads", "arcface", "--epochs", "4", "--lr", "1e-4", "--shift", "0"]
    main(["train", *arguments, "--output", str(tmp_path / "run"), *training_options])
    audit_options = ["--audit-only", "--init", str(tmp_path / "run/arcface/backbone.pt")]
    main(["train", *arguments, "--output", str(tmp_path / "audit"), *audit_options])
    for name in ("suspects.csv", "duplicates.csv"):
        assert read_csv(tmp_path / "run" / name) == read_csv(tmp_path / "audit" / name)
    assert read_csv(tmp_path / "run" / "suspects.csv")[0]["index"] == str(FLIPPED_INDEX)


@pytest.mark.parametrize("options", [[], ["--init", "a.pt", "--resume", "--output", "a"], ["--no-audit"]], ids=str)
def test_main_audit_only_rejects_incompatible_options(options, capsys):
    with pytest.raises(SystemExit):
        main(["train", "faces", "--audit-only", *options])
    assert "--audit-only" in capsys.readouterr().err.splitlines()[-1]


def test_audit_labels_on_two_ranks_matches_single_process(tmp_path):
    def compute_scores():
        dataset, runtime = IdentityDataset.from_class_names(ImageArray(IMAGES, "x"), LABELS), Runtime()
        backbone = torch.nn.Flatten()
        backbone.register_forward_hook(lambda module, inputs, output: output.float())
        loader = BatchLoader(dataset, Shape(8, 8, 3), TrainingConfig(batch_size=35), runtime)
        report = audit_labels(Encoder(backbone, Shape(8, 8, 3), False, runtime), loader, tmp_path)
        return report and report.scores

    rank_0_scores, rank_1_scores = run_ranks(2, compute_scores)
    assert torch.equal(rank_0_scores, compute_scores())
    assert rank_1_scores is None
    assert not list(tmp_path.iterdir())
