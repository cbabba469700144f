"""Tests of `fastloss train`."""

import copy
import csv
import json
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fastloss import Suspects
from fastloss.cli import main
from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.names import RunNames
from fastloss.cli.readers.splits import flip_labels, hold_out_classes
from fastloss.cli.trainer import glyphs
from fastloss.cli.trainer.encoder import Encoder
from fastloss.cli.trainer.training import TrainingRun
from tests.cli.dataset_files import (
    encode_png,
    generate_images,
    write_file,
    write_image_directory,
    write_insightface_dataset,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
IMAGES, LABELS = generate_images(16, 12)
# With many similar images per class, RepFace detects a mislabeled image long before the backbone can memorize it.
EASY_IMAGES, EASY_LABELS = generate_images(12, 30, noise_std=10)
NOISY_LABELS = flip_labels(IdentityDataset.from_class_names(ImageArray(EASY_IMAGES, "x"), EASY_LABELS), 0.1, 0).labels
MISLABELED_INDICES = np.flatnonzero(NOISY_LABELS != EASY_LABELS)
BASE_OPTIONS = ["--batch-size", 32, "--embedding-size", 16, "--shift", 0, "--device", "cpu"]


def run_trainer(data_path, output_directory, *options):
    """Run the trainer, and return the contents of history.json."""
    main([str(argument) for argument in ("train", data_path, "--output", output_directory, *BASE_OPTIONS, *options)])
    return json.loads((output_directory / "history.json").read_text())


def read_suspects(output_directory):
    with (output_directory / "suspects.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def interrupt_at_epoch(monkeypatch, epoch):
    def train_epoch(run, original=TrainingRun.train_epoch):
        if len(run.history) + 1 == epoch:
            raise KeyboardInterrupt
        return original(run)

    monkeypatch.setattr(TrainingRun, "train_epoch", train_epoch)


@pytest.fixture
def npz_path(tmp_path):
    path, is_train = tmp_path / "set.npz", LABELS < 12
    np.savez(
        path, x_train=IMAGES[is_train], y_train=LABELS[is_train], x_eval=IMAGES[~is_train], y_eval=LABELS[~is_train]
    )
    return path


def test_train_detects_mislabeled_images_in_directory(tmp_path):
    paths = write_image_directory(tmp_path / "faces", EASY_IMAGES, NOISY_LABELS)
    write_image_directory(tmp_path / "eval", *generate_images(5, 4, seed=1))
    options = ["--eval", tmp_path / "eval", "--epochs", 14, "--lr", 0.01]
    history = run_trainer(tmp_path / "faces", tmp_path / "run", *options)

    assert history["RepFace"][-1]["accuracy"] == pytest.approx(0.9, abs=0.03)  # The flipped 10% are not memorized.
    expected = {
        (str(paths[index]), f"id{NOISY_LABELS[index]:02}", f"id{EASY_LABELS[index]:02}") for index in MISLABELED_INDICES
    }
    assert {(row["image"], row["label"], row["suggested"]) for row in read_suspects(tmp_path / "run")} == expected
    for name in ("suspects.png", "curves.png"):
        assert np.asarray(Image.open(tmp_path / "run" / name)).std() > 10


def test_train_without_arguments_trains_two_heads_on_glyphs_in_new_directory(tmp_path, monkeypatch, caplog):
    datasets = glyphs.generate_glyphs(6, 3, 4)
    monkeypatch.setattr(glyphs, "generate_glyphs", lambda: datasets)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "glyphs").mkdir(parents=True)
    main(["train"])
    history = json.loads((tmp_path / "runs" / "glyphs-2" / "history.json").read_text())
    assert {name: len(epochs) for name, epochs in history.items()} == {"ArcFace": 20, "RepFace": 20}
    assert json.loads((tmp_path / "runs" / "glyphs-2" / "settings.json").read_text())["scale"] == glyphs.TUNED_SCALE
    assert "24 images of 6 classes, 10 of them with a flipped label" in caplog.text
    assert "No suspects: RepFace had not learned enough" in caplog.text


@pytest.mark.parametrize(
    "options", [[], ["--precision", "fp16", "--fused-optimizer", "--clip", 5, "--sample-rate", 0.5]]
)
def test_train_resumes_interrupted_run_bit_for_bit(tmp_path, npz_path, monkeypatch, options):
    options = ["--epochs", 4, "--flip-labels", 0.2, "--mirror", "--shift", 1, *options]
    expected_history = run_trainer(npz_path, tmp_path / "reference", *options)
    with monkeypatch.context() as patch:
        interrupt_at_epoch(patch, 3)
        with pytest.raises(SystemExit, match="--resume"):
            run_trainer(npz_path, tmp_path / "resumed", *options)
    with pytest.raises(SystemExit, match="already contains a run; pass --resume"):
        run_trainer(npz_path, tmp_path / "resumed", *options)
    with pytest.raises(SystemExit, match=r"lr was 0\.1, not 0\.2"):
        run_trainer(npz_path, tmp_path / "resumed", *options, "--resume", "--lr", 0.2)
    assert run_trainer(npz_path, tmp_path / "resumed", *options, "--resume", "--workers", 1) == expected_history
    weights = [torch.load(tmp_path / name / "repface" / "backbone.pt") for name in ("reference", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_train_resumes_single_process_run_under_torchrun(tmp_path, monkeypatch):
    npz_path = tmp_path / "set.npz"
    np.savez(npz_path, x=EASY_IMAGES, y=NOISY_LABELS, x_eval=IMAGES[:24], y_eval=LABELS[:24])
    options = ["--epochs", 14, "--lr", 0.01, "--resume"]
    interrupt_at_epoch(monkeypatch, 12)
    with pytest.raises(SystemExit):
        run_trainer(npz_path, tmp_path / "run", *options)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "-m", "fastloss", "train", npz_path, "--output", tmp_path / "run", *BASE_OPTIONS, *options]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("RepFace resumes after epoch 11") == 1
    history = json.loads((tmp_path / "run" / "history.json").read_text())["RepFace"]
    assert len(history) == 14
    assert history[-1]["accuracy"] == pytest.approx(history[10]["accuracy"], abs=0.05)
    assert {int(row["index"]) for row in read_suspects(tmp_path / "run")} == set(MISLABELED_INDICES)
    assert len(list((tmp_path / "run").glob("repface/checkpoint/*/rows-*.bin"))) == 2


@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 32), ("test_vit", 32)])
def test_train_trains_timm_backbone_on_recordio_with_both_pair_formats(tmp_path, backbone, size):
    write_insightface_dataset(tmp_path, IMAGES[:48], LABELS[:48])
    encoded_images = [encode_png(IMAGES[index]) for index in (60, 60, 60, 90)]
    write_file(tmp_path / "lfw.bin", pickle.dumps((encoded_images, [True, False])))
    path_a, path_b = write_image_directory(tmp_path / "pairs", IMAGES[[60, 90]], [0, 1])
    (tmp_path / "list.txt").write_text(f"{path_a} {path_a} 1\n{path_a} {path_b} 0")
    options = ["--backbone", backbone, "--image-size", size, size, "--precision", "bf16", "--optimizer", "adamw"]
    options += ["--pairs", tmp_path / "lfw.bin", tmp_path / "list.txt", "--epochs", 1, "--heads", "adaface"]
    (metrics,) = run_trainer(tmp_path, tmp_path / "run", *options)["AdaFace"]
    assert metrics["lfw.bin: true_accepts"] == metrics["list.txt: true_accepts"] == 1
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["classes"] == 4  # No class is held out.


