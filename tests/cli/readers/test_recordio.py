"""Tests of reading RecordIO files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastloss.cli.readers.formats import read_identities
from tests.cli.dataset_files import (
    MAGIC_BYTES,
    encode_png,
    encode_record,
    write_insightface_dataset,
    write_recordio,
)
from tests.cli.readers.helpers import IMAGES, LABELS, assert_read_fails, assert_reads_reference_dataset


def test_read_recordio_reads_insightface_layout(tmp_path):
    path = write_insightface_dataset(tmp_path, IMAGES, LABELS)
    assert assert_reads_reference_dataset(tmp_path).images.get_name(0) == f"{path}:1"


def test_read_recordio_reads_unsorted_records_with_bom_and_crlf_index(tmp_path):
    records = {key: encode_record(LABELS[key], encode_png(IMAGES[key])) for key in (3, 0, 5, 1, 2, 4)}
    path, index_path = write_recordio(tmp_path, records), tmp_path / "train.idx"
    index_path.write_bytes(b"\xef\xbb\xbf" + index_path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert_reads_reference_dataset(path)


@given(st.lists(st.sampled_from([MAGIC_BYTES, b"abcd", b"x"]), max_size=8))
def test_read_recordio_restores_magic_number_in_payload(tmp_path, chunks):
    data = b"head" + b"".join(chunks)
    dataset, _ = read_identities(write_recordio(tmp_path, {0: encode_record(4, data), 1: encode_record([2, 1], data)}))
    assert [dataset.images.read_bytes(0), dataset.images.read_bytes(1)] == [data, data]
    assert dataset.class_names[dataset.labels].tolist() == [4, 2]


@pytest.mark.parametrize("name", ["train.rec", "train.idx"])
def test_read_recordio_names_truncated_file(tmp_path, name):
    write_insightface_dataset(tmp_path, IMAGES, LABELS)
    contents = (tmp_path / name).read_bytes()
    for size in [*range(0, len(contents) - 50, 7), *range(len(contents) - 50, len(contents) - 1)]:
        (tmp_path / name).write_bytes(contents[:size])
        assert_read_fails(tmp_path, name)


def test_read_recordio_rejects_incomplete_or_missing_index(tmp_path):
    write_insightface_dataset(tmp_path, IMAGES, LABELS)
    index_path = tmp_path / "train.idx"
    index_path.write_text("".join(index_path.read_text().splitlines(keepends=True)[1:]))
    assert_read_fails(tmp_path, "lists 5 images, but train.rec declares 6")
    index_path.unlink()
    assert_read_fails(tmp_path, "train.idx cannot be read.*No such file")


def test_read_recordio_names_corrupt_record(tmp_path):
    valid_record = encode_record(0, encode_png(IMAGES[0]))
    path = write_recordio(tmp_path, {1: valid_record, 7: bytes(40), 8: valid_record})
    assert_read_fails(path, "train.rec:7 is not a record")
    path = write_recordio(tmp_path, {1: valid_record, 7: encode_record(1, b"??")})
    assert_read_fails(path, "train.rec:7 cannot be read as an")


@pytest.mark.parametrize(("name", "message"), [("train.rec:99", "has no such record"), ("b.rec:1", "train.rec:KEY")])
def test_resolve_records_rejects_invalid_name(tmp_path, name, message):
    write_insightface_dataset(tmp_path, IMAGES, LABELS)
    (tmp_path / "list.csv").write_text(f"image,label\ntrain.rec:1,0\n{name},1\n")
    assert_read_fails(tmp_path / "list.csv", f"line 3: .*{message}")
