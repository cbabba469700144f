"""The accuracy benchmark's noise, data files, scoring and commands, on small synthetic data."""

import dataclasses
import json
import math
import re
import sys
import wave

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_curve

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import audit, check, prepare, tasks, training
from benchmarks.accuracy.methods import METHODS, TUNING_GRID, BoundaryFace
from benchmarks.accuracy.noise import apply_noise, get_oracle_noise

DATA_FORMATS = {"voices": ("speechocean762.npz", "features", (40, 100)), "lfw": ("lfw.npz", "images", (48, 40))}


def build_small_task(*_):
    """Return 10 well-separated classes, of which 0 and 1 are the most similar."""
    centers = torch.randn(10, 16, generator=torch.Generator().manual_seed(0))
    centers[1] = centers[0] + 0.5 * centers[1]
    labels = torch.arange(400) % 10
    inputs, test_inputs = centers[labels] + 0.1 * torch.randn(2, 400, 16)
    splits = inputs, labels, test_inputs, labels, 9 + torch.randn(50, 16)
    return tasks.Task(*splits, lambda: [torch.nn.Linear(16, 16)], epochs=3, batch_size=40, embedding_size=16)


@pytest.fixture
def data_directory(tmp_path):
    """Write both .npz files with 24 classes of 8 rows. A class is a random intensity profile along the first axis."""
    labels = np.arange(24, dtype=np.int32).repeat(8)
    for file_name, array_name, (height, width) in DATA_FORMATS.values():
        inputs = torch.randint(200, (24, height, 1))[labels] + torch.randint(50, (len(labels), height, width))
        np.savez(tmp_path / file_name, **{array_name: inputs.byte().numpy()}, labels=labels)
    return tmp_path


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that calls a module's `main` with command-line arguments, and returns its stdout."""
    monkeypatch.setattr(torch, "set_flush_denormal", lambda mode: None)  # process-wide, so it would affect other tests

    def run_main(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return run_main


def read_runs(output_directory):
    return [json.loads(line) for line in (output_directory / "runs.jsonl").read_text().splitlines()]


def write_wav(path, samples, sample_rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())


def test_noise_masks_match_corrupted_rows():
    task = build_small_task()
    dataset = apply_noise(task, "flip20+out10+twins30", 0)
    assert torch.equal(dataset.true_classes[dataset.labels] != task.labels, dataset.is_flipped)
    assert torch.equal((dataset.inputs != task.inputs).any(1), dataset.is_outlier)
    assert not (dataset.is_flipped & dataset.is_outlier).any()
    fractions = [mask.float().mean().item() for mask in (dataset.is_flipped, dataset.is_outlier)]
    assert fractions == pytest.approx([0.2, 0.08], abs=0.04)
    assert len(dataset.true_classes) == len(dataset.labels.unique()) == 13
    assert torch.equal(
        apply_noise(task, get_oracle_noise("near20+out10+twins30"), 0).is_corrupted, dataset.is_corrupted
    )
    near_dataset = apply_noise(task, "near50", 0)
    assert near_dataset.labels[near_dataset.is_flipped & (task.labels == 0)].unique().tolist() == [1]


def test_batches_group_rows_by_class():
    labels = build_small_task().labels
    batches = training.sample_batches(labels, 15, 40, 4)
    assert batches[:10].flatten().sort().values.tolist() == list(range(400))
    assert (labels[batches].view(-1, 4).diff() == 0).all()


def test_boundaryface_relabels_after_warmup():
    head, true_labels = BoundaryFace(3, 3, warmup_steps=1), torch.arange(3)
    head.weight.data = torch.eye(3)
    warmup_loss, corrected_loss = (head(torch.eye(3), true_labels.roll(1)) for _ in range(2))
    assert warmup_loss > 60 and corrected_loss == head(torch.eye(3), true_labels) < 1e-6


def test_every_method_trains_and_results_are_cached(tmp_path, monkeypatch, run_command, device):
    monkeypatch.setitem(tasks.TASKS, "small", build_small_task)
    arguments = ["unused", "--tasks", "small", "--noises", "flip20", "near20", "--seeds", 1, "--output", tmp_path]
    arguments += ["--methods", *METHODS]
    table = run_command(benchmark, *arguments, "--device", device)
    runs = read_runs(tmp_path)
    assert len(runs) == 2 * len(METHODS) - 1  # the two noise specifications have the same oracle
    assert all(run["score"] > 20 and f"| {run['score']:.1f} |" in table for run in runs)
    monkeypatch.setattr(benchmark, "run_experiment", None)
    assert run_command(benchmark, *arguments, "--device", device) == table


def test_tuned_method_reports_best_grid_point(tmp_path, monkeypatch, run_command):
    def get_stub_metrics(task, variant, noise, method, seed, device):
        return {"score": math.nan if variant.scale == 64 else variant.scale + variant.margin + seed}

    monkeypatch.setitem(tasks.TASKS, "small", build_small_task)
    monkeypatch.setattr(benchmark, "run_experiment", get_stub_metrics)
    arguments = ["--tasks", "small", "--noises", "clean", "--methods", "tuned", "tuned-oracle", "--output", tmp_path]
    assert run_command(benchmark, "unused", *arguments).count("| 31.2 at 30/0.2 ") == 2
    assert len(read_runs(tmp_path)) == len(TUNING_GRID) + 2  # only the best point runs the other two seeds


def test_imprint_or_head_lr_trains_fresh_head_at_low_backbone_lr():
    task, device = build_small_task(), torch.device("cpu")
    task = dataclasses.replace(task, batch_size=10)
    fresh, fast_head, imprinted = (
        training.run_experiment(task, training.VARIANTS[name], "clean", "repface", 0, device)["score"]
        for name in ("low-lr", "low-lr-fast-head", "low-lr-imprint")
    )
    assert fresh < 60 and min(fast_head, imprinted) > 75


def test_repface_learns_minority_mode():
    task = tasks.generate_modes()
    plain, repface = (
        training.run_experiment(task, training.Variant(), "clean", method, 0, torch.device("cpu"))["score"]
        for method in ("plain", "repface")
    )
    assert repface > plain > 50  # a rule that drops the minority cluster scores below the plain head


def test_cache_separates_device_types(tmp_path):
    key = ["voices", "default", "clean", "plain", 0]
    entries = [{"run": key, "score": 1.0}, {"run": key, "device": "cuda", "score": 2.0}]
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, entries)))
    caches = [benchmark.ResultCache(tmp_path, tmp_path, torch.device(name), True) for name in ("cpu", "cuda:1", "mps")]
    assert [cache.get_metrics(*key) for cache in caches] == [*entries, None]