def test_train_init_loads_backbone_weights(tmp_path, npz_path):
    run_trainer(npz_path, tmp_path / "first", "--epochs", 1)
    weights_path = tmp_path / "first/repface/backbone.pt"
    run_trainer(npz_path, tmp_path / "second", "--epochs", 1, "--lr", 1e-12, "--init", weights_path)
    expected, actual = (torch.load(tmp_path / name / "repface/backbone.pt")["1.weight"] for name in ("first", "second"))
    torch.testing.assert_close(actual, expected)


def test_train_from_matches_classes_and_images_by_name(tmp_path, monkeypatch):
    snapshots, original_train_epoch = [], TrainingRun.train_epoch

    def snapshot_and_train_epoch(run):
        state = run.head.weight.detach().clone(), run.head.bank_labels.clone(), copy.deepcopy(run.backbone)
        snapshots.append((run, *state))
        return original_train_epoch(run)

    monkeypatch.setattr(TrainingRun, "train_epoch", snapshot_and_train_epoch)
    old_data, new_data = tmp_path / "old_data", tmp_path / "new_data"
    write_image_directory(new_data, EASY_IMAGES, EASY_LABELS)
    class_directories = sorted(new_data.iterdir())
    for directory in class_directories[2:]:
        shutil.copytree(directory, old_data / directory.name)
    run_trainer(old_data, tmp_path / "old_run", "--epochs", 5, "--lr", 0.01, "--no-audit")
    old_names, old_head = RunNames.load(tmp_path / "old_run"), snapshots[-1][0].head
    shutil.rmtree(new_data / old_names.classes[0])

    options = "--from", tmp_path / "old_run", "--epochs", 1, "--lr", 0.001, "--no-audit"
    run_trainer(new_data, tmp_path / "new_run", *options)
    new_names, (run, initial_weight, bank_labels, backbone) = RunNames.load(tmp_path / "new_run"), snapshots[-1]
    assert new_names.classes.tolist() == [class_directories[0].name, class_directories[1].name, *old_names.classes[1:]]
    assert new_names.held_out.tolist() == old_names.held_out.tolist()
    assert torch.equal(initial_weight[2:], old_head.weight[1:])
    assert (bank_labels[:60] == -1).all()
    is_recorded = bank_labels[60:] >= 0
    assert np.array_equal(bank_labels[60:][is_recorded], run.loader.labels[60:][is_recorded])
    assert (bank_labels >= 0).sum() > 100
    images = torch.stack([torch.tensor(run.loader.dataset[index][0]) for index in range(60)])
    class_means = Encoder(backbone, run.encoder.shape, False, run.runtime).embed_pixels(images).view(2, 30, -1).mean(1)
    torch.testing.assert_close(F.normalize(initial_weight[:2]), F.normalize(class_means), rtol=0, atol=1e-4)

    with pytest.raises(SystemExit, match=r"names\.npz"):
        run_trainer(new_data, tmp_path / "failed_run", "--from", old_data)


