import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastloss import CornLoss, OrdinalLoss, corn_loss, ordinal_loss
from tests.native.loss_cases import assert_results_close, compute_loss_and_grad

parametrize_backend = pytest.mark.parametrize("backend", ["native", "reference"])
parametrize_loss = pytest.mark.parametrize("loss", [ordinal_loss, corn_loss])
SHAPES_AND_SEEDS = (st.integers(1, 20), st.integers(2, 40), st.integers(0, 1000))
INF = math.inf


def make_inputs(row_count, num_classes, seed, *pair_shape):
    torch.manual_seed(seed)
    return 4 * torch.randn(row_count, num_classes - 1, *pair_shape), torch.randint(num_classes, (row_count,))


@parametrize_backend
def test_ordinal_modules_known_values(backend, device):
    logits = torch.tensor([[2.1, 1.8, -2.1, -1.8], [1.9, -1.0, -1.5, -1.3], [1.9, 1.8, 1.7, 1.6]], device=device)
    labels = torch.tensor([2, 1, 4], device=device)
    assert OrdinalLoss(backend=backend)(logits, labels).item() == pytest.approx(0.69203853)
    assert CornLoss(backend=backend)(logits, labels).item() == pytest.approx(0.16452403)


@settings(max_examples=50)
@given(
    *SHAPES_AND_SEEDS,
    st.booleans(),
    st.sets(st.sampled_from(["task_weights", "sample_weights", "class_weights", "cost"])),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 30, 500]),
)
def test_ordinal_losses_match_float64_definition(
    device, row_count, num_classes, seed, conditional, weight_names, reduction, dtype, scale
):
    logits, labels = make_inputs(row_count, num_classes, seed)
    logits = (logits * scale).to(dtype)
    labels[torch.rand(row_count) < 0.2] = -100
    shapes = {
        "task_weights": [num_classes - 1],
        "sample_weights": [row_count],
        "class_weights": [num_classes],
        "cost": [num_classes, num_classes],
    }
    given_weights = {name: torch.rand(shapes[name]) for name in sorted(weight_names)}
    weights = {name: given_weights.get(name, torch.ones(shape)).double() for name, shape in shapes.items()}

    def compute_expected_loss(z):
        row_losses, denominator = [], 0
        for i, y in enumerate(labels.tolist()):
            t = torch.arange(0 if y < 0 else min(y + 1, num_classes - 1) if conditional else num_classes - 1)
            y = max(y, 0)
            w = weights["sample_weights"][i] * weights["class_weights"][y] * weights["task_weights"][t]
            w = w * (weights["cost"][y, t] - weights["cost"][y, t + 1]).abs() if "cost" in weight_names else w
            row_losses.append((w * torch.logaddexp(torch.where(y > t, -z[i, t], z[i, t]), torch.zeros(()))).sum())
            denominator += len(t) if conditional else len(t) > 0
        total = sum(row_losses)
        return {"none": torch.stack(row_losses), "sum": total, "mean": total / max(denominator, 1)}[reduction]

    expected = compute_loss_and_grad(compute_expected_loss, logits.double())
    options = {name: weight.to(device) for name, weight in given_weights.items()} | {"labels": labels.to(device)}
    for backend in ("native", "reference"):
        loss = corn_loss if conditional else ordinal_loss
        assert_results_close(
            compute_loss_and_grad(loss, logits.to(device), **options, reduction=reduction, backend=backend),
            expected,
            dtype,
        )


@given(*SHAPES_AND_SEEDS)
def test_ordinal_losses_match_coral_pytorch(device, row_count, num_classes, seed):
    coral_losses = pytest.importorskip("coral_pytorch.losses")
    logits, labels = make_inputs(row_count, num_classes, seed)
    weights = torch.rand(num_classes - 1)
    levels = (labels[:, None] > torch.arange(num_classes - 1)).double()
    expected = compute_loss_and_grad(
        coral_losses.coral_loss, logits.double(), levels=levels, importance_weights=weights
    )
    assert_results_close(
        compute_loss_and_grad(
            ordinal_loss, logits.to(device), labels=labels.to(device), task_weights=weights.to(device)
        ),
        expected,
    )
    expected = compute_loss_and_grad(coral_losses.corn_loss, logits.double(), y_train=labels, num_classes=num_classes)
    assert_results_close(compute_loss_and_grad(corn_loss, logits.to(device), labels=labels.to(device)), expected)


