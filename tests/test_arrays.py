"""Labels from NumPy, pandas and Python lists become integer tensors."""

import numpy as np
import pandas as pd
import pytest

from fastloss.arrays import encode_labels

NAMES = ["b", "a", None, "b"]


@pytest.mark.parametrize(
    "labels",
    [
        NAMES,
        ["b", "a", float("nan"), "b"],
        np.array(["b", "a", "", "b"]),
        np.array([b"b", b"a", b"", b"b"]),
        np.ma.masked_equal(["b", "a", "x", "b"], "x"),
        *(pd.Series(NAMES, [3, 1, 2, 0], dtype) for dtype in (None, object, "string", "category")),
    ],
)
def test_encode_labels_strings(labels):
    actual, class_names = encode_labels("labels", labels, -100)
    assert (actual.tolist(), class_names) == ([1, 0, -100, 1], ["a", "b"])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([7, None], [7, -100]),
        ([True, False], [1, 0]),
        (np.array([7, 3], ">u4"), [7, 3]),
        (np.ma.masked_equal([7, 3], 3), [7, -100]),
        (pd.Series([7, None]), [7, -100]),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, -100]),
    ],
)
def test_encode_labels_integers(labels, expected):
    actual, class_names = encode_labels("labels", labels, -100)
    assert (actual.tolist(), class_names) == (expected, None)


@pytest.mark.parametrize("labels", [["a", 1], [0.5], [float("inf")], [[1], [1, 2]], np.array([2**63], np.uint64)])
def test_encode_labels_invalid_raises(labels):
    with pytest.raises(TypeError, match="labels must be all integers or all strings"):
        encode_labels("labels", labels, -100)
