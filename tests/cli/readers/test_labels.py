"""Tests of excluding and reporting placeholder labels."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_identities
from fastloss.cli.readers.labels import report_placeholder_classes
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import write_image_directory, write_insightface_dataset
from tests.cli.readers.helpers import IMAGES, LABELS, load_all_pixels


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"w": 50, "a": 2, "b": 2, "c": 2}, ["w"]),
        ({"v": 60, "w": 50, "a": 2, "b": 2, "c": 2}, ["v", "w"]),
        ({"New_Whale": 3, "a": 2, "b": 2}, ["New_Whale"]),
        ({"a": 530, "b": 236, "c": 144, "d": 121, "e": 1}, []),
        ({"a": 50, "b": 50, "c": 1}, []),
        ({"a": 5, "b": 1, "c": 1}, []),
        ({"a": 50}, []),
    ],
)
def test_report_placeholder_classes_names_dominant_classes(caplog, sizes, expected):
    report_placeholder_classes(np.repeat(np.arange(len(sizes)), list(sizes.values())), np.array(list(sizes)), "data")
    assert [message.rpartition("--exclude-label=")[2] for message in caplog.messages] == expected


@pytest.mark.parametrize(("name", "label"), [("images", "id01"), ("set.npz", "-1"), ("train.rec", "1")])
def test_read_identities_excludes_label(tmp_path, name, label):
    write_image_directory(tmp_path / "images", IMAGES, LABELS)
    write_insightface_dataset(tmp_path, IMAGES, LABELS)
    np.savez(tmp_path / "set.npz", x=IMAGES, y=np.where(LABELS == 1, -1, LABELS))
    dataset, _ = read_identities(tmp_path / name, DataOptions(excluded_labels=[label]))
    assert dataset.labels.tolist() == [0, 0, 1, 1]
    assert np.array_equal(load_all_pixels(dataset), IMAGES[LABELS != 1])


def test_read_identities_requires_excluded_label_only_in_primary_file(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    options = DataOptions(excluded_labels=["id7"])
    with pytest.raises(InputError, match="--exclude-label=id7: no sample"):
        read_identities(tmp_path, options)
    assert len(read_identities(tmp_path, options.adapt_to_other_file())[0]) == 6
