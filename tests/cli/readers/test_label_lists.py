"""Tests of reading a list of image paths and labels."""

import pandas as pd
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_identities
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import write_file, write_image_directory
from tests.cli.readers.helpers import IMAGES, LABELS, assert_read_fails, assert_reads_reference_dataset


@pytest.mark.parametrize(
    ("header", "line_format"),
    [
        ("", "{path}.png {label}"),
        ("", "{label} {path}.png"),
        ("", "{path} {label}"),
        ("", "{index:03}.png,id{label}"),
        ("", "{index}\t{label}.000000\t{path}.png"),
        ("Faces 2024\n\nfile,who,\n", "{path}.png,id{label},"),
        ("image;camera;Identity\n", "{index:03};{camera};{label}"),
        ("path,file,class_name,class_id\n", "{path}.png,{index:03}.png,c{label},{label}"),
        ("id,url,landmark_id\n", "{index:03},https://example.invalid/{index}.jpg,{label}"),
        ("Id,Image\n", "w_{label},{index:03}.png"),
    ],
)
def test_read_label_list_accepts_format_variant(tmp_path, header, line_format):
    write_image_directory(tmp_path, IMAGES, LABELS)
    lines = (
        line_format.format(index=index, label=label, path=f"id{label:02}/{index:03}", camera=index % 2)
        for index, label in enumerate(LABELS)
    )
    assert_reads_reference_dataset(write_file(tmp_path / "train.txt", (header + "\n".join(lines)).encode()))


def test_read_label_list_normalizes_unicode_and_supports_exact_labels(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    path = write_file(tmp_path / "train.txt", "000.png \u00e9\n001.png e\u0301\n002.png a".encode())
    assert read_identities(path)[0].labels.tolist() == [1, 1, 0]
    path.write_text("000.png a\n001.png A")
    assert read_identities(path, DataOptions(exact_labels=True))[0].labels.tolist() == [1, 0]


def test_read_label_list_uses_image_directory_and_label_column_options(tmp_path):
    write_image_directory(tmp_path / "images", IMAGES, LABELS)
    text = "".join(f"{index:03}.png {index % 2} {label}\n" for index, label in enumerate(LABELS))
    path = write_file(tmp_path / "lists" / "train.txt", text.encode())
    assert_read_fails(path, r"--label: 'column 2' \(0\), 'column 3'")
    with pytest.raises(InputError, match=r"line 1: .*no image .*--images"):
        read_identities(path, DataOptions(label_column="column 3"))
    assert_reads_reference_dataset(path, image_directory=tmp_path / "images", label_column="column 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("000.png\n001.png 0\n002.png 1\n", "line 1: the row of '000.png' has too few cells"),
        ("000.png 0\n001.png\n002.png 1\n", "line 2: 1 cells"),
        ("000.png,0\n001.png,\n002.png,1\n", "line 2: .*needs a label"),
        ("000.png 0\n001.png -1\n", "line 2: .*needs a label"),
        ("000.png 0\n001.png #REF!\n002.png 1\n", "line 2: .*most labels are numbers"),
        ("000.png Al\n001.png AL\n", "line 2: .*spells it 'Al'.*--exact-labels"),
        ("path,Person-ID,class\n000.png,0,0\n001.png,0,1\n", "'class' and 'Person-ID' could be the label.*--label"),
        ("path,id,label\n000.png,0,0\n001.png,0,1\n002.png,1,1\n", "'label' and 'id' could be the label"),
        ("path,label,label.1\n000.png,0,0\n001.png,0,1\n002.png,1,1\n", "'label' and 'label.1' could be"),
        ("path,camera\n000.png,0\n001.png,0\n002.png,1\n", "select the label column"),
        ("photo,mask,label\n000.png,002.png,0\n001.png,003.png,1\n", "photo and mask both.*--image-column"),
        ("path,label\n000.png,0,5\n001.png,1,5\n", "line 1: the header has 2 names"),
        ("000.png a\n001.png a\n./id00/000.png b\n", "line 3: .*line 1 lists .*000.png under the label 'a'"),
        ("id,images,Usage\nq1,000 001,Public\nq2,002 003,Private\n", "select the label column"),
        ("009 0\n001 0\n002 1\n", "line 1: .*no image"),
    ],
)
def test_read_label_list_rejects_invalid_list(tmp_path, text, message):
    write_image_directory(tmp_path, IMAGES, LABELS)
    assert_read_fails(write_file(tmp_path / "train.txt", text.encode()), message)


def test_read_label_list_expands_image_lists(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    text = "landmark_id,images\n0,000 001\n1,002 003\n2,004 005\n"
    dataset = assert_reads_reference_dataset(write_file(tmp_path / "train_clean.csv", text.encode()))
    dataset.source.write_corrected(tmp_path / "fixed.csv", {1: "2"}, [0, 2, 3, 4])
    assert (tmp_path / "fixed.csv").read_text() == "landmark_id,images\n2,001\n2,005\n"


def test_read_label_list_reads_parquet_and_reports_columns(tmp_path, caplog):
    paths = write_image_directory(tmp_path, IMAGES, LABELS)
    pd.DataFrame({"file": [path.name for path in paths], "who": LABELS}).to_parquet(tmp_path / "train.parquet")
    with caplog.at_level("INFO"):
        assert_reads_reference_dataset(tmp_path / "train.parquet")
    assert "Columns: label 'who', image 'file'." in caplog.text


def test_read_label_list_keeps_conflicts_on_request(tmp_path, caplog):
    write_image_directory(tmp_path, IMAGES, LABELS)
    path = write_file(tmp_path / "train.txt", b"000.png 0\n001.png 0\n000.png 1\n")
    assert read_identities(path, DataOptions(keep_conflicts=True))[0].labels.tolist() == [0, 0, 1]
    assert "1 row(s) repeat an image, such as" in caplog.text


def test_read_label_list_does_not_resolve_images_of_excluded_labels(tmp_path):
    write_image_directory(tmp_path, IMAGES, LABELS)
    path = write_file(tmp_path / "train.txt", b"000.png 0\nabsent.png None\n001.png -1.0\n002.png 1\n003.png 1\n")
    dataset, _ = read_identities(path, DataOptions(excluded_labels=["None", "-1"]))
    assert (dataset.row_indices.tolist(), dataset.labels.tolist()) == ([0, 3, 4], [0, 1, 1])