def test_train_rejects_corrupt_image_unless_skip_damaged(tmp_path, caplog):
    write_image_directory(tmp_path / "faces", IMAGES[:60], LABELS[:60])[20].write_bytes(b"?")
    arguments = [tmp_path / "faces", tmp_path / "run", "--epochs", 2, "--batch-size", 99]
    with pytest.raises(SystemExit, match=r"^error: \S+020\.png cannot be read as an image.*--skip-damaged"):
        run_trainer(*arguments, "--workers", 1)
    caplog.clear()
    assert len(run_trainer(*arguments, "--skip-damaged")["RepFace"]) == 2
    assert ["020.png" in record.message for record in caplog.records if record.levelno == logging.ERROR] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--flip-labels", 20], "expected a fraction in [0, 1)"),
        (["--lr", "nan"], "expected a number > 0"),
        (["--backbone", "resnet5"], "--backbone resnet5: expected small, or"),
        (["--image-size", 4, 4], "too small"),
        (["--batch-size", 1], "a batch size of 1 is too small"),
        (["--init", "absent.pt"], "absent.pt cannot be read"),
        (["--pairs", "absent.txt"], "absent.txt cannot be read"),
        (["--scale", 16], "do not apply to repface"),
        (["--lr", 1e30], "diverged in epoch 1"),
    ],
)
def test_train_rejects_invalid_option(tmp_path, npz_path, capsys, options, message):
    with pytest.raises(SystemExit) as exception_info:
        run_trainer(npz_path, tmp_path / "run", *options)
    assert message in f"{exception_info.value} {capsys.readouterr().err}"


@pytest.mark.parametrize("name", ["settings.json", "history.json"])
def test_train_does_not_overwrite_unrelated_files(tmp_path, npz_path, name):
    existing_path = write_file(tmp_path / "notes" / name, b"{}")
    with pytest.raises(SystemExit, match="notes contains other files"):
        run_trainer(npz_path, tmp_path / "notes", "--resume")
    assert existing_path.read_bytes() == b"{}"


def test_train_rejects_directory_locked_by_another_run(tmp_path, npz_path, monkeypatch):
    def train_epoch(run, original=TrainingRun.train_epoch):
        monkeypatch.undo()
        for options in ([], ["--resume"]):
            with pytest.raises(SystemExit, match="another run is writing to"):
                run_trainer(npz_path, tmp_path / "run", "--epochs", 1, *options)
        return original(run)

    monkeypatch.setattr(TrainingRun, "train_epoch", train_epoch)
    assert len(run_trainer(npz_path, tmp_path / "run", "--epochs", 1)["RepFace"]) == 1


def test_train_resume_preserves_edited_suspects_csv(tmp_path, npz_path, monkeypatch):
    suspects = Suspects(*torch.tensor([[0], [0], [1]]), torch.tensor([0.5]))
    monkeypatch.setattr(TrainingRun, "get_suspects", lambda run: suspects)
    csv_path, options = tmp_path / "run" / "suspects.csv", ["--epochs", 1, "--resume", "--no-audit"]
    run_trainer(npz_path, tmp_path / "run", *options)
    original_contents = csv_path.read_bytes()
    csv_path.write_bytes(original_contents + b"checked")
    for _ in range(2):
        run_trainer(npz_path, tmp_path / "run", *options)
    actual = {path.name: path.read_bytes() for path in csv_path.parent.glob("suspects*.csv")}
    assert actual == {"suspects.csv": original_contents + b"checked", "suspects-2.csv": original_contents}


