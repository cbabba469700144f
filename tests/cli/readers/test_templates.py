"""Tests of reading IJB's template protocol."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_identities, read_pairs
from fastloss.cli.readers.images import Shape
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.templates import ALIGNED_LANDMARKS, AlignedFaces
from fastloss.cli.readers.trials import score_trials
from tests.cli.dataset_files import encode_png, write_file

# Template 3 has two frames of one video, and a photo. The template IDs are also the names of other images.
TEMPLATE_LIST = "1.jpg 3 70\n2.jpg 3 70\n3.jpg 3 71\n4.jpg 1 72\n5.jpg 2 70\n"
PAIR_LIST = "3 1 1\n3 2 0\n1 2 0\n"
EMBEDDINGS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def compute_expected_scores(confidences=1):
    images = EMBEDDINGS / np.linalg.norm(EMBEDDINGS, axis=1, keepdims=True) * np.reshape(confidences, (-1, 1))
    templates = {3: (images[0] + images[1]) / 2 + images[2], 1: images[3], 2: images[4]}
    templates = {key: value / np.linalg.norm(value) for key, value in templates.items()}
    return [templates[first] @ templates[second] for first, second in ((3, 1), (3, 2), (1, 2))]


@pytest.fixture
def meta(tmp_path):
    for number in range(1, 6):
        write_file(tmp_path / "loose_crop" / f"{number}.jpg", b"")
    write_file(tmp_path / "meta" / "ijbc_face_tid_mid.txt", TEMPLATE_LIST.encode())
    write_file(tmp_path / "meta" / "ijbc_template_pair_label.txt", PAIR_LIST.encode())
    return tmp_path / "meta"


def assert_scores_match(pairs, expected):
    np.testing.assert_allclose(sorted(pairs.compute_scores(EMBEDDINGS)), sorted(expected), atol=1e-6)
    assert pairs.compute_scores(EMBEDDINGS)[pairs.is_genuine] == pytest.approx(expected[:1], abs=1e-6)


@pytest.mark.parametrize(
    ("pair_text", "template_text"),
    [
        (PAIR_LIST, TEMPLATE_LIST),
        ("True 3 1\nFalse 3 2\nFalse 1 2\n", TEMPLATE_LIST),
        ("1.0;3.0;1.0;a\n0.0;3.0;2.0;b\n;;;\n0.0;1.0;2.0;c\n", TEMPLATE_LIST),
        (PAIR_LIST.replace(" ", "\t").replace("\n", "\r\n\r\n"), TEMPLATE_LIST.replace(".jpg", "")),
        ("\ufefft1,t2,same\n" + PAIR_LIST.replace(" ", ","), "name,tid,mid\n" + TEMPLATE_LIST.replace(" ", ",")),
    ],
)
def test_read_pairs_pools_templates_by_media(meta, pair_text, template_text):
    write_file(meta / "ijbc_face_tid_mid.txt", template_text.encode())
    assert_scores_match(read_pairs(write_file(meta / "pairs.txt", pair_text.encode())), compute_expected_scores())


def test_read_pairs_uses_metadata_of_same_dataset(meta):
    write_file(meta / "ijbb_face_tid_mid.txt", b"1.jpg 1 1\n")
    confidences = [0.9, 0.5, 0.2, 1, 0.7]
    lines = [f"{index + 1}.jpg {'1 2 ' * 5}{confidence}\n" for index, confidence in enumerate(confidences)]
    write_file(meta / "ijbc_name_5pts_score.txt", "".join(reversed(lines)).encode())
    pairs = read_pairs(meta / "ijbc_template_pair_label.txt")
    assert_scores_match(pairs, compute_expected_scores(confidences))
    assert isinstance(pairs.images, AlignedFaces)
    aligned_directory = (meta.parent / "loose_crop").rename(meta.parent / "aligned")
    assert not isinstance(read_pairs(meta / "ijbc_template_pair_label.txt", aligned_directory).images, AlignedFaces)


def test_aligned_faces_undo_rotation_and_translation(tmp_path):
    face = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    path = write_file(tmp_path / "1.png", encode_png(np.pad(np.rot90(face), ((7, 9), (20, 3), (0, 0)))))
    landmarks = (ALIGNED_LANDMARKS.imag + 20) + 1j * (111 - ALIGNED_LANDMARKS.real + 7)
    pixels = AlignedFaces([str(path)], landmarks[None]).load_pixels(0, Shape(112, 112, 3))
    assert np.abs(pixels.astype(int) - face).max() <= 1  # Pillow truncates the interpolated values.


def test_read_pairs_requires_template_list(meta):
    template_path = (meta / "ijbc_face_tid_mid.txt").rename(meta / "images.txt")
    with pytest.raises(InputError, match=r"pairs of templates.*--templates"):
        read_pairs(meta / "ijbc_template_pair_label.txt", meta.parent / "loose_crop")
    pairs = read_pairs(meta / "ijbc_template_pair_label.txt", None, DataOptions(templates=template_path))
    assert_scores_match(pairs, compute_expected_scores())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 1 1\n3 9 0\n", "the template 9, which"),
        ("3 1 1\n3 2 2\n", "line 2: .*'2'; expected 1 or 0"),
        ("3 1 1\n3 2\n1 2 0\n", "line 2: 2 cells"),
        ("NaN 1 1\n3 2 0\n1 2 0\n", "line 1: .*expected an integer ID"),
    ],
)
def test_read_pairs_rejects_invalid_template_pairs(meta, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write_file(meta / "pairs.txt", text.encode()))


def test_read_identities_rejects_template_list(meta):
    with pytest.raises(InputError, match="lists templates"):
        read_identities(meta / "ijbc_face_tid_mid.txt")


@pytest.mark.parametrize(("name", "step"), [("ijbc_face_tid_mid.txt", 1), ("names.txt", -1)])
def test_score_trials_pools_templates(meta, name, step):
    write_file(meta / "names.txt", b"5.jpg\n4.jpg\n3.jpg\n2.jpg\n1.jpg\n")
    np.save(meta / "e.npy", EMBEDDINGS[::step])
    trials = score_trials(meta / "ijbc_template_pair_label.txt", meta / name, DataOptions(embeddings=meta / "e.npy"))
    np.testing.assert_allclose(trials.scores, compute_expected_scores(), atol=1e-6)
    assert trials.is_genuine.tolist() == [True, False, False]
