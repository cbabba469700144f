"""The margins and the mining match their published formulas, and pytorch-metric-learning."""

import math
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F

import fastloss
from tests.heads import ALL_BACKENDS, MARGINS, assert_close, compute_results, copy_head, make_batch


def apply_arcface(cosine, m):
    return torch.where(cosine.acos() + m <= math.pi, (cosine.acos() + m).cos(), cosine - m * math.sin(m))


def apply_sphereface(cosine, norms):
    k = (2 * cosine.acos() / math.pi).floor().detach()
    return (-1) ** k * (2 * cosine.acos()).cos() - 2 * k


def apply_adaface(cosine, norms):
    clipped = norms.detach().clamp(0.001, 100)
    mean, std = 0.99 * 20 + 0.01 * clipped.mean(), 0.99 * 100 + 0.01 * clipped.std()
    quality = (0.333 * (clipped - mean) / (std + 0.001)).clamp(-1, 1)
    return (cosine.acos() - 0.4 * quality).clamp(0.001, math.pi - 0.001).cos() - 0.4 * (1 + quality)


def apply_magface(cosine, norms):
    return torch.where(cosine > 0, (cosine.acos() + 0.45 + 0.35 * (norms.clamp(10, 110) - 10) / 100).cos(), cosine)


FORMULAS = {
    "arc": lambda cosine, norms: apply_arcface(cosine, 0.5),
    "cos": lambda cosine, norms: cosine - 0.35,
    "combined": lambda cosine, norms: apply_arcface(cosine, 0.3) - 0.2,
    "sphere": apply_sphereface,
    "ada": apply_adaface,
    "mag": apply_magface,
}


def compute_expected(head, embeddings, labels, margin="arc", transform_negatives=None, **options):
    """Returns the loss and both gradients from `F.cross_entropy`, which receives `options`."""
    embeddings = embeddings.detach().requires_grad_()
    cosines = (F.normalize(embeddings) @ F.normalize(head.weight).T).unflatten(1, (head.num_classes, -1)).amax(2)
    norms = embeddings.norm(dim=1, keepdim=True)
    target = FORMULAS[margin](cosines.gather(1, labels[:, None]), norms)
    negatives = cosines if transform_negatives is None else transform_negatives(cosines, target)
    loss = F.cross_entropy(64 * negatives.scatter(1, labels[:, None], target), labels, **options)
    if margin == "mag":
        loss = loss + 35 * (1 / norms.clamp(10, 110) + norms.clamp(10, 110) / 110**2).mean()
    return [loss, *torch.autograd.grad(loss, [embeddings, head.weight])]


def make_head_and_batch(**options):
    """The first four samples have theta > pi - m, where ArcFace switches to its linear branch."""
    head = fastloss.MarginSoftmaxLoss(30, 16, backend="reference", dtype=torch.float64, **options)
    embeddings, labels = make_batch(head, 40)
    embeddings[:4] = -head.weight.detach()[labels[:4] * head.sub_centers] + 0.002 * torch.randn(4, 16)
    return head, embeddings.double(), labels


@pytest.mark.parametrize("name", FORMULAS)
def test_margin_matches_formula(name):
    head, *batch = make_head_and_batch(margin=MARGINS[name]())
    assert_close(compute_results(head, *batch), compute_expected(head, *batch, name), 1e-6 if name == "ada" else 1e-12)


def test_mv_softmax_with_interclass_threshold_sub_centers_and_smoothing():
    def transform_negatives(cosines, target):
        return torch.where(cosines > target, 1.2 * cosines + 0.2, cosines) * (cosines <= 0.5)

    head, *batch = make_head_and_batch(
        mining=fastloss.MVSoftmax(1.2), sub_centers=3, label_smoothing=0.1, interclass_threshold=0.5
    )
    expected = compute_expected(head, *batch, transform_negatives=transform_negatives, label_smoothing=0.1)
    assert_close(compute_results(head, *batch), expected, 1e-12)


def test_curricular_face_matches_formula():
    head, *batch = make_head_and_batch(mining=fastloss.CurricularFace())
    head.mining.t.fill_(0.3)
    actual = compute_results(head, *batch)
    t = 0.99 * 0.3 + 0.01 * head.stats.target_cosine.mean()

    def transform_negatives(cosines, target):
        return torch.where(cosines > target, cosines * (t + cosines), cosines)

    assert_close(actual, compute_expected(head, *batch, transform_negatives=transform_negatives), 1e-6)


