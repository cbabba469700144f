"""Tests of reading a directory with one subdirectory per class."""

import re

import numpy as np
import pytest

from fastloss.cli.readers.formats import read_identities
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import encode_png, write_file, write_image_directory
from tests.cli.readers.helpers import (
    IMAGES,
    LABELS,
    SHAPE,
    assert_read_fails,
    assert_reads_reference_dataset,
)


def test_read_image_directory_handles_system_files_symlinks_and_extra_parent(tmp_path, caplog):
    root = tmp_path / "set" / "faces"
    paths = write_image_directory(root, IMAGES, LABELS)
    paths[0].rename(paths[0].with_suffix(".PNG"))
    (root / "id02").rename(tmp_path / "link_target")
    (root / "id02").symlink_to(tmp_path / "link_target")
    (root / "empty").mkdir()
    for name in (".DS_Store", "id00/._000.png", "id00/Thumbs.db", "../__MACOSX/a/1.png", ".cache/1.png", "a.txt"):
        write_file(root / name, b"x")
    assert assert_reads_reference_dataset(tmp_path / "set").class_names.tolist() == ["id00", "id01", "id02"]
    assert re.search(r"1 files that are not images.*a\.txt", caplog.text)


def test_read_image_directory_detects_images_without_suffix(tmp_path):
    for path in write_image_directory(tmp_path, IMAGES, LABELS):
        path.rename(path.with_suffix(""))
    write_file(tmp_path / "README", b"Faces")
    assert_reads_reference_dataset(tmp_path)


def test_read_image_directory_requires_class_depth_for_nested_directories(tmp_path):
    for index, name in enumerate(["a/x", "a/x", "a/y", "a/y", "b/x", "b/x"]):
        write_file(tmp_path / name / f"{index}.png", encode_png(IMAGES[index]))
    assert_read_fails(tmp_path, r"class a \(--class-depth 1\) or a/x \(--class-depth 2\)")
    assert assert_reads_reference_dataset(tmp_path, class_depth=2).class_names.tolist() == ["a/x", "a/y", "b/x"]
    assert read_identities(tmp_path, DataOptions(class_depth=1))[0].labels.tolist() == [0, 0, 0, 0, 1, 1]


def test_read_image_directory_rejects_invalid_layouts(tmp_path):
    assert_read_fails(tmp_path / "absent", "absent does not exist")
    assert_read_fails(tmp_path, "contains no images")
    paths = write_image_directory(tmp_path, IMAGES, LABELS)
    assert_read_fails(paths[0], "000.png is not an image directory")
    assert_read_fails(tmp_path / "id00", "000.png is outside the class directories")
    write_file(tmp_path / "unlabeled.jpg", b"")
    assert_read_fails(tmp_path, "unlabeled.jpg is outside the class directories")
    (tmp_path / "id00" / "loop").symlink_to(tmp_path)
    assert_read_fails(tmp_path, "loop is a symlink to its ancestor")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["Train/1.jpg", "test_images/2.jpg"], "look like splits"),
        (["train/a/1.jpg", "val/a/2.jpg"], "look like splits"),
        (["0/1/2/012f.jpg", "a/b/c/abcf.jpg"], "first characters of its name"),
        ([f"c{camera}/000{person}_c{camera}s1_1.jpg" for camera in (1, 2) for person in (1, 2, 3)], "directories mix"),
        (["0001_c1s1_1.jpg", "0002_c1s1_1.jpg", "logo.jpg"], "logo.jpg has no identity"),
    ],
)
def test_read_image_directory_rejects_directories_that_are_not_classes(tmp_path, names, message):
    for name in names:
        write_file(tmp_path / name, b"")
    assert_read_fails(tmp_path, message)


@pytest.mark.parametrize("contents", [b"", b"<html>", encode_png(IMAGES[0])[:100]])
def test_load_pixels_names_corrupt_image(tmp_path, contents):
    write_image_directory(tmp_path, IMAGES, LABELS)[0].write_bytes(contents)
    assert_read_fails(tmp_path, "id00/000.png cannot be read as an image")
    assert read_identities(tmp_path)[0].images.get_default_shape() == SHAPE


def test_get_default_shape_scales_down_large_images(tmp_path):
    write_image_directory(tmp_path, np.zeros((2, 448, 224), np.uint8), [0, 1])
    assert read_identities(tmp_path)[0].images.get_default_shape() == (112, 56, 3)