def test_split_holds_out_whole_classes():
    class_sizes = torch.tensor([1, 2, 45] * 40)
    labels = torch.arange(120).repeat_interleave(class_sizes)[torch.randperm(int(class_sizes.sum()))]
    train_rows, train_labels, test_rows, test_labels = tasks.split_by_class(torch.arange(len(labels)), labels)
    test_classes, test_sizes = test_labels.unique(return_counts=True)
    assert torch.equal(labels[test_rows], test_labels) and len(test_rows.unique()) == len(test_rows)
    assert torch.equal(test_sizes, class_sizes[test_classes].clamp_max(30)) and set(test_sizes.tolist()) == {2, 30}
    assert torch.equal(train_rows, (~torch.isin(labels, test_classes)).nonzero()[:, 0])
    assert torch.equal(labels[train_rows].unique()[train_labels], labels[train_rows])
    assert torch.equal(tasks.split_by_class(torch.arange(len(labels)), labels)[2], test_rows)


def test_frame_crops_are_contiguous_windows(device):
    features = torch.arange(2 * 42.0, device=device).view(2, 42).expand(200, -1, -1)
    crops = tasks.crop_frames(features)
    assert crops[:, 0, 0].unique().tolist() == [0, 1, 2]
    assert torch.equal(crops - crops[:, :1, :1], features[:, :, :40])


