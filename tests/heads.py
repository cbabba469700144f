"""Builds heads and batches, and compares results within the documented tolerances."""

import contextlib
import copy

import torch
import torch.nn.functional as F

import fastloss
from fastloss.nn.margins import MarginRows

FUSED_BACKENDS = ["chunked", "triton"] if torch.cuda.is_available() else ["native", "chunked", "triton"]
ALL_BACKENDS = [*FUSED_BACKENDS, "reference"]
HALF_DTYPES = (torch.float16, torch.bfloat16)


class SigmoidMargin(fastloss.Margin):
    """A user-defined margin, which has no kernel."""

    def forward(self, cosine):
        return cosine - 0.3 * torch.sigmoid(3 * cosine)


MARGINS = {
    "arc": fastloss.ArcFace,
    "cos": fastloss.CosFace,
    "combined": lambda: fastloss.CombinedMargin(0.3, 0.2),
    "sphere": lambda: fastloss.SphereFace(2),
    "ada": fastloss.AdaFace,
    "mag": fastloss.MagFace,
    "elastic": fastloss.ElasticFace,
    "own": SigmoidMargin,
}
MINING = {None: lambda: None, "mv": fastloss.MVSoftmax, "curricular": fastloss.CurricularFace}


@contextlib.contextmanager
def use_num_threads(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def make_batch(head, batch_size, wrong=0.3):
    """Returns embeddings at various angles to their centers, and labels that are random with probability `wrong`."""
    weight = head.weight.detach().float().cpu()
    center_indices = torch.randint(len(weight), (batch_size,))
    noise = torch.randn(batch_size, weight.shape[1]) / weight.shape[1] ** 0.5
    centers = F.normalize(weight[center_indices], dim=1)
    embeddings = (centers + noise * (0.5 + 2 * torch.rand(batch_size, 1))) * (1 + 30 * torch.rand(batch_size, 1))
    is_random = torch.rand(batch_size) < wrong
    labels = torch.where(is_random, torch.randint(head.num_classes, (batch_size,)), center_indices // head.sub_centers)
    return embeddings.to(head.weight.device), labels.to(head.weight.device)


def plant_repface_cases(head, embeddings, labels, rows):
    """Overwrites four `rows` of the batch with one sample of each kind that RepFace distinguishes.

    In order: clean, opposite to its label's center, slightly nearer to another class, and close to another class's
    center. The centers of classes 1 to 4 must be orthogonal.
    """
    centers = F.normalize(head.weight.detach()[:: head.sub_centers][1:5].float())
    coefficients = centers.new_tensor([[9, 3, 0, 1], [0, -9, 1, 3], [1, 0, 8, 9], [9, 3, 0, 1]])
    embeddings[rows], labels[rows] = coefficients @ centers, torch.arange(1, 5, device=centers.device)


def spread_centers(head):
    """Moves the centers close to the positive coordinate axes, and any further centers close to the negative ones."""
    axes = torch.eye(head.embedding_size, device=head.weight.device)
    head.weight.data.mul_(0.05).add_(torch.cat([axes, -axes])[: len(head.weight)], alpha=0.05)
    return head


def copy_head(head, backend="reference", dtype=torch.float64):
    """Returns a copy of `head` and its state, with another `backend` and `dtype`."""
    head_copy = copy.deepcopy(head).to(dtype)
    head_copy.backend = backend
    if dtype == torch.float64:
        head_copy.compute_dtype = None
    return head_copy


def compute_results(head, embeddings, labels, weights=None, **kwargs):
    """Returns [loss, gradient of `embeddings`, gradient of `head.weight`]. `weights` multiplies the loss."""
    embeddings = embeddings.detach().requires_grad_()
    loss = head(embeddings, labels, **kwargs)
    total = loss.sum() if weights is None else (loss * weights.to(loss.dtype)).sum()
    return [loss.detach(), *torch.autograd.grad(total, [embeddings, head.weight])]


def compute_relative_error(actual, expected):
    """The lower bound on the denominator allows for float64 rounding errors where `expected` is zero."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-8)).item()


def assert_close(actual, expected, tolerance=1e-4):
    """Compares lists in the order of `compute_results`, by the relative error of each tensor."""
    names = "loss", "embeddings' gradient", "weight's gradient"
    for name, actual_value, expected_value in zip(names, actual, expected, strict=False):
        assert actual_value.shape == expected_value.shape, name
        error = compute_relative_error(actual_value, expected_value)
        assert error <= tolerance, f"{name}: relative error {error:.3g}"


def assert_same_state(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(actual[name], value, rtol=0, atol=tolerance, check_dtype=False, msg=name)


def copy_state(head):
    return copy.deepcopy(head.state_dict())


def ignore_near_thresholds(head, embeddings, labels, gap):
    """Returns `labels` with `ignore_index` for each sample whose loss is too sensitive to rounding.

    Such a sample has a cosine within `gap` of its mining threshold, of `interclass_threshold`, or of a tie between
    sub-centers.
    """
    reference = copy_head(head)
    x_normalized, centers = (F.normalize(tensor.detach().double()) for tensor in (embeddings, reference.weight))
    center_cosines = (x_normalized @ centers.T).unflatten(1, (head.num_classes, -1))
    cosines = center_cosines.amax(2)
    target_cosine = cosines.gather(1, labels.clamp_min(0)[:, None])[:, 0]
    affects_loss = cosines > cosines.amax(1, keepdim=True) - 12 / head.scale
    is_sensitive = target_cosine.abs() > 0.999  # the derivative of ArcFace's sin(theta) is unbounded there
    if head.mining is not None and type(head.margin).observe_batch is fastloss.Margin.observe_batch:
        threshold = reference.margin.target(target_cosine, MarginRows(labels, embeddings.double().norm(dim=1), None))
        is_sensitive |= (((cosines - threshold[:, None]).abs() < gap) & affects_loss).any(1)
    if head.interclass_threshold is not None:
        is_sensitive |= ((cosines - head.interclass_threshold).abs() < gap).any(1)
    if head.sub_centers > 1:
        top_two = center_cosines.topk(2).values
        is_sensitive |= ((top_two[..., 0] - top_two[..., 1] < gap) & affects_loss).any(1)
    return labels.masked_fill(is_sensitive, head.ignore_index)
