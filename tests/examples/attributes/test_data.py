"""Tests of the attribute dataset readers."""

import argparse

import numpy as np
import pytest
import torch

from examples.attributes.__main__ import main
from examples.attributes.data import load_dataset
from fastloss.cli.trainer.comparison import build_parser
from fastloss.rules import AtMostOne, Rules
from tests.examples.comparison_helpers import write_gray_image


def load_from_path(path, **options):
    defaults = vars(build_parser("", "", "", 1, 1).parse_args([str(path)])) | {"rules": None, "labels": None}
    return load_dataset(argparse.Namespace(**defaults | options))


@pytest.mark.parametrize("layout", ["celeba", "fh37k"])
def test_load_dataset_reads_published_layout(layout, tmp_path, capsys):
    rules = getattr(Rules, layout)()
    labels = rules.decode(torch.randn(9, rules.num_attributes)).int().tolist()
    file_names, splits = [f"{index:06}.jpg" for index in range(9)], [0, 0, 0, 2, 0, 1, 0, 2, 2]
    for name, split in zip(file_names, splits, strict=True):
        directory_name = "img_align_celeba" if layout == "celeba" else ["train", "val", "test"][split]
        write_gray_image(tmp_path / directory_name / name, 99)
    if layout == "celeba":
        rows = [
            f"{name} " + " ".join(f"{2 * label - 1:2}" for label in row)
            for name, row in zip(file_names, labels, strict=True)
        ]
        (tmp_path / "Anno").mkdir()
        (tmp_path / "Anno/list_attr_celeba.txt").write_text("\n".join(["9", " ".join(rules.names) + " ", *rows]))
        (tmp_path / "list_eval_partition.txt").write_text("\n".join(map("{} {}".format, file_names, splits)))
    else:
        rows = [",".join([name, *map(str, row)]) for name, row in zip(file_names, labels, strict=True)]
        (tmp_path / "facial_hair_annotations.csv").write_text("\n".join([",".join(["image_id", *rules.names]), *rows]))
        partition_rows = map("{},{}".format, file_names[::-1], splits[::-1])
        (tmp_path / "label_partition.csv").write_text("\n".join(["image_id,partition", *partition_rows]))
    samples, _, actual_rules = load_from_path(tmp_path)
    assert (samples.labels.tolist(), samples.splits.tolist(), actual_rules) == (labels, splits, rules)
    assert [path[-10:] for path in samples.inputs.paths] == file_names
    main([str(tmp_path), "--runs", "1", "--epochs", "1", "--batch-size", "2"])
    assert "5 training and 3 test rows" in capsys.readouterr().out


def test_load_dataset_matches_columns_to_rule_file_by_name(tmp_path):
    Rules(["short hair", "long"], [AtMostOne([0, 1])]).save(tmp_path / "rules.toml")
    (tmp_path / "data.csv").write_text("LONG;size;Short_hair\nyes;2,5;no\n;3;TRUE\n")
    samples, _, _ = load_from_path(tmp_path / "data.csv", rules=str(tmp_path / "rules.toml"))
    np.testing.assert_equal(samples.labels, [[0, 1], [1, np.nan]])
    assert samples.inputs.tolist() == [[2.5], [3]]


def test_load_dataset_reads_hierarchy_from_npz(tmp_path):
    hierarchy = Rules.from_hierarchy([-1, -1, 0, 0], list("abcd"))
    features = torch.randn(400, 4)
    x, y = features.numpy(), hierarchy.decode(features).numpy()
    arrays = {"x_train": x[:300], "y_train": y[:300], "x_test": x[300:], "y_test": y[300:], "names": hierarchy.names}
    np.savez(tmp_path / "dataset.npz", **arrays, parent=[-1, -1, 0, 0])
    assert load_from_path(tmp_path / "dataset.npz")[2] == hierarchy


def test_load_dataset_accepts_uppercase_keys_and_byte_string_names(tmp_path):
    x, y = np.arange(6.0).reshape(3, 2), np.eye(3)[:, :2]
    names = np.char.encode(["é", "b"], "utf-8")
    np.savez(tmp_path / "set.npz", X_train=x[:2], Y_train=y[:2], X_val=x[2:], Y_val=y[2:], names=names, notes={"a": 1})
    samples, names, _ = load_from_path(tmp_path / "set.npz")
    np.testing.assert_equal((samples.inputs, samples.labels, samples.splits, names), (x, y, [0, 0, 2], ("é", "b")))