def test_image_augmentation_samples_every_shift_and_mirror(device):
    image = torch.arange(48.0, device=device).view(1, 1, 8, 6)
    padded = F.pad(image, (2, 2, 2, 2), mode="replicate")
    shifted = torch.cat([padded[..., top : top + 8, left : left + 6] for top in range(5) for left in range(5)])
    expected = torch.cat([shifted, shifted.flip(3)]).unique(dim=0)
    assert torch.equal(tasks.shift_and_mirror(image.expand(2000, -1, -1, -1)).unique(dim=0), expected)


def test_tar_matches_roc_curve(device):
    labels = torch.arange(120) % 20
    embeddings = F.normalize(torch.randn(20, 8)[labels] + 0.6 * torch.randn(120, 8)).double()
    left, right = torch.triu_indices(120, 120, 1)
    scores = (embeddings[left] * embeddings[right]).sum(1)
    fars, tars, _ = roc_curve(labels[left] == labels[right], scores, drop_intermediate=False)
    actual = training.compute_tar(embeddings.to(device), labels.to(device), 1e-2)
    assert 0 < actual < 1 and actual == pytest.approx(tars[fars <= 1e-2].max())


@pytest.mark.parametrize("task_name", DATA_FORMATS)
def test_augmentation_and_backbone_stay_on_input_device(task_name, data_directory):
    task = tasks.TASKS[task_name](data_directory, data_directory)
    embeddings = torch.nn.Sequential(*task.build_layers()).to("meta")(task.augment(task.inputs[:4].to("meta")))
    assert embeddings.is_meta and embeddings.shape == (4, task.embedding_size)


@pytest.mark.parametrize("task_name", DATA_FORMATS)
def test_tasks_verify_held_out_classes(task_name, data_directory, run_command, device):
    arguments = ["--tasks", task_name, "--noises", "flip10+out10", "--methods", "repface", "--seeds", 1]
    run_command(benchmark, data_directory, *arguments, "--output", data_directory, "--device", device)
    (run,) = read_runs(data_directory)
    assert run["device"] == device.type and math.isfinite(run["mean_loss"]) and 0 < run["wrong"] < 40
    assert run["score"] > 10  # random embeddings score the FAR, 1%


def test_non_finite_embeddings_give_nan_score():
    task = dataclasses.replace(build_small_task(), far=1e-2, epochs=1)
    task.test_inputs[0] = math.nan
    metrics = training.run_experiment(task, training.Variant(), "clean", "plain", 0, torch.device("cpu"))
    assert math.isnan(metrics["score"]) and math.isfinite(metrics["mean_loss"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.zeros((2, 48, 40)), "labels": np.arange(2)}, "the arrays images and labels"),
        ({"images": np.zeros((2, 40, 48)), "labels": np.arange(2)}, "got [2, 40, 48] and [2]"),
        ({"images": np.zeros((2, 48, 40)), "labels": np.arange(3)}, "got [2, 48, 40] and [3]"),
        ({"images": np.zeros((2, 48, 40)), "labels": np.arange(2)}, "at least 2 classes"),
    ],
)
def test_malformed_data_file_is_reported(arrays, message, data_directory, run_command):
    np.savez(data_directory / "lfw.npz", **arrays)
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_command(check, data_directory)


@pytest.mark.parametrize("module", [benchmark, check, audit])
def test_missing_file_or_device_is_reported(module, data_directory, monkeypatch, run_command):
    monkeypatch.chdir(data_directory)
    with pytest.raises(SystemExit, match=r"\.(npz|json) is missing; docs/benchmarks\.md"):
        run_command(module, "empty")
    with pytest.raises(SystemExit, match="--device cuda:99 is not available"):
        run_command(module, data_directory, "--device", "cuda:99")


def test_check_prints_tar_backend_and_seconds(data_directory, monkeypatch, run_command, device):
    monkeypatch.setitem(check.MIN_TAR_GAINS, "voices", -100.0)
    output = run_command(check, data_directory, "--tasks", "voices", "--device", device)
    pattern = r"voices, flip40, (.*): TAR [\d.]+% at FAR 0.01, backend (?:native|triton|chunked), [\d.]+ s"
    assert re.findall(pattern, output) == ["RepFace", "tuned ArcFace"] and output.endswith("passed\n")


