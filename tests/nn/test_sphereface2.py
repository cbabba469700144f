"""`SphereFace2Loss` against its formula in float64."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fastloss
from tests.heads import ALL_BACKENDS, FUSED_BACKENDS, compute_relative_error, make_batch
from tests.ranks import run_ranks


def build_head(device="cpu", backend="chunked", num_classes=131, **options):
    head = fastloss.SphereFace2Loss(num_classes, 24, backend=backend, device=device, **options)
    head.bias.data.fill_(1.5)
    return head


def compute_results(head, embeddings, labels, call=None, **options):
    embeddings = embeddings.detach().requires_grad_()
    loss = (head if call is None else call)(embeddings, labels, **options)
    return [loss.detach(), *torch.autograd.grad(loss.sum(), [embeddings, head.weight, head.bias])]


def compute_expected(head, embeddings, labels, weight=None, is_sampled=True):
    """The mean loss, and its gradients by the embeddings, the weight and the bias."""
    weight = head.weight if weight is None else weight
    inputs = x, weight, bias = [tensor.detach().double().requires_grad_() for tensor in (embeddings, weight, head.bias)]
    cosines = (F.normalize(x) @ F.normalize(weight).T).unflatten(1, (head.num_classes, -1)).amax(2)[labels >= 0]
    g, is_label = 2 * ((cosines + 1) / 2) ** head.margin.t - 1, F.one_hot(labels[labels >= 0], head.num_classes).bool()
    positive = -F.logsigmoid(head.scale * (g - head.margin.m) + bias) * head.positive_weight
    negative = -F.logsigmoid(-head.scale * (g + head.margin.m) - bias) * (1 - head.positive_weight)
    loss = torch.where(is_label, positive, negative * is_sampled).sum(1).mean()
    return [loss.detach(), *torch.autograd.grad(loss, inputs)]


def assert_close(actual, expected, tolerance=1e-4):
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"t": 2.5, "margin": 0.4, "scale": 8, "positive_weight": 0.9, "sub_centers": 3},
        {"t": 1, "sample_rate": 0.3, "scale": 4},
        {"num_classes": 2},
        {"num_classes": 200, "max_workspace": 2**18, "scale": 100},
    ],
    ids=str,
)
def test_loss_and_gradients_match_formula(backend, device, options):
    head = build_head(device, backend, **options)
    embeddings, labels = make_batch(head, 17)
    labels[3] = -100
    actual = compute_results(head, embeddings, labels)
    is_sampled = actual[2].any(1) if "sample_rate" in options else True
    assert is_sampled is True or is_sampled.sum() == 40
    assert_close(actual, compute_expected(head, embeddings, labels, is_sampled=is_sampled))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 3e-2)])
def test_loss_and_gradients_match_formula_in_half_precision(backend, device, dtype, tolerance):
    head = build_head(device, backend, 70, compute_dtype=dtype)
    batch = make_batch(head, 32)
    assert_close(compute_results(head, *batch), compute_expected(head, *batch), tolerance)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_loss_is_finite_at_opposite_center_and_propagates_nan(backend, device):
    head = build_head(device, backend, 20, t=1.5, reduction="none")
    embeddings, labels = -head.weight.detach()[:2], torch.tensor([0, 5], device=device)
    assert all(result.isfinite().all() for result in compute_results(head, embeddings, labels))
    head.weight.data[9, 0] = torch.nan
    assert head(embeddings, labels).isnan().all()


def test_mixed_labels_give_weighted_sum_of_losses(device):
    head = build_head(device)
    embeddings, labels = make_batch(head, 6)
    weights = torch.tensor([0.7, 0.3], device=device).expand(6, 2)
    actual = compute_results(head, embeddings, torch.stack([labels, labels.flip(0)], 1), label_weights=weights)
    parts = zip(
        compute_expected(head, embeddings, labels), compute_expected(head, embeddings, labels.flip(0)), strict=True
    )
    assert_close(actual, [0.7 * first + 0.3 * second for first, second in parts])


def test_compiled_head_follows_new_settings_without_recompiling(device):
    head = build_head(device, "auto")
    batch, compiled = make_batch(head, 6), torch.compile(head, fullgraph=True, backend="aot_eager")
    compute_results(head, *batch, compiled)
    head.margin, head.scale, head.positive_weight = 0.3, 16, 0.5
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compute_results(head, *batch, compiled), compute_expected(head, *batch))
    assert head.margin.m == 0.3


def test_sharded_head_sums_bias_gradient_over_shards():
    whole = build_head(num_classes=11, scale=4)
    embeddings, labels = make_batch(whole, 8)

    def run_rank():
        head = build_head(num_classes=11, scale=4, process_group=dist.group.WORLD)
        centers, rows = slice(head.shard.start, head.shard.stop), slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
        head.weight.data.copy_(whole.weight[centers])
        loss, grad_embeddings, grad_weight, grad_bias = compute_expected(head, embeddings, labels, whole.weight)
        expected = [loss, 2 * grad_embeddings[rows], grad_weight[centers], grad_bias]
        assert_close(compute_results(head, embeddings[rows], labels[rows]), expected)
        head.reduction = "none"
        assert_close(compute_results(head, embeddings[rows], labels[rows])[3:], [8 * grad_bias])

    run_ranks(2, run_rank)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_fused_optimizer_steps_only_if_bias_has_optimizer(backend, device):
    head = build_head(device, backend, 40)
    batch, optimizer, weight = make_batch(head, 5), fastloss.optim.SGD(head, 1e-3), head.weight.detach().clone()
    expected_gradient = compute_expected(head, *batch)[2]
    head(*batch).backward()
    with pytest.raises(RuntimeError, match=r"no optimizer holds head\.bias"):
        optimizer.step()
    bias_optimizer = torch.optim.SGD([head.bias], 0.1)
    optimizer.step()
    bias_optimizer.step()
    assert_close([(weight - head.weight) / 1e-3], [expected_gradient])


def test_bias_survives_pickle_checkpoint_and_meta_device(tmp_path):
    head = build_head(dtype=torch.bfloat16)
    assert head.bias.dtype == torch.float32
    torch.save(head, stream := io.BytesIO())
    assert b"fastloss.nn" not in stream.getvalue()
    batch = make_batch(head, 5)
    assert torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(*batch) == head(*batch)
    fastloss.checkpoint.save(tmp_path, head)
    other = fastloss.SphereFace2Loss(131, 24, device="meta").to_empty(device="cpu")
    fastloss.checkpoint.load_weight(tmp_path, other)
    assert other.bias == 0 and torch.equal(other.weight, head.weight.float())
    fastloss.checkpoint.load(tmp_path, other)
    assert other.bias == 1.5
    other.load_state_dict({"weight": head.weight, "bias": torch.full((1, 1), -2.0)})  # WeSpeaker's keys and shapes
    assert other.bias == -2
    other.reset_parameters()
    assert other.bias == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mining", fastloss.MVSoftmax()),
        ("label_smoothing", 0.1),
        ("interclass_threshold", 0.4),
        ("scale", torch.nn.Parameter(torch.tensor(30.0))),
        ("margin", fastloss.ArcFace()),
        ("t", 0.5),
        ("positive_weight", 1.5),
    ],
)
def test_constructor_rejects_invalid_option(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        fastloss.SphereFace2Loss(10, 4, **{name: value})
