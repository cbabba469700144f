"""Tests the containers and dtypes of embeddings and labels, in the metrics and in `search_gallery`."""

import numpy as np
import pandas as pd
import pytest
import torch

from fastloss import search_gallery
from fastloss.metrics import evaluate_identification, evaluate_retrieval, evaluate_verification
from tests.metrics.embedding_sets import make_embeddings

EMBEDDINGS, LABELS = make_embeddings(90, 12)
EMBEDDINGS = (10 * EMBEDDINGS).round()  # exact in every dtype
NAMES = [f"speaker {label}" for label in LABELS]


def open_memory_map(directory, dtype):
    np.save(directory / "embeddings.npy", EMBEDDINGS.astype(dtype))
    return np.load(directory / "embeddings.npy", mmap_mode="r")


EMBEDDING_INPUTS = {
    "memory_map": lambda directory: open_memory_map(directory, np.float32),
    "float16_memory_map": lambda directory: open_memory_map(directory, np.float16),
    "big_endian_memory_map": lambda directory: open_memory_map(directory, ">f4"),
    "int8": lambda _: EMBEDDINGS.astype(np.int8),
    "float64": lambda _: EMBEDDINGS.astype(np.float64),
    "column_major": lambda _: np.asfortranarray(EMBEDDINGS),
    "negative_strides": lambda _: EMBEDDINGS[::-1].copy()[::-1],
    "bfloat16_parameter": lambda _: torch.nn.Parameter(torch.tensor(EMBEDDINGS).bfloat16()),
    "tensor": lambda _: torch.tensor(EMBEDDINGS),
    "int_tensor": lambda _: torch.tensor(EMBEDDINGS).int(),
    "data_frame": lambda _: pd.DataFrame(EMBEDDINGS, index=range(90, 0, -1)),
    "column_of_vectors": lambda _: pd.Series(list(EMBEDDINGS), index=range(90, 0, -1)),
    "list": lambda _: EMBEDDINGS.tolist(),
}
LABEL_INPUTS = {
    "strings": NAMES,
    "bytes": np.array(NAMES, "S"),
    "column": pd.Series(NAMES, index=range(90, 0, -1)),
    "categorical": pd.Series(NAMES, dtype="category"),
    "nullable": pd.Series(LABELS, dtype="Int64"),
    "uint64": LABELS.astype(np.uint64) + 2**63,
    "negative": -100 * LABELS,
    "float_column_vector": torch.tensor(LABELS).float()[:, None],
}


def evaluate_all(embeddings, labels):
    return (
        evaluate_verification(embeddings, labels),
        evaluate_retrieval(embeddings, labels),
        evaluate_identification(embeddings, labels, embeddings[:9], labels[:9]),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EMBEDDING_INPUTS)
def test_embeddings_match_float32_array(name, tmp_path):
    embeddings = EMBEDDING_INPUTS[name](tmp_path)
    actual, expected = evaluate_all(embeddings, LABELS), evaluate_all(EMBEDDINGS, LABELS)
    assert actual[1] == expected[1]
    assert actual[0].thresholds + actual[2].thresholds == pytest.approx(expected[0].thresholds + expected[2].thresholds)
    actual, expected = search_gallery(embeddings, embeddings, 2), search_gallery(EMBEDDINGS, EMBEDDINGS, 2)
    torch.testing.assert_close(actual, expected, check_dtype=False)
    if isinstance(embeddings, torch.Tensor):
        assert np.array_equal(embeddings.detach().float(), EMBEDDINGS)


@pytest.mark.parametrize("name", LABEL_INPUTS)
def test_labels_match_integer_array(name):
    assert evaluate_all(EMBEDDINGS, LABEL_INPUTS[name]) == evaluate_all(EMBEDDINGS, LABELS)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_metrics_ignore_scale(scale):
    assert evaluate_retrieval(EMBEDDINGS.astype(np.float64) * scale, LABELS) == evaluate_retrieval(EMBEDDINGS, LABELS)


@pytest.mark.parametrize("evaluate", [evaluate_verification, evaluate_retrieval])
@pytest.mark.parametrize(
    ("embeddings", "labels", "message"),
    [
        ([[1, 0], [1, 1], [np.nan, 1]], [0, 0, 1], r"\[2\] contains NaN or infinity"),
        ([[1, 0], [np.inf, 1], [0, 1]], [0, 0, 1], r"\[1\] contains NaN or infinity"),
        (np.ma.masked_equal(np.arange(6.0).reshape(3, 2), 3), [0, 0, 1], r"\[1\] contains NaN"),
        (np.ones(3), [0, 0, 1], r"shape \[rows, embedding_size\], got \[3\]"),
        (np.ones((3, 0)), [0, 0, 1], r"got \[3, 0\]"),
        (pd.Series([[1, 2], None, [3, 4]]), [0, 0, 1], "rows of one shape"),
        (np.eye(3), [0, 0], r"labels must have the shape \[3\]"),
        (np.eye(3), ["a", "a", np.nan], r"labels\[2\] must be a number or a string"),
        (np.eye(3), [0, None, 0], r"labels\[1\] must be"),
        (np.eye(3), pd.Series([0, 0, None], dtype="Int64"), r"labels\[2\] must be"),
    ],
)
def test_metrics_reject_invalid_input(evaluate, embeddings, labels, message):
    with pytest.raises(ValueError, match=message):
        evaluate(embeddings, labels)
