"""A step's peak memory is at most the weight gradient plus the workspace. The full-size cases use meta tensors."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastloss
from fastloss.ops.margin_softmax import cpu
from fastloss.ops.margin_softmax.triton import launch
from fastloss.ops.margin_softmax.triton.grad_x import grad_x_kernel
from fastloss.ops.margin_softmax.workspace import allocate_buffer, buffer_pool
from tests.heads import use_num_threads


class PeakMemoryMode(TorchDispatchMode):
    """Tracks the peak total size of the storages that operations return, except those of `excluded_tensors`."""

    def __init__(self, *excluded_tensors):
        super().__init__()
        self.storage_bytes, self.peak_bytes = {id(tensor.untyped_storage()): 0 for tensor in excluded_tensors}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.storage_bytes:
                self.storage_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.storage_bytes.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.storage_bytes.values()))
        return result


def measure_peak_bytes(head, batch_size, is_fused, pass_count=1):
    """Return the peak memory of one step, excluding the dense weight gradient that an unfused step needs."""
    optimizer = fastloss.optim.SGD(head, 0.1) if is_fused else None
    embeddings = torch.ones(batch_size, head.embedding_size, device=head.weight.device, requires_grad=True)
    labels = torch.zeros(batch_size, dtype=torch.int64, device=head.weight.device)
    with PeakMemoryMode(head.weight, embeddings) as mode:
        for _ in range(pass_count):
            head(embeddings, labels).backward()
        if is_fused:
            torch.nn.utils.clip_grad_norm_(head.parameters(), 5.0)
            optimizer.step()
    return mode.peak_bytes - (0 if is_fused else head.weight.nbytes)


@pytest.mark.parametrize(("batch_size", "max_workspace"), [(128, 768 * 2**20), (1024, 1536 * 2**20), (4096, 5 * 2**30)])
@pytest.mark.parametrize(
    ("is_fused", "pass_count", "options"),
    [(False, 1, {}), (True, 1, {}), (True, 4, {}), (False, 1, {"label_smoothing": 0.1, "sub_centers": 2})],
    ids=["dense", "fused", "fused_accumulated", "dense_smoothing_sub_centers"],
)
@pytest.mark.usefixtures("h100")
def test_triton_step_fits_max_workspace(batch_size, max_workspace, is_fused, pass_count, options, monkeypatch):
    monkeypatch.setattr(launch.Launcher, "__call__", lambda *args, **kwargs: None)
    options = options | {"backend": "triton", "device": "meta", "compute_dtype": torch.bfloat16}
    head = fastloss.MarginSoftmaxLoss(1_000_000, 512, max_workspace=max_workspace, **options)
    assert max_workspace / 4 < measure_peak_bytes(head, batch_size, is_fused, pass_count) <= max_workspace


@pytest.mark.parametrize(
    ("num_classes", "batch_size", "embedding_size"),
    [(2_200_000, 8192, 512), (4_000_000, 16384, 512), (2_000_000, 4096, 1024)],
)
@pytest.mark.usefixtures("h100")
def test_default_workspace_keeps_large_chunks_for_large_batch(num_classes, batch_size, embedding_size, monkeypatch):
    launched = []
    monkeypatch.setattr(launch.Launcher, "__call__", lambda self, /, *args, **kwargs: launched.append(self.kernel))
    head = fastloss.MarginSoftmaxLoss(
        num_classes, embedding_size, backend="triton", device="meta", compute_dtype=torch.bfloat16
    )
    assert measure_peak_bytes(head, batch_size, is_fused=True) <= 4 * 2**30
    assert launched.count(grad_x_kernel) <= -(-num_classes // 16384)


@pytest.mark.parametrize("num_classes", [4_000_000, 16_000_000])
@pytest.mark.usefixtures("h100")
def test_default_workspace_of_large_head_is_within_tenth_of_weight_and_momentum(num_classes, monkeypatch):
    monkeypatch.setattr(launch.Launcher, "__call__", lambda *args, **kwargs: None)
    head = fastloss.MarginSoftmaxLoss(num_classes, 512, backend="triton", device="meta", compute_dtype=torch.bfloat16)
    assert measure_peak_bytes(head, 1024, is_fused=True) <= 0.1 * 2 * head.weight.nbytes


@pytest.mark.parametrize(("is_fused", "pass_count"), [(False, 1), (True, 3)], ids=["dense", "fused_accumulated"])
@pytest.mark.parametrize(
    "options", [{}, {"mining": fastloss.CurricularFace(), "sub_centers": 2}], ids=["default", "mining_sub_centers"]
)
def test_chunked_step_fits_max_workspace(is_fused, pass_count, options):
    head = fastloss.MarginSoftmaxLoss(12_000, 32, max_workspace=2**22, backend="chunked", **options)
    assert 2**20 < measure_peak_bytes(head, 100, is_fused, pass_count) <= 2**22


@pytest.mark.parametrize(("is_fused", "pass_count"), [(False, 1), (True, 3)], ids=["dense", "fused_accumulated"])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "sub_centers": 2}], ids=["default", "smoothing_sub_centers"]
)
@pytest.mark.parametrize("max_workspace", [2**20, 2**22])
def test_native_step_with_many_threads_fits_max_workspace(is_fused, pass_count, options, max_workspace, monkeypatch):
    call_kernel, scratch_bytes = cpu.call_kernel, []
    monkeypatch.setattr(cpu, "call_kernel", lambda *args: scratch_bytes.append(call_kernel(*args)))
    head = fastloss.MarginSoftmaxLoss(12_000, 32, max_workspace=max_workspace, backend="native", **options)
    with use_num_threads(24):
        tensor_bytes = measure_peak_bytes(head, 100, is_fused, pass_count)
    checksum_bytes = 4 * len(head.weight) * pass_count if is_fused else 0  # documented as outside the workspace
    assert max_workspace / 4 < tensor_bytes + max(scratch_bytes) - checksum_bytes <= max_workspace


def test_allocate_buffer_reuses_memory_only_after_last_view_is_freed():
    weight, shape = torch.zeros(1), (2**12, 2**10)
    buffer = allocate_buffer(weight, "gradient", shape, torch.float32)
    address, view = buffer.data_ptr(), buffer[5]
    del buffer
    assert allocate_buffer(weight, "gradient", shape, torch.float32).data_ptr() != address
    del view
    assert allocate_buffer(weight, "gradient", shape, torch.float32).data_ptr() == address
    pooled_buffer_ref = weakref.ref(buffer_pool[weight.untyped_storage()]["gradient"])
    del weight
    assert pooled_buffer_ref() is None