@given(*SHAPES_AND_SEEDS)
def test_ordinal_loss_logit_pairs_match_cross_entropy(device, row_count, num_classes, seed):
    logits, labels = make_inputs(row_count, num_classes, seed, 2)
    task_targets = (labels[:, None] > torch.arange(num_classes - 1)).long()
    expected = compute_loss_and_grad(
        lambda z: F.cross_entropy(z.transpose(1, 2), task_targets, reduction="sum") / row_count, logits.double()
    )
    for backend in ("native", "reference"):
        assert_results_close(
            compute_loss_and_grad(ordinal_loss, logits.to(device), labels=labels.to(device), backend=backend), expected
        )


@parametrize_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ordinal_losses_infinite_logits(dtype, backend, device):
    logits = torch.tensor([[INF, -INF, -INF], [-INF, INF, -INF], [INF, -INF, INF]], dtype=dtype, device=device)
    options = {"labels": torch.ones(3, dtype=torch.long, device=device), "reduction": "none", "backend": backend}
    value, gradient = compute_loss_and_grad(ordinal_loss, logits, **options)
    assert (value.tolist(), gradient.tolist()) == ([0, INF, INF], [[0, 0, 0], [-2, 2, 0], [0, 0, 3]])
    assert compute_loss_and_grad(corn_loss, logits, **options)[0].tolist() == [0, INF, 0]
    value, gradient = compute_loss_and_grad(
        ordinal_loss, logits, **options, task_weights=torch.tensor([1, 1, 0], device=device)
    )
    assert (value[2].item(), gradient[2].tolist()) == (0, [0, 0, 0])


@parametrize_backend
def test_ordinal_loss_large_bfloat16_logit_has_nonzero_loss(backend, device):
    logits = torch.tensor([[12.0, -12.0]], dtype=torch.bfloat16, device=device)
    value = ordinal_loss(logits, torch.tensor([1], device=device), backend=backend)
    assert value.item() == pytest.approx(2 * math.log1p(math.exp(-12)), rel=1e-6)


@parametrize_backend
@parametrize_loss
def test_ordinal_losses_propagate_nan_except_in_ignored_rows(loss, backend, device):
    logits = torch.full((2, 3), math.nan, device=device)
    value, gradient = compute_loss_and_grad(
        loss, logits, labels=torch.tensor([2, 2], device=device), ignore_index=2, backend=backend
    )
    assert value == 0 and not gradient.any()
    value, gradient = compute_loss_and_grad(
        loss, logits, labels=torch.tensor([2, 3], device=device), ignore_index=2, backend=backend
    )
    assert value.isnan() and gradient.isnan().all(1).tolist() == [False, True]


@parametrize_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_ordinal_loss_small_integer_and_column_labels(dtype, backend, device):
    logits, labels = torch.randn(2, 200, device=device), torch.tensor([156, 3], device=device)  # 156 is -100 modulo 256
    expected = ordinal_loss(logits, labels, backend=backend)
    assert ordinal_loss(logits, labels.to(dtype), backend=backend) == expected
    assert ordinal_loss(logits, labels.to(dtype)[:, None].repeat(1, 2)[:, :1], backend=backend) == expected


@parametrize_backend
@parametrize_loss
@pytest.mark.parametrize(
    ("ignore_index", "dtype"), [(5, torch.int64), (7, torch.int8), (-1, torch.int8), (255, torch.uint8)]
)
def test_ordinal_losses_ignore_index_does_not_match_simd_padding(ignore_index, dtype, loss, backend, device):
    logits, labels = torch.randn(3, 4, device=device), torch.tensor([4, ignore_index, 1], dtype=dtype, device=device)
    value, gradient = compute_loss_and_grad(loss, logits, labels=labels, ignore_index=ignore_index, backend=backend)
    assert not gradient[1].any()
    assert_results_close(
        (value, gradient[::2]),
        compute_loss_and_grad(loss, logits[::2].double(), labels=labels[::2], backend="reference"),
    )