def test_train_trains_on_label_list(tmp_path):
    paths = write_image_directory(tmp_path / "faces", IMAGES[:72], LABELS[:72])
    lines = ["file who", *(f"{path.stem} {path.parent.name}" for path in paths), "made last year"]
    list_path = write_file(tmp_path / "lists" / "train.txt", "\n".join(lines).encode())
    run_trainer(list_path, tmp_path / "run", "--epochs", 1, "--images", tmp_path / "faces", "--skip-lines", 74)
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["images"] == 48  # Two classes are held out.


def test_train_resumes_moved_dataset_but_rejects_exchanged_images(tmp_path):
    write_image_directory(tmp_path / "faces", IMAGES[:72], LABELS[:72])
    options = "--epochs", 1, "--no-audit", "--resume"
    history = run_trainer(tmp_path / "faces", tmp_path / "run", *options)
    moved_directory = (tmp_path / "faces").rename(tmp_path / "moved")
    assert run_trainer(moved_directory, tmp_path / "run", *options) == history
    first, second = (min((moved_directory / name).iterdir()) for name in RunNames.load(tmp_path / "run").classes[:2])
    first.rename(second.with_name(first.name))
    second.rename(first.with_name(second.name))
    with pytest.raises(SystemExit, match="cannot resume with different images"):
        run_trainer(moved_directory, tmp_path / "run", *options)


def test_train_reports_retrieval_for_market1501(tmp_path):
    """Each query's copy is in the gallery, from another camera."""
    for directory, camera, indices in [
        ("bounding_box_train", 1, range(48)),
        ("query", 1, [60, 72]),
        ("bounding_box_test", 2, [60, 72, 84]),
    ]:
        for index in indices:
            name = f"{LABELS[index] + 1:04}_c{camera}s1_{index:06}_01.jpg"
            write_file(tmp_path / "market" / directory / name, encode_png(IMAGES[index]))
    (metrics,) = run_trainer(tmp_path / "market", tmp_path / "run", "--epochs", 1, "--no-audit")["RepFace"]
    assert metrics["queries: mean_average_precision"] == metrics["queries: rank_1"] == 1
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["classes"] == 4  # No class is held out.


def test_train_audits_held_out_classes(tmp_path):
    labels = EASY_LABELS.copy()
    held_out_names = hold_out_classes(IdentityDataset.from_class_names(ImageArray(EASY_IMAGES, "x"), labels))[
        1
    ].class_names
    index = np.flatnonzero(~np.isin(labels, held_out_names))[0]
    labels[index] = held_out_names[0]
    np.savez(tmp_path / "set.npz", x=EASY_IMAGES, y=labels)
    run_trainer(tmp_path / "set.npz", tmp_path / "run", "--heads", "arcface", "--scale", 8, "--epochs", 3, "--lr", 0.01)
    suspects = {(int(row["index"]), int(row["label"]), row["suggested"]) for row in read_suspects(tmp_path / "run")}
    assert (index, held_out_names[0], str(EASY_LABELS[index])) in suspects


def test_train_passes_scale_and_margin_to_baseline_heads(tmp_path, npz_path, monkeypatch):
    heads = {}

    def train_epoch(run, original=TrainingRun.train_epoch):
        heads[run.head_name] = run.head
        return original(run)

    monkeypatch.setattr(TrainingRun, "train_epoch", train_epoch)
    options = "--heads", "cosface", "repface", "--epochs", 1, "--no-audit", "--resume"
    run_trainer(npz_path, tmp_path / "run", *options, "--scale", 12, "--margin", 0.125)
    assert (heads["CosFace"].scale, heads["CosFace"].margin.m) == (12, 0.125)
    assert heads["RepFace"].scale != 12
    with pytest.raises(SystemExit, match=r"scale was 12\.0, not None"):
        run_trainer(npz_path, tmp_path / "run", *options)


def test_train_with_riemannian_optimizer_learns_resumes_and_continues(tmp_path, npz_path, monkeypatch):
    options = ["--epochs", 4, "--riemannian-lr", "--no-audit", "--resume"]
    expected_history = run_trainer(npz_path, tmp_path / "reference", *options)
    assert expected_history["RepFace"][-1]["accuracy"] > expected_history["RepFace"][0]["accuracy"] + 0.2
    with monkeypatch.context() as patch:
        interrupt_at_epoch(patch, 3)
        with pytest.raises(SystemExit, match="--resume"):
            run_trainer(npz_path, tmp_path / "resumed", *options)
    assert run_trainer(npz_path, tmp_path / "resumed", *options) == expected_history
    history = run_trainer(npz_path, tmp_path / "next", *options, "--epochs", 1, "--from", tmp_path / "resumed")
    assert history["RepFace"][0]["accuracy"] > expected_history["RepFace"][0]["accuracy"]
