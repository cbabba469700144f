"""Tests of writing a corrected copy of a dataset's labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.embeddings import write_remaining_embeddings
from fastloss.cli.readers.formats import read_dataset
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import write_file, write_image_directory, write_insightface_dataset
from tests.cli.readers.helpers import IMAGES, LABELS, load_all_pixels

EMBEDDINGS = np.eye(4, dtype=np.float16)


@pytest.fixture
def read_source(tmp_path):
    def read_source(text):
        np.save(tmp_path / "e.npy", EMBEDDINGS)
        path = write_file(tmp_path / "table.csv", text.encode())
        return read_dataset(path, DataOptions(embeddings=tmp_path / "e.npy")).source

    return read_source


@pytest.mark.parametrize(
    ("text", "new_label", "expected"),
    [
        ("u0 007\nu1  007 \nu2 NA\nu3 NA", "NA", "u0 007\nu1  NA \nu3 NA"),
        (
            '\ufeffVoices\r\nnote;label;x\r\n;a;1.50\r\n"1;""2"" ;";a; 007\r\n"3\r\n4";b;\r\n\r\n# end\r\n;b;NA\r\n',
            ' c;"d"',
            '\ufeffVoices\r\nnote;label;x\r\n;a;1.50\r\n"1;""2"" ;";" c;""d"""; 007\r\n\r\n# end\r\n;b;NA\r\n',
        ),
        ('id, label\n0, a\n1, "a"\n2, b\n3, b\n', "b", 'id, label\n0, a\n1, "b"\n3, b\n'),
        ("label\ra\ra\rb\rb\r", "=é", "label\ra\r=é\rb\r"),
    ],
)
def test_write_corrected_changes_only_label_cells_of_text_table(read_source, tmp_path, text, new_label, expected):
    read_source(text).write_corrected(tmp_path / "fixed.csv", {np.int64(1): new_label}, [2])
    assert (tmp_path / "fixed.csv").read_bytes().decode() == expected
    assert (tmp_path / "table.csv").read_bytes().decode() == text


def test_write_corrected_keeps_unicode_spelling_of_class(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    dataset = read_dataset(write_file(tmp_path / "list.txt", "000.png a\n001.png e\u0301\n".encode()))
    dataset.source.write_corrected(tmp_path / "fixed.txt", {0: dataset.class_names[1]}, [])
    assert (tmp_path / "fixed.txt").read_bytes().decode() == "000.png e\u0301\n001.png e\u0301\n"


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("table.csv", "b", "is the input"),
        ("fixed.npz", "b", "text suffix"),
        ("fixed.txt", "A B", "separated by spaces"),
    ],
)
def test_write_corrected_rejects_invalid_output(read_source, tmp_path, name, label, message):
    source = read_source(text := "u0 a\nu1 a\nu2 b\nu3 b\n")
    with pytest.raises(InputError, match=message):
        source.write_corrected(tmp_path / name, {0: label}, [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e.npy", "table.csv"]
    assert (tmp_path / "table.csv").read_text() == text


@pytest.mark.parametrize(
    ("labels", "new_label", "expected"),
    [
        (np.array([1, 1, 2, 2], np.uint8), "2", np.array([1, 2, 2], np.uint8)),
        (np.array([[1.0], [1], [2], [2]]), "2", np.array([[1.0], [2], [2]])),
        (np.array(["a", "a", "b", "b"]), " 007", np.array(["a", " 007", "b"])),
        (np.array([b"a", b"a", b"b", b"b"]), "é", np.array([b"a", "é".encode(), b"b"])),
    ],
)
def test_write_corrected_keeps_npz_arrays(tmp_path, labels, new_label, expected):
    other_arrays = {"x_test": np.ones((4, 2, 2)), "y_test": np.arange(4), "version": np.array(3)}
    np.savez_compressed(tmp_path / "a.npz", embeddings=EMBEDDINGS, Labels=labels, path=list("pqrs"), **other_arrays)
    read_dataset(tmp_path / "a.npz").source.write_corrected(tmp_path / "fixed.npz", {1: new_label}, [2])
    expected_arrays = {"embeddings": EMBEDDINGS[[0, 1, 3]], "Labels": expected, "path": np.array(list("pqs"))}
    with np.load(tmp_path / "fixed.npz") as arrays:
        assert arrays.files == [*expected_arrays, *other_arrays]
        for name, array in (expected_arrays | other_arrays).items():
            np.testing.assert_array_equal(arrays[name], array, strict=True)


@pytest.mark.parametrize("dtype", ["int16", "str", "category"])
def test_write_corrected_keeps_parquet_columns(tmp_path, dtype):
    labels = pd.Series(["1", "1", "2", "2"]).astype(dtype)
    frame = pd.DataFrame({"label": labels, "note": ["007", None, "NA", " a"], "vector": list(np.eye(4))})
    frame.to_parquet(tmp_path / "a.parquet")
    read_dataset(tmp_path / "a.parquet").source.write_corrected(tmp_path / "fixed.parquet", {1: "2"}, [2])
    frame.loc[1, "label"] = labels[2]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "fixed.parquet"), frame.drop(2).reset_index(drop=True))


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_write_corrected_rejects_text_in_integer_column(tmp_path, suffix):
    np.savez(tmp_path / "a.npz", x=EMBEDDINGS, y=[0, 0, 1, 1])
    pd.DataFrame({"x": list(np.eye(4)), "y": [0, 0, 1, 1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="y has the type int64"):
        read_dataset(tmp_path / f"a{suffix}").source.write_corrected(tmp_path / f"fixed{suffix}", {0: "Ann"}, [])


@pytest.mark.parametrize(
    ("name", "output_name"),
    [("images", "lists/fixed.csv"), ("a.npz", "lists/fixed.npz"), ("train.rec", "lists/fixed.csv")],
)
def test_write_corrected_output_is_image_dataset(tmp_path, name, output_name):
    write_image_directory(tmp_path / "images", IMAGES, LABELS)
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS)
    write_insightface_dataset(tmp_path, IMAGES, LABELS)
    (tmp_path / "lists").mkdir()
    dataset = read_dataset(tmp_path / name)
    dataset.source.write_corrected(tmp_path / output_name, {0: str(dataset.class_names[2])}, [5])
    corrected = read_dataset(tmp_path / output_name)
    assert corrected.labels.tolist() == [2, 0, 1, 1, 2]
    assert np.array_equal(load_all_pixels(corrected), IMAGES[:5])


def test_compute_checksum_of_directory_depends_only_on_its_contents(tmp_path, monkeypatch):
    paths = write_image_directory(tmp_path, IMAGES, LABELS)
    checksum = read_dataset(tmp_path).source.compute_checksum()
    monkeypatch.chdir(tmp_path)
    assert read_dataset(Path()).source.compute_checksum() == checksum
    paths[0].rename(paths[0].with_name("000a.png"))
    assert read_dataset(tmp_path).source.compute_checksum() != checksum


def test_write_remaining_embeddings_drops_rows(tmp_path):
    np.save(tmp_path / "e.npy", EMBEDDINGS)
    write_remaining_embeddings(tmp_path / "e.npy", tmp_path / "fixed.npy", {0, 2})
    np.testing.assert_array_equal(np.load(tmp_path / "fixed.npy"), EMBEDDINGS[[1, 3]], strict=True)
