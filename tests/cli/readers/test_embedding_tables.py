"""Tests of reading labeled embeddings."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import has_embeddings, read_dataset
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import write_file, write_image_directory
from tests.cli.readers.helpers import IMAGES, LABELS

EMBEDDINGS = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
NAMES = ["Ann", "Bo", "Bo", "Cy", "Cy", "Cy"]
UTTERANCES = [f"u{index}" for index in range(6)]


def list_names(dataset):
    return dataset.class_names[dataset.labels].tolist()


def format_table(header, line_format, names=NAMES):
    return header + "".join(line_format.format(index=index, name=name) + "\n" for index, name in enumerate(names))


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, file_name="table.csv", embeddings=EMBEDDINGS, **options):
        np.save(tmp_path / "e.npy", embeddings)
        path = write_file(tmp_path / file_name, text.encode())
        return read_dataset(path, DataOptions(embeddings=tmp_path / "e.npy", **options))

    return read_text


@pytest.mark.parametrize(
    ("file_name", "header", "line_format"),
    [
        ("utt2spk", "", "u{index} {name}"),
        ("utt2spk", "", "u{index}\t{name}\r"),
        ("a.csv", "utt,Speaker-ID\n", "u{index},{name}"),
        ("a.csv", "Voices\n\npath, who\n", "a/{index}.wav, {name}"),
        ("a.csv", ",who\n", "{index},{name}"),
        ("a.csv", "\ufefflabel\n", "{name}"),
        ("a.txt", "", "{name};a/{index}.wav"),
    ],
)
def test_read_dataset_accepts_table_variant(read_text, file_name, header, line_format):
    dataset = read_text(format_table(header, line_format), file_name)
    assert list_names(dataset) == NAMES
    assert isinstance(dataset.embeddings, np.memmap)
    assert np.array_equal(dataset.embeddings, EMBEDDINGS)
    assert dataset.images is None


@pytest.mark.parametrize(
    "names",
    [["007", "7", "NA", "1e5", "100000", "7.0"], ["Ann", " Ann", "Ann ", "ANN", "=1+1", "Total"], ["A B", "C D"] * 3],
)
@pytest.mark.parametrize(
    ("header", "line_format"), [("speaker,utt\n", "{name},u{index}"), ("utt;label\n", 'u{index};"{name}"')]
)
def test_read_dataset_keeps_names_as_text(read_text, names, header, line_format):
    assert list_names(read_text(format_table(header, line_format, names))) == names


def test_read_dataset_reads_single_column_of_names_with_spaces(read_text):
    names = ["Ann Lee", "Bo Lee", "Cy Ray"] * 2
    assert list_names(read_text(format_table("speaker\n", "{name}", names))) == names


def test_read_dataset_reports_similar_names(read_text, caplog):
    read_text(format_table("utt,label\n", "u{index},{name}", ["Ann", " ann", *NAMES[2:]]))
    assert "'Ann' and ' ann'" in caplog.text


def test_read_dataset_reports_text_among_numeric_labels(read_text, caplog):
    read_text(format_table("utt,label\n", "u{index},{name}", ["#REF!", *LABELS[1:]]))
    assert "most labels are numbers, but 1 are not, such as '#REF!'" in caplog.text


def test_read_dataset_reports_merged_splits(read_text, caplog):
    read_text("label,split\n" + "a,train\nb,Test\n" * 3)
    assert "the splits test, train are read as one dataset" in caplog.text


def test_read_dataset_keeps_row_indices_of_included_samples(read_text):
    embeddings = np.where(np.array(NAMES)[:, None] == "Bo", np.nan, EMBEDDINGS)
    dataset = read_text(format_table("", "u{index} {name}"), "utt2spk", embeddings, excluded_labels=["Bo"])
    assert dataset.row_indices.tolist() == [0, 3, 4, 5]
    assert np.array_equal(dataset.embeddings, EMBEDDINGS[[0, 3, 4, 5]])
    assert dataset.source.id_column == "column 1"


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("utt2spk", format_table("", "u{index} {name}", [*NAMES, "Cy"]), "7 rows, but .*e.npy has 6 embeddings"),
        ("a.csv", format_table("utt,label\n", "u{index},{name}", NAMES[1:]), "5 rows, but .*e.npy has 6 embeddings"),
        ("a.csv", format_table("clip,who\n", "u{index},{name}", NAMES[1:]), "line 1 could be a header.*--label 'who'"),
        ("a.csv", format_table("utt,label\n", "u{index},{name}", ["", *NAMES[1:]]), "line 2: .*needs a label"),
        ("a.csv", format_table("utt,label\n", "u{index},{name}", [-1, *LABELS[1:]]), "--exclude-label=-1"),
        ("a.csv", format_table("speaker,label\n", "{index},{name}"), "could be the label column"),
        ("a.csv", format_table("id\n", "u{index}"), "select the label column"),
        ("spk2utt", "Ann u0 u1\n", "not a table with one row per embedding"),
    ],
    ids=lambda value: value[:12],
)
def test_read_dataset_rejects_invalid_table(read_text, file_name, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text, file_name)


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [
        (EMBEDDINGS[:, 0], r"shape \(6,\)"),
        (EMBEDDINGS.astype(object), "e.npy cannot be read"),
        (EMBEDDINGS + np.array([0, 0, np.inf, 0, 0, 0])[:, None], r"index 2 \(.*utt2spk, line 3\)"),
    ],
)
def test_read_dataset_rejects_invalid_embeddings(read_text, embeddings, message):
    with pytest.raises(InputError, match=message):
        read_text(format_table("", "u{index} {name}"), "utt2spk", embeddings)


def test_read_dataset_attaches_images_if_they_exist(read_text, tmp_path):
    text = format_table("file,label\n", "{index:03}.png,{name}")
    assert read_text(text).images is None
    with pytest.raises(InputError, match="no image"):
        read_text(text, image_directory=tmp_path)
    assert list(map(str, write_image_directory(tmp_path, IMAGES, LABELS))) == read_text(text).images.paths


@pytest.mark.parametrize(
    "arrays",
    [
        {"embeddings": EMBEDDINGS[:, None], "labels": NAMES, "boxes": np.ones((6, 4)), "class_names": ["a", "b"]},
        {"X": EMBEDDINGS, "y": np.array(NAMES, "S"), "ids": UTTERANCES},
        {"arr_0": EMBEDDINGS.astype(">f4"), "arr_1": NAMES},
        {"images": IMAGES, "features": EMBEDDINGS, "speakers": NAMES},
    ],
)
def test_read_dataset_reads_npz_variant(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    dataset = read_dataset(tmp_path / "a.npz")
    assert list_names(dataset) == NAMES
    assert np.array_equal(dataset.embeddings, EMBEDDINGS)
    assert (dataset.images is not None) == ("images" in arrays)


@pytest.mark.parametrize(
    "columns",
    [
        {"embedding": list(EMBEDDINGS), "box": [[0.0, 1.0]] * 6},
        {"x": pa.FixedSizeListArray.from_arrays(EMBEDDINGS.ravel(), 8)},
        {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(EMBEDDINGS)},
        {f"d{index}": values for index, values in enumerate(EMBEDDINGS.T)},
    ],
)
def test_read_dataset_reads_parquet_variant(tmp_path, columns):
    pq.write_table(pa.table({"utt": UTTERANCES, "who": NAMES, **columns}), tmp_path / "a.parquet", row_group_size=4)
    dataset = read_dataset(tmp_path / "a.parquet")
    assert list_names(dataset) == NAMES
    assert np.array_equal(dataset.embeddings, EMBEDDINGS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": list(EMBEDDINGS), "b": list(EMBEDDINGS)}, "both 'a' and 'b' .*--embedding-column"),
        ({"a": [*EMBEDDINGS[:5], None]}, "row 5 has 0 values"),
        ({"a": list(EMBEDDINGS), "label": [0, 1, None, 0, 1, 1]}, "row 2: label is ''"),
    ],
)
def test_read_dataset_rejects_invalid_parquet(tmp_path, columns, message):
    pd.DataFrame({"label": NAMES} | columns).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "a.parquet")


def test_read_dataset_rejects_npz_with_other_label_count(tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=EMBEDDINGS, labels=NAMES[1:])
    with pytest.raises(InputError, match=r"each of the 6 embeddings.*'labels': \(5,\)"):
        read_dataset(tmp_path / "a.npz")


def test_has_embeddings_ignores_other_matrices_next_to_images(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS, landmarks=np.ones((6, 10)))
    assert not has_embeddings(tmp_path / "a.npz")
