"""The `Circle` margin against its formula in float64."""

import pytest
import torch
import torch.nn.functional as F

import fastloss
from tests.heads import ALL_BACKENDS, FUSED_BACKENDS, assert_close, compute_results, copy_head, make_batch


def compute_expected(head, embeddings, labels, is_sampled):
    x, weight = (tensor.detach().double().requires_grad_() for tensor in (embeddings, head.weight))
    c, m = (F.normalize(x) @ F.normalize(weight).T).unflatten(1, (head.num_classes, -1)).amax(2), head.margin.m
    positive, negative = (1 + m - c.detach()).clamp_min(0) * (c - 1 + m), (c.detach() + m).clamp_min(0) * (c - m)
    logits = head.scale * torch.where(F.one_hot(labels, head.num_classes).bool(), positive, negative)
    loss = F.cross_entropy(
        logits[:, is_sampled], (is_sampled.cumsum(0) - 1)[labels], label_smoothing=head.label_smoothing
    )
    return [loss.detach(), *torch.autograd.grad(loss, [x, weight])]


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(
    ("m", "options"),
    [
        (0.25, {}),
        (0.4, {"scale": 256, "sub_centers": 2}),
        (0.1, {"scale": 4, "label_smoothing": 0.1}),
        (1, {"scale": 4, "sample_rate": 0.3}),  # at this margin, every sampled class has a gradient
    ],
    ids=str,
)
def test_loss_and_gradients_match_formula(backend, device, m, options):
    head = fastloss.MarginSoftmaxLoss(70, 24, margin=fastloss.Circle(m), backend=backend, device=device, **options)
    batch = make_batch(head, 17)
    actual = compute_results(head, *batch)
    is_sampled = actual[2].any(1) if "sample_rate" in options else torch.ones(70, dtype=torch.bool, device=device)
    assert_close(actual, compute_expected(head, *batch, is_sampled))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_repface_with_mixed_labels_matches_reference(backend, device):
    options = {"correction_start": 0, "protect_classes": False, "tau": 0.1, "backend": backend, "device": device}
    head = fastloss.RepFaceLoss(40, 24, margin=fastloss.Circle(), **options)
    head.progress.fill_(1)
    reference, (embeddings, labels) = copy_head(head), make_batch(head, 12)
    embeddings[0], labels[0] = head.weight.detach()[7] + 0.3 * head.weight.detach()[9], 8
    label_pairs, label_weights = torch.stack([labels, labels.flip(0)], 1), torch.eye(2, device=device)[[0] * 12]
    label_weights[6:] = label_weights.new_tensor([0.7, 0.3])
    expected = compute_results(reference, embeddings.double(), label_pairs, label_weights=label_weights)
    assert_close(compute_results(head, embeddings, label_pairs, label_weights=label_weights), expected)
    assert head.stats.category[0] == 2


def test_head_rejects_mining_and_learned_scale():
    with pytest.raises(ValueError, match="mining must be None"):
        fastloss.MarginSoftmaxLoss(10, 4, margin=fastloss.Circle(), mining=fastloss.InterTopK())
    head = fastloss.MarginSoftmaxLoss(10, 4, margin=fastloss.Circle(), scale=torch.nn.Parameter(torch.tensor(30.0)))
    with pytest.raises(ValueError, match="learned scale"):
        head(*make_batch(head, 3))