def test_elastic_face_draws_normal_margins_only_in_training():
    head = fastloss.MarginSoftmaxLoss(2, 2, margin=fastloss.ElasticFace(0.5, 0.05), reduction="none", scale=1000.0)
    head.weight.data = torch.eye(2)
    batch = torch.tensor([[0.0, 1.0]]).expand(20_000, 2), torch.zeros(20_000, dtype=torch.long)
    first_margins, second_margins, eval_margins = (
        (head.train(is_training)(*batch) / 1000 - 1).asin() for is_training in (True, True, False)
    )
    assert (first_margins.mean().item(), first_margins.std().item()) == pytest.approx((0.5, 0.05), abs=0.002)
    assert ((first_margins - 0.5).abs() > 0.098).float().mean().item() == pytest.approx(0.05, abs=0.006)
    assert torch.corrcoef(torch.stack([first_margins, second_margins]))[0, 1].abs() < 0.03
    torch.testing.assert_close(eval_margins, torch.full_like(eval_margins, 0.5))


def test_adaface_with_batch_size_one():
    head, embeddings, labels = make_head_and_batch(margin=fastloss.AdaFace())
    assert head(embeddings[5:6], labels[5:6]).isfinite()
    assert head.margin.std == 100
    assert head.margin.mean.item() == pytest.approx(19.8 + 0.01 * embeddings[5].norm().item())


@pytest.mark.parametrize("mining", [None, fastloss.MVSoftmax()], ids=["no_mining", "mv_softmax"])
def test_adaface_triton_kernels_clamp_angle_and_update_averages(device, mining):
    options = {"margin": fastloss.AdaFace(0.6, 2.0), "scale": 4, "mining": mining, "reduction": "none"}
    head = fastloss.MarginSoftmaxLoss(3, 4, backend="triton", device=device, **options)
    head.weight.data.copy_(torch.eye(3, 4))
    head.margin.std.fill_(10)
    angles, norms = torch.cartesian_prod(torch.tensor([0.1, 0.7, 1.5, 2.5, 3.05]), torch.tensor([1, 19, 23, 500.0])).T
    embeddings = (norms * torch.stack([angles.cos(), 0.8 * angles.sin(), 0.6 * angles.sin(), 0 * angles])).T.to(device)
    reference, labels = copy_head(head), torch.tensor([-100] + [0] * 19, device=device)
    for batch_size in (20, 2, 1):
        batch = embeddings[:batch_size], labels[:batch_size]
        assert_close(compute_results(head, *batch), compute_results(reference, batch[0].double(), batch[1]))
        torch.testing.assert_close(head.margin.state_dict(), reference.margin.state_dict())


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("name", ["ArcFaceLoss", "CosFaceLoss", "SubCenterArcFaceLoss"])
def test_forward_matches_pytorch_metric_learning(backend, device, name):
    pml_losses = pytest.importorskip("pytorch_metric_learning.losses")
    if version("pytorch-metric-learning").startswith("2."):
        pytest.skip("needs pytorch-metric-learning 3, which needs PyTorch 2.14")
    margin, pml_margin = (fastloss.CosFace(), 0.35) if name == "CosFaceLoss" else (fastloss.ArcFace(), 0.5)
    options = {"sub_centers": 3} if name.startswith("Sub") else {}
    head = fastloss.MarginSoftmaxLoss(30, 24, margin=margin, backend=backend, device=device, **options)
    pml_head = getattr(pml_losses, name)(num_classes=30, embedding_size=24, margin=pml_margin, scale=64, **options)
    pml_head.weight.data = head.weight.detach().double()
    embeddings, labels = make_batch(head, 12)
    assert_close(compute_results(head, embeddings, labels), compute_results(pml_head, embeddings.double(), labels))


def test_reference_backend_passes_gradgradcheck():
    embeddings, weight = (torch.randn(row_count, 4, dtype=torch.float64, requires_grad=True) for row_count in (3, 5))

    def compute_loss(*inputs):
        return fastloss.margin_softmax_loss(*inputs, torch.tensor([0, 4, -100]), scale=4.0, backend="reference")

    assert torch.autograd.gradgradcheck(compute_loss, (embeddings, weight))
