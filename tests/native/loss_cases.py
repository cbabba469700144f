"""Random inputs for each loss at any shape, with every option enabled, and comparisons with the reference."""

import functools

import torch

import fastloss
from fastloss.rules import AtLeastOne, AtMost, AtMostOne, Excludes, Implies, Requires, Rules

LOSS_NAMES = ["lcp", "coral", "or-cnn", "corn"]
# Relative to each element: a few roundings of the arithmetic, or one of a 16-bit gradient.
RTOL = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-11 + 1e-5, torch.bfloat16: 2**-8 + 1e-5}


@functools.cache
def make_rules(num_attributes):
    rules = [AtLeastOne(range(num_attributes))]
    for k in range(0, num_attributes - 4, 5):
        rules += [AtMostOne([k, k + 1, k + 2]), Requires(k, [k + 3, f"~{k + 4}"]), Requires(k + 1, [k + 4])]
        rules += [Excludes(f"~{k + 3}", [k + 2]), AtMost(2, range(k, k + 5)), Implies([k, k + 2], [k + 4])]
    return Rules(num_attributes, rules)


def make_loss_case(loss_name, num_rows, num_columns, device, dtype=torch.float32):
    """Returns (logits, loss), where loss(logits, **options) has the targets and weights bound."""
    logits = (3 * torch.randn(num_rows, num_columns, *[2] * (loss_name == "or-cnn"))).to(device, dtype)
    if loss_name == "lcp":
        targets = torch.tensor([0, 0, 1, 1, 0.25, torch.nan])[torch.randint(6, (num_rows, num_columns))].to(device)
        weights = {"weight": torch.rand(num_rows, num_columns), "pos_weight": 1 + torch.rand(num_columns)}
        arguments = {"targets": targets, "rules": make_rules(num_columns), "focal_gamma": 1.5, "alpha": 2.0}
        function = fastloss.lcp_loss
    else:
        labels = torch.randint(num_columns + 1, (num_rows,))
        labels[3::7] = -100
        weights = {"task_weights": torch.rand(num_columns), "sample_weights": torch.rand(num_rows)}
        weights |= {"class_weights": torch.rand(num_columns + 1), "cost": torch.rand(num_columns + 1, num_columns + 1)}
        if num_columns < 16 and num_columns % 2:  # without a cost, the CPU has a kernel for few tasks
            del weights["cost"]
        arguments = {"labels": labels.to(device)}
        function = fastloss.corn_loss if loss_name == "corn" else fastloss.ordinal_loss
    return logits, functools.partial(
        function, **arguments, **{name: tensor.to(device) for name, tensor in weights.items()}
    )


def copy_with_layout(tensor, layout):
    """Returns a strided copy whose storage ends at its last element. "one row" and "one column" use a stride of 0."""
    if layout in ("one row", "one column"):
        axis = 0 if layout == "one row" else tensor.dim() - 1
        return tensor.narrow(axis, 0, min(1, tensor.shape[axis])).clone().expand_as(tensor)
    if layout == "reversed":
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    stride_multiple = {"contiguous": 1, "every second": 2, "every third": 3}[layout]
    strides = [stride_multiple * stride for stride in tensor.stride()]
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def compute_loss_and_grad(loss, logits, **options):
    """Returns the loss, and its gradient for a nonuniform grad_output."""
    logits = logits.detach().requires_grad_()
    value = loss(logits, **options)
    grad_output = 1 + torch.arange(value.numel(), device=value.device).reshape(value.shape) % 5
    return value.detach(), torch.autograd.grad(value, logits, grad_output.to(value.dtype))[0]


def assert_results_close(actual, expected, dtype=torch.float32):
    """Compares (loss, gradient) with float64 results. The gradient has an absolute tolerance for cancellation."""
    compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    assert (actual[0].dtype, actual[1].dtype) == (compute_dtype, dtype)
    (value, gradient), (expected_value, expected_gradient) = (
        [tensor.double().cpu() for tensor in pair] for pair in (actual, expected)
    )
    torch.testing.assert_close(value, expected_value, rtol=RTOL[compute_dtype], atol=1e-30)
    max_gradient = expected_gradient.abs().max().item() if gradient.numel() else 0
    min_atol = 2**-25 if dtype == torch.float16 else 1e-30
    torch.testing.assert_close(
        gradient, expected_gradient, rtol=RTOL[dtype], atol=RTOL[compute_dtype] * max_gradient / 10 + min_atol
    )


def assert_matches_reference(loss, logits, **options):
    expected = compute_loss_and_grad(loss, logits.double(), **options, backend="reference")
    assert_results_close(compute_loss_and_grad(loss, logits, **options, backend="native"), expected, logits.dtype)
