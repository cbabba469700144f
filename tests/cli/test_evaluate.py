"""Tests of `fastloss evaluate`. The expected values come from scikit-learn, or from data with known ranks."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_curve

from fastloss.cli import main
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.backbones import build_backbone
from tests.cli.dataset_files import encode_png, generate_images, write_file, write_image_directory

RNG = np.random.default_rng(0)
LABELS = np.arange(60) // 5
NAMES = np.array([f"speaker {label}" for label in LABELS])
EMBEDDINGS = (RNG.normal(size=(12, 8))[LABELS] + 0.8 * RNG.normal(size=(60, 8))).astype(np.float32)
IMAGES, IMAGE_LABELS = generate_images(8, 4, noise_std=90)


def compute_cosines(embeddings):
    normalized = embeddings / np.linalg.norm(embeddings.astype(float), axis=1, keepdims=True)
    return normalized @ normalized.T


def compute_tar(scores, is_genuine, far):
    false_accept_rates, true_accept_rates, _ = roc_curve(is_genuine, scores, drop_intermediate=False)
    return true_accept_rates[false_accept_rates <= far].max()


def compute_leave_one_out_map(embeddings, labels):
    rows = enumerate(compute_cosines(embeddings))
    return np.mean([average_precision_score(np.delete(labels == labels[i], i), np.delete(row, i)) for i, row in rows])


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(*arguments):
        """Return each protocol's results for the only dataset."""
        main([str(argument) for argument in ("evaluate", *arguments, "--output", tmp_path / "output")])
        results = json.loads((tmp_path / "output" / "metrics.json").read_text())
        return {protocol: values for protocol, by_name in results.items() for (values,) in [by_name.values()]}

    return evaluate