@parametrize_backend
def test_ordinal_loss_logit_pair_difference_overflows(backend, device):
    logits = torch.tensor([[[-3e38, 3e38], [INF, -INF]], [[-INF, 0], [0, INF]], [[3e38, 3e38], [1e38, 0]]])
    labels = torch.ones(3, dtype=torch.long, device=device)
    value, gradient = compute_loss_and_grad(
        ordinal_loss, logits.to(device), labels=labels, reduction="none", backend=backend
    )
    assert value.tolist() == pytest.approx([0, INF, math.log(2)])
    assert gradient.flatten(1).tolist() == [[0, 0, 0, 0], [0, 0, -2, 2], [1.5, -1.5, 0, 0]]


def test_ordinal_modules_match_functions_with_weights(device):
    weights = {"task_weights": torch.rand(3), "class_weights": torch.rand(4), "cost": torch.rand(4, 4)}
    logits, labels, sample_weights = torch.randn(3, 3), torch.tensor([0, 3, 1]), torch.rand(3)
    for module, function in ((OrdinalLoss, ordinal_loss), (CornLoss, corn_loss)):
        actual = module(**weights, ignore_index=1).to(device)(
            logits.to(device), labels.to(device), sample_weights.to(device)
        )
        torch.testing.assert_close(
            actual.cpu(), function(logits, labels, **weights, sample_weights=sample_weights, ignore_index=1)
        )


@parametrize_backend
@parametrize_loss
@pytest.mark.parametrize("rank", [5, -1, 2**32 + 1])
def test_ordinal_losses_out_of_range_rank_raises(rank, loss, backend):
    with pytest.raises(ValueError, match=rf"labels\[1\] is {rank}, but labels must be ranks from 0 to 4"):
        loss(torch.zeros(2, 4), torch.tensor([4, rank]), class_weights=torch.ones(5), backend=backend)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"logits": torch.zeros(2)}, ValueError, r"logits must be \[N, K-1\]"),
        ({"logits": torch.zeros(2, 3, 3)}, ValueError, r"got \[2, 3, 3\]"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "K >= 2"),
        ({"labels": torch.zeros(2)}, TypeError, "labels has dtype torch.float32"),
        ({"labels": torch.zeros(2, 3).long()}, ValueError, "one rank for each row"),
        ({"labels": torch.zeros(2, device="meta").long()}, ValueError, "labels is on meta"),
        ({"task_weights": torch.ones(4)}, ValueError, r"task_weights must be \[K-1\] = \[3\]"),
        ({"sample_weights": torch.ones(3)}, ValueError, r"sample_weights must be \[N\]"),
        ({"class_weights": torch.ones(3)}, ValueError, r"class_weights must be \[K\] = \[4\]"),
        ({"cost": torch.ones(3, 3)}, ValueError, r"cost must be \[K, K\]"),
        ({"cost": [[0]]}, TypeError, "cost must be a tensor"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
    ],
)
def test_ordinal_loss_invalid_arguments_raise(overrides, error, message):
    with pytest.raises(error, match=message):
        ordinal_loss(**{"logits": torch.zeros(2, 3), "labels": torch.zeros(2).long()} | overrides)


@pytest.mark.parametrize("task_count", [4, 40])
def test_ordinal_loss_compares_large_ignore_index_exactly(task_count):
    logits, labels = torch.zeros(2, task_count), torch.tensor([0, 2**40])
    assert ordinal_loss(logits, labels, ignore_index=2**40) == ordinal_loss(logits[:1], labels[:1])
    with pytest.raises(ValueError, match=r"labels\[1\]"):
        ordinal_loss(logits, labels, ignore_index=2**40 + 1)
