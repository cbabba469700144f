"""Per-class margins, loss weights, mixed labels, `InterTopK` and a learned scale match a dense float64 formula."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fastloss
from fastloss.ops.margin_softmax import chunked
from tests.heads import (
    ALL_BACKENDS,
    assert_close,
    assert_same_state,
    compute_relative_error,
    compute_results,
    copy_head,
    copy_state,
    make_batch,
)
from tests.ranks import run_ranks

NUM_CLASSES, BATCH_SIZE = 37, 7


def draw_per_class(low, high):
    return low + (high - low) * torch.rand(NUM_CLASSES)


def compute_expected(head, embeddings, labels, is_sampled=None, sample_weights=None, label_weights=None):
    """Returns the loss, and the gradients of the embeddings, the weight and the scale.

    It calls `F.cross_entropy` once for each column of `labels`, over the classes in the mask `is_sampled`.
    """
    if is_sampled is None:
        is_sampled = torch.ones(NUM_CLASSES, dtype=torch.bool, device=embeddings.device)
    x, weight = (tensor.detach().double().requires_grad_() for tensor in (embeddings, head.weight))
    scale = torch.as_tensor(head.scale, dtype=torch.float64).detach().requires_grad_()
    cosines = (F.normalize(x) @ F.normalize(weight).T).unflatten(1, (NUM_CLASSES, -1)).amax(2)[:, is_sampled]
    theta, sampled_indices = cosines.acos(), (is_sampled.cumsum(0) - 1).clamp_min(0)
    class_weights = (
        torch.ones_like(cosines[0]) if head.class_weights is None else head.class_weights.double()[is_sampled]
    )
    m = torch.as_tensor(head.margin.m).to(cosines).expand(NUM_CLASSES)[is_sampled]
    if isinstance(head.margin, fastloss.CosFace):
        targets = cosines - m
    else:
        targets = torch.where(theta < math.pi - m, (theta + m).cos(), cosines - m * m.sin())
    labels, losses, normalizers = labels.view(len(cosines), -1), 0, 0
    label_weights = torch.ones_like(cosines[:, :1]) if label_weights is None else label_weights.double()
    label_weights = label_weights * (labels >= 0)
    for label, label_weight in zip(sampled_indices[labels.clamp_min(0)].T, label_weights.T, strict=True):
        is_label, negatives = F.one_hot(label, cosines.shape[1]).bool(), cosines
        if isinstance(head.mining, fastloss.MVSoftmax):
            negatives = torch.where(cosines > targets[is_label][:, None], 1.1 * cosines + 0.1, cosines)
        if isinstance(head.mining, fastloss.InterTopK):
            kth_cosine = cosines.masked_fill(is_label, -2).topk(min(head.mining.k, cosines.shape[1] - 1)).values[:, -1:]
            negatives = torch.where(cosines >= kth_cosine, (theta - head.mining.m).cos(), cosines)
        negatives = negatives.masked_fill(cosines > (head.interclass_threshold or 2), 0)
        logits = scale * torch.where(is_label, targets, negatives)
        options = {"weight": class_weights, "label_smoothing": head.label_smoothing, "reduction": "none"}
        losses = losses + label_weight * F.cross_entropy(logits, label, **options)
        normalizers = normalizers + label_weight / label_weights.sum(1).clamp_min(1e-30) * class_weights[label]
    losses = losses if sample_weights is None else losses * sample_weights
    loss = {"mean": losses.sum() / normalizers.sum(), "sum": losses.sum(), "none": losses}[head.reduction]
    return [loss.detach(), *torch.autograd.grad(loss.sum(), [x, weight, scale])]


def make_learned_scale():
    return torch.nn.Parameter(torch.tensor(9.0))


CASES = {  # (a factory of the head's options, the number of labels per sample or 0 for a call without label_weights)
    "class_margins": (lambda: {"margin": fastloss.ArcFace(draw_per_class(0, 0.6)), "mining": fastloss.MVSoftmax()}, 0),
    "class_weights": (
        lambda: {"margin": fastloss.CosFace(draw_per_class(0, 0.4)), "class_weights": draw_per_class(0, 3)},
        0,
    ),
    "class_weights_smoothing": (
        lambda: {"class_weights": draw_per_class(0, 3), "label_smoothing": 0.1, "sub_centers": 2},
        2,
    ),
    "mixup": (lambda: {"margin": fastloss.ArcFace(draw_per_class(0, 0.6)), "class_weights": draw_per_class(1, 3)}, 2),
    "mixup_smoothing": (lambda: {"label_smoothing": 0.1, "reduction": "none"}, 4),
    "mixup_sub_centers": (lambda: {"label_smoothing": 0.1, "sub_centers": 2, "reduction": "sum"}, 2),
    "mixup_mining": (lambda: {"mining": fastloss.MVSoftmax()}, 2),
    "inter_top5": (lambda: {"mining": fastloss.InterTopK(5, 0.1), "sub_centers": 2}, 0),
    "inter_top32_mixup": (
        lambda: {"mining": fastloss.InterTopK(32, 0.2), "label_smoothing": 0.1, "interclass_threshold": 0.4},
        2,
    ),
    "learned_scale": (
        lambda: {"scale": make_learned_scale(), "mining": fastloss.InterTopK(2), "interclass_threshold": 0.4},
        0,
    ),
    "learned_scale_mixup": (lambda: {"scale": make_learned_scale()}, 2),
}
# Triton's interpreter is slow, so there each case runs with one sample_rate: 1 for these cases, and 0.6 for the others.
UNSAMPLED_TRITON_CASES = {"mixup_sub_centers", "mixup_mining", "inter_top32_mixup", "learned_scale"}


def make_weighted_batch(head, num_labels):
    """Returns embeddings, labels and keyword arguments. Sample 3 is ignored.

    With several labels, sample 0 has one label twice, the second label of sample 1 is its nearest class, and sample 2
    has one ignored label.
    """
    embeddings, labels = make_batch(head, BATCH_SIZE)
    kwargs = (
        {"sample_weights": torch.rand(BATCH_SIZE).to(embeddings)}
        if num_labels or head.class_weights is not None
        else {}
    )
    if num_labels:
        labels = torch.cat([labels[:, None], torch.randint(NUM_CLASSES, (BATCH_SIZE, num_labels - 1)).to(labels)], 1)
        labels[0, 1], labels[2, 0] = labels[0, 0], -100
        labels[1, :2] = copy_head(head).predict(embeddings[1:2].double(), 2)[1][0].flip(0)
        kwargs["label_weights"] = torch.rand(BATCH_SIZE, num_labels).to(embeddings).sort(descending=True).values
    labels[3] = -100
    return embeddings, labels, kwargs


def get_sampled_class_mask(head, embeddings, labels, kwargs):
    """Returns the classes that the next call will sample: with a small scale, exactly those have a nonzero gradient."""
    head_copy = copy_head(head)
    head_copy.scale, head_copy.interclass_threshold = 1.0, None
    weight_grad = compute_results(head_copy, embeddings.double(), labels, **kwargs)[2]
    return weight_grad.any(1).view(-1, head.sub_centers).any(1)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_forward_matches_formula(backend, device, case):
    make_options, num_labels = CASES[case]
    sample_rates = [1.0, 0.6]
    if backend == "triton":
        sample_rates = [1.0 if case in UNSAMPLED_TRITON_CASES else 0.6]
    for sample_rate in sample_rates:
        options = {"scale": 20.0, "sample_rate": sample_rate} | make_options()
        head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, **options, backend=backend, device=device)
        embeddings, labels, kwargs = make_weighted_batch(head, num_labels)
        is_sampled = get_sampled_class_mask(head, embeddings, labels, kwargs)
        expected = compute_expected(head, embeddings, labels, is_sampled, **kwargs)
        (loss := head(embeddings.requires_grad_(), labels, **kwargs)).sum().backward()
        assert_close([loss, embeddings.grad, head.weight.grad], expected)
        assert head.learned_scale is None or compute_relative_error(head.scale.grad, expected[3]) < 1e-4


def test_sharded_forward_matches_formula():
    def run_rank():
        for make_options, num_labels in CASES.values():
            options = {"scale": 20.0} | make_options()
            unsharded_head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, **copy.deepcopy(options))
            head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, **options, process_group=dist.group.WORLD)
            local_centers = slice(head.shard.start * head.sub_centers, head.shard.stop * head.sub_centers)
            head.weight.data.copy_(unsharded_head.weight[local_centers])
            embeddings, labels, kwargs = make_weighted_batch(unsharded_head, num_labels)
            loss, embeddings_grad, weight_grad, scale_grad = compute_expected(
                unsharded_head, embeddings, labels, **kwargs
            )
            local_rows = [slice(0, 0), slice(0, 5), slice(5, BATCH_SIZE)][dist.get_rank()]
            embeddings = embeddings[local_rows].requires_grad_()
            actual = head(embeddings, labels[local_rows], **{name: value[local_rows] for name, value in kwargs.items()})
            actual.sum().backward()
            expected = [
                loss[local_rows] if loss.ndim else loss,
                3 * embeddings_grad[local_rows],
                weight_grad[local_centers],
            ]
            assert_close([actual, embeddings.grad, head.weight.grad], expected)
            assert head.learned_scale is None or compute_relative_error(head.scale.grad, scale_grad) < 1e-4

    run_ranks(3, run_rank)


@pytest.mark.parametrize("case", ["mixup", "inter_top5", "learned_scale_mixup"])
def test_compile_with_fused_optimizer_matches_formula(device, case):
    torch.compiler.reset()
    make_options, num_labels = CASES[case]
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, **make_options(), device=device)
    (embeddings, labels, kwargs), _optimizer = make_weighted_batch(head, num_labels), fastloss.optim.SGD(head, 0.1)
    expected = compute_expected(head, embeddings, labels, **kwargs)
    compiled_head = torch.compile(head, fullgraph=True, backend="aot_eager")
    assert_close(compute_results(compiled_head, embeddings, labels, **kwargs), expected)


def test_two_labels_use_one_forward_pass(monkeypatch):
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, backend="chunked")
    monkeypatch.setattr(chunked, "compute_forward", spy := mock.Mock(wraps=chunked.compute_forward))
    embeddings, labels, kwargs = make_weighted_batch(head, 2)
    head(embeddings, labels, **kwargs)
    assert spy.call_count == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", ["mixup", "inter_top5"])
def test_half_precision_error_is_within_twice_dense_error(device, dtype, case):
    make_options, num_labels = CASES[case]
    head = fastloss.MarginSoftmaxLoss(
        NUM_CLASSES, 64, **make_options() | {"sub_centers": 1}, compute_dtype=dtype, device=device
    )
    batches = [make_weighted_batch(head, num_labels) for _ in range(20)]
    embeddings, labels = (torch.cat([batch[index] for batch in batches]) for index in (0, 1))
    kwargs = {name: torch.cat([batch[2][name] for batch in batches]) for name in batches[0][2]}
    expected = compute_expected(head, embeddings, labels, **kwargs)
    actual = compute_results(head, embeddings, labels, **kwargs)
    dense = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels, **kwargs)
    for actual_value, dense_value, expected_value in zip(actual, dense, expected[:3], strict=True):
        tolerance = 2 * compute_relative_error(dense_value, expected_value) + torch.finfo(dtype).eps
        assert compute_relative_error(actual_value, expected_value) <= tolerance


def test_functional_matches_module_with_label_weights(device):
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, **(options := CASES["mixup"][0]()), device=device)
    embeddings, labels, kwargs = make_weighted_batch(head, 2)
    actual = fastloss.margin_softmax_loss(embeddings, head.weight, labels, **options, **kwargs)
    assert torch.equal(actual, head(embeddings, labels, **kwargs))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("mining", [fastloss.MVSoftmax(), fastloss.InterTopK(3, 0.2)], ids=["mv_softmax", "inter_top3"])
def test_repface_relabels_with_per_class_margin_and_skips_mixed_samples(backend, device, mining):
    margins = torch.tensor([0.0, 0.1, 0.2, 0.3, 0.4])
    options = {"margin": fastloss.CosFace(margins), "mining": copy.deepcopy(mining), "scale": 8.0, "reduction": "none"}
    repface_options = {"adaptive": False, "correction_start": 0, "protect_classes": False, "num_samples": 9}
    head = fastloss.RepFaceLoss(5, 5, **options, **repface_options, backend=backend, device=device)
    reference = fastloss.MarginSoftmaxLoss(5, 5, **copy.deepcopy(options), device=device)
    head.weight.data = reference.weight.data = torch.eye(5, device=device)
    embeddings = F.normalize(torch.tensor([[0.1, 0.3, -0.3, 0.9, -0.5]] * 2, device=device))
    labels = torch.tensor([[1, 2], [1, 2]], device=device)
    label_weights = torch.tensor([[1, 0], [0.7, 0.3]], device=device)
    losses = head(embeddings, labels, label_weights=label_weights, indices=torch.tensor([4, 5]))
    assert head.stats.category.tolist() == [2, 0]
    assert head.suspects(-2).indices.tolist() == [4]
    torch.testing.assert_close(losses[1], reference(embeddings, labels, label_weights=label_weights)[1])

    # Sample 0 is relabeled from class 1, whose margin is 0.1, to class 3, whose margin is 0.3.
    cosines = embeddings[0]  # the centers are the coordinate axes
    relabel_fraction = torch.sigmoid(10 * (cosines[3] - cosines[1]))
    negatives = torch.where(cosines > cosines[1] - 0.1, 1.1 * cosines + 0.1, cosines)
    if isinstance(mining, fastloss.InterTopK):
        is_top_negative = torch.tensor([True, False, True, True, False], device=device)
        negatives = torch.where(is_top_negative, (cosines.acos() - 0.2).cos(), cosines)
    logits = negatives.clone()
    logits[1] = (1 - relabel_fraction) * (cosines[1] - 0.1) + relabel_fraction * negatives[1]
    logits[3] = relabel_fraction * (cosines[3] - 0.3) + (1 - relabel_fraction) * negatives[3]
    expected = (8 * logits).logsumexp(0) - 8 * ((1 - relabel_fraction) * logits[1] + relabel_fraction * logits[3])
    torch.testing.assert_close(losses[0], expected)


def test_custom_margin_receives_class_indices(device):
    class PerClassMargin(fastloss.Margin):
        def target(self, cosine, rows):
            return cosine - 0.01 * rows.classes

    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, 16, margin=PerClassMargin(), device=device)
    reference, batch = copy_head(head, "auto", torch.float32), make_batch(head, BATCH_SIZE)
    reference.margin = fastloss.CosFace(0.01 * torch.arange(NUM_CLASSES))
    torch.testing.assert_close(head(*batch), reference(*batch))


def test_per_class_values_are_saved_and_survive_reset():
    def build_head(**options):
        return fastloss.MarginSoftmaxLoss(
            NUM_CLASSES,
            16,
            margin=fastloss.ArcFace(draw_per_class(0, 1)),
            class_weights=draw_per_class(0, 1),
            **options,
        )

    head, loaded_head, meta_head = build_head(), build_head().bfloat16(), build_head(device="meta")
    loaded_head.load_state_dict(head.state_dict())
    loaded_head.reset_parameters()
    loaded_head.load_state_dict({"weight": head.weight})
    torch.testing.assert_close(
        (loaded_head.margin.m, loaded_head.class_weights), (head.margin.m, head.class_weights), rtol=0, atol=0
    )
    meta_head.to_empty(device="cpu").reset_parameters()
    assert meta_head.class_weights.std() > 0.1
    assert meta_head.margin.m.std() > 0.1
    head.margin.m, head.class_weights = 0.3, None
    assert list(head.state_dict()) == ["weight", "seed", "calls"]


LABELS, WEIGHTS = torch.zeros(2, 2, dtype=torch.int64), torch.ones(2, 2)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda head, x: setattr(head.margin, "m", torch.ones(3)), r"m must have shape \[37\]"),
        (lambda head, x: setattr(head.margin, "m", draw_per_class(-1, -0.5)), r"m\[0\] is -"),
        (lambda head, x: setattr(head, "margin", fastloss.CosFace(torch.zeros(36))), r"shape \[37\]"),
        (lambda head, x: fastloss.ArcFace(torch.zeros(2, 2)), "shape"),
        (lambda head, x: fastloss.ArcFace(torch.zeros(3, requires_grad=True)), "not learned"),
        (
            lambda head, x: setattr(head, "class_weights", draw_per_class(0, 1) * torch.nan),
            r"class_weights\[0\] is nan",
        ),
        (lambda head, x: setattr(head, "class_weights", "balanced"), "must be a tensor"),
        (lambda head, x: head(x, LABELS[0], sample_weights=-WEIGHTS[0]), "not negative"),
        (lambda head, x: head(x, LABELS[0], sample_weights=WEIGHTS), r"sample_weights must have shape \[2\]"),
        (lambda head, x: head(x, LABELS), r"labels must have shape \[2\]"),
        (lambda head, x: head(x, LABELS[0], label_weights=WEIGHTS), r"\[batch, K\]"),
        (lambda head, x: head(x, LABELS.repeat(1, 5), label_weights=WEIGHTS.repeat(1, 5)), "up to 8"),
        (lambda head, x: head(x, LABELS, label_weights=WEIGHTS * torch.inf), "finite"),
        (lambda head, x: head(x, LABELS + torch.tensor([0, 37]), label_weights=WEIGHTS), "is 37"),
        (lambda head, x: fastloss.RepFaceLoss(37, 16, scale=make_learned_scale())(x, LABELS[0]), "learned scale"),
        (lambda head, x: setattr(head, "scale", torch.ones(())), "nn.Parameter"),
    ],
)
def test_invalid_value_raises_and_keeps_state(invalid_call, message):
    head = fastloss.RepFaceLoss(
        NUM_CLASSES, 16, margin=fastloss.ArcFace(draw_per_class(0, 1)), class_weights=draw_per_class(0, 1)
    )
    initial_state = copy_state(head)
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(head, torch.randn(2, 16))
    assert_same_state(copy_state(head), initial_state)
