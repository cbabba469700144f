"""Multiple targets per sample in the ordinal losses, and NumPy or pandas input to the other ordinal functions."""

import numpy as np
import pandas as pd
import pytest
import torch

import fastloss
from fastloss import ordinal

LOSSES = [(fastloss.ordinal_loss, fastloss.OrdinalLoss), (fastloss.corn_loss, fastloss.CornLoss)]


@pytest.mark.parametrize(("compute_loss", "module_type"), LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("label_shape", "task_shape"),
    [((6, 5), (4,)), ((4, 4), (2,)), ((6, 1), (4,)), ((3, 2, 5), (1,)), ((6, 5), (4, 2)), ((0, 5), (4,)), ((), (4,))],
)
def test_ordinal_losses_multiple_targets_match_flattened_rows(
    compute_loss, module_type, reduction, label_shape, task_shape, device
):
    rank_count = task_shape[0] + 1
    logits = torch.randn(label_shape + task_shape, device=device, requires_grad=True)
    labels = torch.randint(-1, rank_count, label_shape, device=device)
    sample_weights = torch.rand(label_shape, device=device)
    options = {"class_weights": torch.rand(rank_count, device=device), "ignore_index": -1, "reduction": reduction}
    flat_logits = logits.reshape(-1, *task_shape)
    expected = compute_loss(
        flat_logits, labels.flatten(), sample_weights=sample_weights.flatten(), backend="reference", **options
    )
    expected = expected.view(label_shape) if reduction == "none" else expected
    actual = compute_loss(logits, labels, sample_weights=sample_weights, **options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(module_type(**options)(logits, labels, sample_weights), expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(expected.sum(), logits))


def test_ordinal_loss_sample_weight_applies_to_all_targets():
    logits, labels, weights = torch.randn(4, 4, 3), torch.randint(4, (4, 4)), torch.rand(4)
    expected = fastloss.ordinal_loss(logits, labels, reduction="none") * weights[:, None]
    actual = fastloss.ordinal_loss(logits, labels, sample_weights=weights, reduction="none")
    torch.testing.assert_close(actual, expected)


def test_corn_loss_multiple_targets_compile_to_one_graph():
    logits, labels, weights = torch.randn(4, 5, 3), torch.randint(4, (4, 5)), torch.rand(4)
    criterion = fastloss.CornLoss(reduction="none")
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(logits, labels, weights), criterion(logits, labels, weights))


@pytest.mark.parametrize("task_shape", [(3,), (3, 2), (1, 2)])
def test_ordinal_loss_label_column_is_one_target(task_shape):
    logits, labels = torch.randn(6, *task_shape), torch.randint(2, (6,))
    criterion = fastloss.OrdinalLoss(reduction="none")
    torch.testing.assert_close(criterion(logits, labels[:, None]), criterion(logits, labels))


@pytest.mark.parametrize(
    ("logit_shape", "label_shape", "weight_shape", "message"),
    [
        ((6, 5, 4), (5, 6), None, r"got logits \[6, 5, 4\] and labels \[5, 6\]"),
        ((6, 5, 4), (30,), None, "logits must be"),
        ((6, 5, 4, 3), (6, 5), None, "logits must be"),
        ((6, 5), (6, 5), None, "logits must be"),
        ((6, 2), (), None, "logits must be"),
        ((6, 5, 4), (6, 5), (5,), r"sample_weights must be \[N\] = \[6\]"),
    ],
)
def test_ordinal_loss_mismatched_shapes_raise(logit_shape, label_shape, weight_shape, message):
    weights = None if weight_shape is None else torch.ones(weight_shape)
    with pytest.raises(ValueError, match=message):
        fastloss.ordinal_loss(torch.zeros(logit_shape), torch.zeros(label_shape).long(), sample_weights=weights)


LABEL_CONVERTERS = {
    "array": np.array,
    "uint16": lambda values: np.array(values, np.uint16),
    "big_endian": lambda values: np.array(values, ">i4"),
    "negative_stride": lambda values: np.array(values[::-1])[::-1],
    "series": lambda values: pd.Series(values, index=range(len(values), 0, -1)),
    "nullable": lambda values: pd.Series(values, dtype="Int64"),
    "categorical": lambda values: pd.Series(values, dtype="category"),
    "index": pd.Index,
    "frame": lambda values: pd.DataFrame({"grade": values}, dtype="Int32"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert", LABEL_CONVERTERS.values(), ids=LABEL_CONVERTERS)
def test_ordinal_functions_accept_numpy_and_pandas_labels(convert):
    labels, predictions = [3, 0, 1, 0, 3], [2, 0, 1, 1, 3]
    ranks, levels = ordinal.to_ranks(convert(labels))
    assert (ranks.flatten().tolist(), levels.tolist()) == ([2, 0, 1, 0, 2], [0, 1, 3])
    assert torch.equal(ordinal.task_weights(convert(labels), 4), ordinal.task_weights(torch.tensor(labels), 4))
    expected = ordinal.metrics(torch.tensor(predictions), torch.tensor(labels))
    assert ordinal.metrics(convert(predictions), convert(labels)) == expected


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, lambda array: pd.DataFrame(array, dtype="Float64")])
def test_ordinal_functions_accept_numpy_and_pandas_logits(convert):
    logits = torch.randn(6, 4, dtype=torch.float64)
    for function in (ordinal.predict, ordinal.probabilities, ordinal.inconsistency, fastloss.CornLoss.predict):
        torch.testing.assert_close(function(convert(logits.numpy())), function(logits))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.Series(["1", "2"]), "must hold numbers"),
        (pd.Series([1, None], dtype="Int64"), "must be finite|must hold numbers"),
        (np.ma.array([1, 2], mask=[False, True]), "must be finite"),
        ([1, 2], "got list"),
    ],
)
def test_to_ranks_raises_for_missing_or_non_numeric_values(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ordinal.to_ranks(values)
