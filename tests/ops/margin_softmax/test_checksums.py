"""Detection of an in-place edit of `weight.data` between the forward pass and a deferred weight gradient."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fastloss
from tests.heads import FUSED_BACKENDS, compute_relative_error, make_batch

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a device assertion would end the process")
EDITS = {
    "one_element": lambda row: row[-1].add_(1e-3 * row.norm()),
    "negate": lambda row: row.neg_(),
    "double": lambda row: row.mul_(2),
    "zero": lambda row: row.zero_(),
    "permute": lambda row: row.copy_(row.roll(1)),
}


def run_backward(backend, pass_count=1, **options):
    head = fastloss.MarginSoftmaxLoss(75, 19, scale=8.0, backend=backend, **options)
    optimizer = fastloss.optim.SGD(head, 0.1, momentum=0.9, weight_decay=0.1)
    for _ in range(pass_count):
        head(torch.randn(3, 19, device=head.weight.device), torch.tensor([0, 40, 74])).backward()
    return head, optimizer


def assert_step_skips_row(head, optimizer, row):
    expected = head.weight[row].clone()
    with pytest.raises(RuntimeError, match="changed in place after the forward pass"):
        optimizer.step()
    assert torch.equal(head.weight[row], expected)
    assert not optimizer.state[head.weight]["momentum_buffer"][row].any()


@cpu_only
@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("edit", "row"), list(zip(EDITS, [74, 0, 17, 64, 33], strict=True)))
def test_step_raises_and_skips_edited_row(backend, edit, row):
    head, optimizer = run_backward(backend)
    EDITS[edit](head.weight.data[row])
    assert_step_skips_row(head, optimizer, row)
    with pytest.raises(RuntimeError, match="zero_grad"):
        optimizer.step()


@cpu_only
@pytest.mark.parametrize("backend", ["native", "chunked"])
def test_step_detects_edit_of_every_row(backend):
    for row in range(150):
        head, optimizer = run_backward(backend, sub_centers=2)
        EDITS["one_element"](head.weight.data[row])
        assert_step_skips_row(head, optimizer, row)


@cpu_only
@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    "options",
    [{"sample_rate": 0.3, "sub_centers": 3}, {"pass_count": 2}, {"dtype": torch.bfloat16}],
    ids=["sampled_sub_centers", "accumulated", "bfloat16"],
)
def test_step_detects_edit_with_options(backend, options):
    head, optimizer = run_backward(backend, **options)
    head.weight.data[-1, 3] += 0.01
    assert_step_skips_row(head, optimizer, -1)


@cpu_only
@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("read_gradient", [torch.clone, torch.linalg.vector_norm], ids=["materialize", "norm"])
def test_gradient_access_detects_edit(backend, read_gradient):
    head, _optimizer = run_backward(backend)
    head.weight.data[5].neg_()
    with pytest.raises(RuntimeError, match="changed in place after the forward pass"):
        read_gradient(head.weight.grad)


@cpu_only
def test_compiled_head_detects_edit():
    torch.compiler.reset()
    head = fastloss.MarginSoftmaxLoss(75, 19)
    optimizer = fastloss.optim.SGD(head, 0.1, momentum=0.9)
    torch.compile(head, fullgraph=True, backend="aot_eager")(*make_batch(head, 3)).backward()
    head.weight.data[5].neg_()
    assert_step_skips_row(head, optimizer, 5)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_renormalizing_before_each_accumulated_pass_matches_torch_optim(device, backend):
    head = fastloss.MarginSoftmaxLoss(75, 19, scale=8.0, backend=backend, device=device)
    expected, batches = copy.deepcopy(head), [make_batch(head, 3), make_batch(head, 3)]
    for module, optimizer in (
        (head, fastloss.optim.SGD(head, 1.0)),
        (expected, torch.optim.SGD([expected.weight], 1.0)),
    ):
        for inputs in batches:
            module.weight.data.copy_(F.normalize(module.weight.data))
            module(*inputs).backward()
        optimizer.step()
    assert compute_relative_error(head.weight, expected.weight) < 1e-5


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_step_accepts_rows_of_extreme_magnitude(device, backend):
    head = fastloss.MarginSoftmaxLoss(8, 19, backend=backend, device=device)
    optimizer = fastloss.optim.SGD(head, 0.0)
    head.weight.data *= torch.tensor([0, 1e-38, 1e-25, 1e-10, 1, 1e10, 1e18, 1], device=device)[:, None]
    expected = head.weight.detach().clone()
    head(torch.randn(2, 19, device=device), torch.tensor([4, 7])).backward()
    optimizer.step()
    torch.testing.assert_close(head.weight.detach(), expected, rtol=0, atol=1e-37)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "chunked"])
def test_step_trips_device_assertion(backend):
    script = (
        "import torch\n"
        "from tests.ops.margin_softmax.test_checksums import run_backward\n"
        f"head, optimizer = run_backward({backend!r}, device='cuda')\n"
        "head.weight.data[17].neg_()\n"
        "torch.cuda.synchronize()\n"
        "print('edited', flush=True)\n"
        "optimizer.step()\n"
        "torch.cuda.synchronize()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "edited" in result.stdout
    assert "device-side assert" in result.stderr