@pytest.fixture
def npz_path(tmp_path):
    np.savez(tmp_path / "voices.npz", embeddings=EMBEDDINGS, labels=NAMES)
    return tmp_path / "voices.npz"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A trained run, beside its dataset `faces`."""
    root = tmp_path_factory.mktemp("trained")
    write_image_directory(root / "faces", IMAGES, IMAGE_LABELS)
    options = ["--epochs", "1", "--embedding-size", "16", "--mirror", "--heads", "arcface", "--no-audit"]
    main(["train", str(root / "faces"), "--output", str(root / "run"), "--device", "cpu", *options])
    return root / "run"


def test_evaluate_all_pairs_matches_sklearn(evaluate, npz_path, tmp_path, capsys):
    results = evaluate(npz_path, "--far", 0.1, 0.0001, "--ranks", 50, 1)
    cosines, upper = compute_cosines(EMBEDDINGS), np.triu_indices(60, 1)
    expected_tar = compute_tar(cosines[upper], (LABELS[:, None] == LABELS)[upper], 0.1)
    assert results["verification"]["tar"][0] == pytest.approx(expected_tar, abs=1e-3)
    assert results["retrieval"]["mean_average_precision"] == pytest.approx(
        compute_leave_one_out_map(EMBEDDINGS, LABELS)
    )
    nearest_indices = (cosines - 3 * np.eye(60)).argmax(1)
    assert results["retrieval"]["cmc"] == pytest.approx([1, (LABELS[nearest_indices] == LABELS).mean()])
    assert capsys.readouterr().out.count("too few impostors") == 1
    for name in ("roc.png", "cmc.png"):
        assert np.asarray(Image.open(tmp_path / "output" / name)).std() > 10


def test_evaluate_trial_list_matches_sklearn(evaluate, tmp_path):
    (tmp_path / "utt2spk").write_text("".join(f"utt{index} spk{label}\n" for index, label in enumerate(LABELS)))
    np.save(tmp_path / "vectors.npy", EMBEDDINGS)
    pairs = [(index, (index + offset) % 60) for index in range(60) for offset in (1, 17)]
    is_genuine = [LABELS[a] == LABELS[b] for a, b in pairs]
    lines = (f"utt{a} utt{b} {'target' if LABELS[a] == LABELS[b] else 'nontarget'}\n" for a, b in pairs)
    (tmp_path / "trials").write_text("".join(lines))
    options = "--embeddings", tmp_path / "vectors.npy", "--pairs", tmp_path / "trials", "--far", 0.1
    result = evaluate(tmp_path / "utt2spk", *options)["verification"]
    scores = compute_cosines(EMBEDDINGS)[tuple(zip(*pairs, strict=True))]
    assert result["tar"] == pytest.approx([compute_tar(scores, is_genuine, 0.1)])
    assert result["num_genuine_pairs"] == sum(is_genuine)


def test_evaluate_gallery_matches_classes_by_name_and_reports_identification(evaluate, tmp_path):
    """Ann is only a query, so each other name has different class indices in the two files."""
    np.savez(tmp_path / "gallery.npz", embeddings=np.eye(3), labels=["Bob", "Cy", "Di"])
    queries = [[1, 1, 0.0], [1, 0.1, 0], [0.9, 1, 0.9], [1, 0, 0.5]]  # an impostor; accepted; rejected; rank 2
    np.savez(tmp_path / "queries.npz", embeddings=queries, labels=["Ann", "Bob", "Cy", "Di"])
    results = evaluate(tmp_path / "queries.npz", "--gallery", tmp_path / "gallery.npz", "--ranks", 1, 2, "--fpir", 0)
    assert results["retrieval"]["cmc"] == pytest.approx([2 / 3, 1])
    assert results["identification"]["tpir"] == pytest.approx([1 / 3])
    assert (tmp_path / "output" / "identification.png").exists()


def test_evaluate_run_uses_its_backbone_and_mirror(evaluate, run_directory, caplog):
    results = evaluate(run_directory.parent / "faces", "--run", run_directory, "--device", "cpu")
    backbone, pixels = build_backbone("small", Shape(8, 8, 3), 16).eval(), torch.from_numpy(IMAGES)
    backbone.load_state_dict(torch.load(run_directory / "arcface" / "backbone.pt"))
    embeddings = (backbone(pixels) + backbone(pixels.flip(2))).detach().numpy()
    expected = compute_leave_one_out_map(embeddings, IMAGE_LABELS)
    assert results["retrieval"]["mean_average_precision"] == pytest.approx(expected, abs=2e-3)
    assert "6 of the 8 classes have the name of a training class" in caplog.text


def test_evaluate_held_out_reproduces_tar_of_training(evaluate, run_directory):
    result = evaluate(run_directory.parent / "faces", "--run", run_directory, "--held-out", "--device", "cpu")
    (epoch,) = json.loads((run_directory / "history.json").read_text())["ArcFace"]
    assert result["verification"]["num_impostor_pairs"] == 16
    assert result["verification"]["tar"][0] == epoch["unseen classes: true_accepts"]


def test_evaluate_market1501_ignores_same_camera_matches(evaluate, run_directory, tmp_path):
    """Each query has a copy in the gallery. Only that of person 1 is from another camera."""
    files = {"bounding_box_train/0009_c1": 20, "query/0001_c1": 0, "query/0002_c1": 4}
    files |= {"bounding_box_test/0001_c2": 0, "bounding_box_test/0002_c1": 4, "bounding_box_test/0000_c3": 8}
    for name, index in files.items():
        write_file(tmp_path / "market" / f"{name}s1_000001_01.jpg", encode_png(IMAGES[index]))
    result = evaluate(tmp_path / "market", "--run", run_directory)["retrieval"]
    assert (result["num_queries"], result["mean_average_precision"], result["cmc"][0]) == (1, 1, 1)


def test_evaluate_pair_list_finds_images_below_data(evaluate, run_directory, tmp_path):
    paths = [
        path.relative_to(tmp_path / "lfw") for path in write_image_directory(tmp_path / "lfw", IMAGES[:8], range(8))
    ]
    list_path = tmp_path / "lists" / "pairs.txt"
    write_file(list_path, "".join(f"{path} {path} 1\n{path} {paths[0]} 0\n" for path in paths[1:]).encode())
    result = evaluate(tmp_path / "lfw", "--pairs", list_path, "--run", run_directory)["verification"]
    assert (result["eer"], result["num_genuine_pairs"]) == (0, 7)
    assert result["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "DATA is required"),
        (["run"], "is a run, not a dataset"),
        (["faces"], "images need a network"),
        (["faces", "--run", "faces"], "is not the output directory"),
        (["faces", "--run", "run", "--head", "repface"], "has the heads arcface"),
        (["faces", "--held-out"], "--held-out requires --run"),
        (["absent.npz"], "absent.npz does not exist"),
    ],
)
def test_evaluate_rejects_invalid_arguments(evaluate, run_directory, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(run_directory.parent)
    with pytest.raises(SystemExit) as exception_info:
        evaluate(*arguments)
    assert message in f"{exception_info.value} {capsys.readouterr().err}"
    assert not (tmp_path / "output").exists()


def test_evaluate_rejects_labels_without_genuine_pair(evaluate, tmp_path):
    np.savez(tmp_path / "unique.npz", embeddings=EMBEDDINGS, labels=np.arange(60))
    with pytest.raises(SystemExit, match=r"unique\.npz cannot be evaluated"):
        evaluate(tmp_path / "unique.npz")


def test_evaluate_keeps_earlier_results(evaluate, npz_path, tmp_path, monkeypatch):
    evaluate(npz_path)
    with pytest.raises(SystemExit, match=r"already contains metrics\.json"):
        evaluate(npz_path)
    monkeypatch.chdir(tmp_path)
    main(["evaluate", str(npz_path)])
    assert (tmp_path / "runs" / "voices-evaluation" / "metrics.json").exists()