@pytest.mark.parametrize(
    ("repface_metrics", "message"),
    [
        ({"score": 55.0}, "^FAILED voices: RepFace's TAR gain over tuned ArcFace is 5.0 points, expected at least 10$"),
        ({"score": math.nan}, "FAILED lfw: score of RepFace is nan"),
        ({"score": 90.0, "mean_loss": math.inf}, "FAILED voices: mean_loss of RepFace is inf"),
    ],
)
def test_check_fails_on_small_gain_or_non_finite_metric(
    repface_metrics, message, data_directory, monkeypatch, run_command
):
    def get_stub_metrics(task, variant, noise, method, seed, device):
        return {"backend": "native", "score": 50.0} | (repface_metrics if method == "repface" else {})

    monkeypatch.setattr(check, "run_experiment", get_stub_metrics)
    with pytest.raises(SystemExit, match=message):
        run_command(check, data_directory)


def test_audit_benchmark_detects_flipped_labels(device):
    dataset = apply_noise(build_small_task(), "flip20", 0)
    metrics = audit.evaluate_audit(dataset, device, with_cleanlab=False)
    assert metrics["average precision"] > 0.9 and metrics["wrong"] == dataset.is_flipped.float().mean()
    assert audit.build_scaling_table([300], device, 10, 16).splitlines()[-1].startswith("| 300 | ")


def test_prepare_voices_selects_highest_energy_window(tmp_path, run_command):
    def generate_tone(frequency, seconds, amplitude):
        return amplitude * np.sin(2 * np.pi * frequency * np.arange(int(16_000 * seconds)) / 16_000)

    write_wav(tmp_path / "b/0.WAV", np.concatenate([generate_tone(300, 2, 500), generate_tone(4000, 2.5, 9000)]))
    write_wav(tmp_path / "a/0.wav", generate_tone(1000, 0.5, 9000))
    assert "2 samples of 2 classes" in run_command(prepare, "voices", tmp_path, tmp_path / "data")
    with np.load(tmp_path / "data/speechocean762.npz") as archive:
        features, labels = archive["features"], archive["labels"]
    assert labels.tolist() == [0, 1] and features.shape == (2, 40, 100) and features.dtype == np.uint8
    expected_bands = prepare.MEL_FILTERS[:, [32, 128]].argmax(0)  # the FFT bins of 1,000 and 4,000 Hz
    assert (features[[0, 1], expected_bands] == 90).all()
    write_wav(tmp_path / "c/0.wav", generate_tone(1000, 0.5, 9000), sample_rate=8000)
    with pytest.raises(SystemExit, match=r"c/0\.wav: .* got \(8000, 1, 16\)"):
        run_command(prepare, "voices", tmp_path, tmp_path / "data")


def test_prepare_lfw_crops_faces(tmp_path, run_command):
    with pytest.raises(SystemExit, match="no file matches"):
        run_command(prepare, "lfw", tmp_path, tmp_path)
    for name, intensity in ("b/0.jpg", 200), ("a/0.jpg", 60), ("b/1.jpg", 120):
        image = Image.new("RGB", (250, 250))
        image.paste((intensity,) * 3, (64, 56, 184, 200))  # the face box, extended to JPEG's 8 x 8 blocks
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name, quality=100)
    run_command(prepare, "lfw", tmp_path, tmp_path)
    with np.load(tmp_path / "lfw.npz") as archive:
        assert sorted(archive) == ["images", "labels"] and archive["labels"].tolist() == [0, 1, 1]
        assert np.array_equal(archive["images"], np.broadcast_to(np.uint8([60, 200, 120])[:, None, None], (3, 48, 40)))
    Image.new("RGB", (100, 100)).save(tmp_path / "a/1.jpg")
    with pytest.raises(SystemExit, match=r"got \(100, 100\)"):
        run_command(prepare, "lfw", tmp_path, tmp_path)
