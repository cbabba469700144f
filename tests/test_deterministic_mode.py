"""The package uses no operation that raises on CUDA under `torch.use_deterministic_algorithms(True)`.

The heads' training steps are covered by tests/nn/test_gpu_runtime.py.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastloss
from tests.heads import copy_head, make_batch

aten = torch.ops.aten


class RejectNondeterministicOps(TorchDispatchMode):
    """Raises on any device for the operations that PyTorch rejects only on CUDA."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        packet = function.overloadpacket
        is_rejected = (
            (packet is aten.bincount and len(args) > 1 and args[1] is not None)
            or (packet in (aten.median, aten.nanmedian) and len(args) > 1)
            or (packet in (aten.scatter_reduce, aten.scatter_reduce_) and args[4] == "prod")
            or packet in (aten.histc, aten.put_, aten.index_reduce, aten.index_reduce_, aten.nll_loss2d_forward)
        )
        if is_rejected:
            raise RuntimeError(f"{function} has no deterministic implementation on CUDA")
        return function(*args, **(kwargs or {}))


def run_audit(device):
    head = fastloss.MarginSoftmaxLoss(20, 32, sub_centers=2, device=device)
    embeddings, labels = make_batch(head, 400)
    return [fastloss.audit(embeddings, labels, head=audited_head).scores for audited_head in (None, head)]


def run_repface(device):
    head = fastloss.RepFaceLoss(20, 32, num_samples=16, correction_start=0, backend="chunked", device=device)
    embeddings, labels = make_batch(head, 16)
    indices = torch.arange(16, device=device)
    losses = [module(embeddings.to(module.weight), labels, indices=indices) for module in (copy_head(head), head)]
    suspects = head.suspects()
    head.imprint(embeddings, labels)
    head.remap_classes(torch.arange(20) // 2, 10)
    return [losses, suspects.indices, head.weight, head.predict(embeddings, 2)]


def run_lcp_and_ordinal_losses(device):
    logits = torch.randn(9, 22, device=device, requires_grad=True)
    labels, rules = torch.randint(23, (9,), device=device), fastloss.rules.Rules.fh37k()
    losses = [
        fastloss.lcp_loss(logits, (logits > 1).float(), rules, backend="reference"),
        fastloss.ordinal_loss(logits, labels, backend="reference"),
        fastloss.corn_loss(logits, labels, backend="reference"),
    ]
    return [losses, torch.autograd.grad(sum(losses), logits)]


@pytest.mark.parametrize("run_operation", [run_audit, run_repface, run_lcp_and_ordinal_losses])
def test_deterministic_mode_matches_default_mode(device, run_operation, request):
    seed = torch.initial_seed()
    expected = run_operation(device)
    torch.manual_seed(seed)
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    torch.set_deterministic_debug_mode("error")
    with RejectNondeterministicOps():
        actual = run_operation(device)
    torch.testing.assert_close(actual, expected, equal_nan=True)
