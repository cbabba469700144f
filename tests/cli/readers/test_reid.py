"""Tests of reading re-identification datasets, which have queries, a gallery and cameras."""

import numpy as np
import pytest

from fastloss.cli.readers.formats import read_identities, read_retrieval
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import write_file, write_image_directory
from tests.cli.readers.helpers import IMAGES, LABELS

# The identity and the camera of each image.
TRAIN = [("0002", 1), ("0002", 2), ("0007", 6)]
QUERIES = [("0001", 1), ("0003", 2)]
GALLERY = [("-1", 1), ("0000", 4), ("0001", 1), ("0001", 5), ("0003", 3)]
MARKET_DIRECTORIES = ("bounding_box_train", "query", "bounding_box_test", "gt_bbox")
MARKET_NAME = "{0}_c{1}s1_000451_03.jpg"


def write_splits(root, directories=MARKET_DIRECTORIES, name_format=MARKET_NAME):
    for directory, samples in zip(directories, (TRAIN, QUERIES, GALLERY, TRAIN + QUERIES), strict=False):
        write_file(root / directory / "Thumbs.db", b"")
        for sample in samples:
            write_file(root / directory / name_format.format(*sample), b"")


def list_samples(dataset):
    return list(zip(dataset.class_names[dataset.labels].tolist(), dataset.cameras.tolist(), strict=True))


@pytest.mark.parametrize(
    ("parent", "directories", "name_format"),
    [
        ("", MARKET_DIRECTORIES, MARKET_NAME),
        ("Market-1501-v15.09.15", MARKET_DIRECTORIES, MARKET_NAME + ".jpg"),
        ("", ("Train", "Query", "Gallery"), "{0}/" + MARKET_NAME),
        ("", MARKET_DIRECTORIES[:3], "{0}_c{1}_f0046182.jpg"),
        ("", ("image_train", "image_query", "image_test"), "{0}_c00{1}_00030600_0.jpg"),
    ],
)
def test_read_retrieval_reads_layout_variant(tmp_path, parent, directories, name_format):
    write_splits(tmp_path / parent, directories, name_format)
    assert list_samples(read_identities(tmp_path)[0]) == TRAIN
    dataset = read_retrieval(tmp_path)
    assert (list_samples(dataset.queries), list_samples(dataset.gallery)) == (QUERIES, GALLERY[1:])
    assert (dataset.queries.labels.tolist(), dataset.gallery.labels.tolist()) == ([1, 2], [0, 1, 1, 2])


@pytest.mark.parametrize(("name_format", "expected"), [(MARKET_NAME, GALLERY[2:]), ("{0}_c{1}_0000.jpg", GALLERY[1:])])
def test_read_identities_skips_identity_0_only_in_market1501(tmp_path, name_format, expected):
    write_splits(tmp_path, name_format=name_format)
    assert list_samples(read_identities(tmp_path / "bounding_box_test")[0]) == expected


@pytest.mark.parametrize("has_camera_column", [False, True])
def test_read_retrieval_reads_split_column(tmp_path, has_camera_column):
    write_splits(tmp_path, ("train", "query", "gallery"))
    lines = ["file,pid,Split" + ",cam_id" * has_camera_column]
    for split, samples in {"train": TRAIN, "query": QUERIES, "gallery": GALLERY}.items():
        for identity, camera in samples:
            line = f"{split}/{MARKET_NAME.format(identity, camera)},{identity},{split.title()}"
            lines.append(line + f",{camera}" * has_camera_column)
    path = write_file(tmp_path / "all.csv", "\n".join(lines).encode())
    np.save(tmp_path / "all.npy", np.eye(10))
    assert list_samples(read_identities(path, DataOptions(excluded_labels=["-1"]))[0]) == TRAIN
    for embeddings in (None, tmp_path / "all.npy"):
        dataset = read_retrieval(path, DataOptions(excluded_labels=["-1"], embeddings=embeddings))
        assert (list_samples(dataset.queries), list_samples(dataset.gallery)) == (QUERIES, GALLERY[1:])
    assert dataset.gallery.embeddings.argmax(1).tolist() == [6, 7, 8, 9]


def test_read_retrieval_returns_none_without_queries(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    assert read_retrieval(tmp_path) is None
    assert (
        read_retrieval(write_file(tmp_path / "list.csv", b"file,label,split\n000.png,a,train\n001.png,b,test")) is None
    )
