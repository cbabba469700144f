"""The heads under streams, threads, CUDA graphs and process-wide modes, against the dense float64 reference.

Each test runs at least three steps, so that it covers both Triton's dispatch and the cached launches that bypass it.
The tests use the same sizes and options where they can, because each distinct kernel takes seconds to compile.
"""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastloss
from fastloss import self_check
from fastloss.ops.margin_softmax.backends import get_backend
from tests.heads import FUSED_BACKENDS, assert_close, compute_relative_error, compute_results, copy_head, make_batch

HAS_GPU = torch.cuda.is_available()
LARGE_NUM_CLASSES = 9000  # enough for an H100's full-width tiles
NUM_CLASSES, EMBEDDING_SIZE = (LARGE_NUM_CLASSES, 64) if HAS_GPU else (30, 16)
BATCH_SIZE, STEP_COUNT = 8, 3
# Triton's interpreter is too slow for large inputs.
COMPILED_BACKENDS = [name for name in FUSED_BACKENDS if HAS_GPU or name != "triton"]
OPTIMIZER_OPTIONS = {"SGD": {"lr": 1e-3, "momentum": 0.9}, "AdamW": {"lr": 1e-3, "eps": 1e-2}}


def build_head(device, backend, num_classes=NUM_CLASSES, head_type=fastloss.MarginSoftmaxLoss, **options):
    return head_type(num_classes, EMBEDDING_SIZE, scale=16.0, backend=backend, device=device, **options)


def build_sampled_repface(device, backend):
    return build_head(device, backend, head_type=fastloss.RepFaceLoss, sample_rate=0.5, num_samples=BATCH_SIZE)


def make_batches(head, count=STEP_COUNT, batch_size=BATCH_SIZE):
    return [make_batch(head, batch_size) for _ in range(count)]


class Trainer:
    """A head with its optimizer: `torch.optim`'s on the reference backend, and the fused one on any other."""

    def __init__(self, head, optimizer_name="SGD", **overrides):
        self.head, self.initial_weight = head, head.weight.detach().clone()
        options = OPTIMIZER_OPTIONS[optimizer_name] | overrides
        if head.backend == "reference":
            self.optimizer = getattr(torch.optim, optimizer_name)(head.parameters(), **options)
        else:
            self.optimizer = getattr(fastloss.optim, optimizer_name)(head, **options)

    def run_backward(self, embeddings, labels):
        """Returns the loss and the gradient of `embeddings`."""
        embeddings = embeddings.detach().to(self.head.weight.dtype).requires_grad_()
        loss = self.head(embeddings, labels, indices=torch.arange(len(labels), device=labels.device))
        loss.backward()
        return [loss.detach().clone(), embeddings.grad.clone()]

    def run_step(self, *batches):
        """Accumulates the gradients of `batches`, and returns the outputs of the last."""
        self.optimizer.zero_grad()
        outputs = [self.run_backward(*batch) for batch in batches]
        self.optimizer.step()
        return outputs[-1]

    def run_steps(self, batches):
        return [self.run_step(batch) for batch in batches]

    def get_weight_change(self):
        return self.head.weight.detach() - self.initial_weight


def build_trainers(head, optimizer_name="SGD", **fused_overrides):
    """Returns a trainer for `head`, and one for its float64 copy on the reference backend."""
    reference = Trainer(copy_head(head), optimizer_name)
    return Trainer(head, optimizer_name, **fused_overrides), reference


def assert_same_weight_change(trainer, reference):
    assert reference.get_weight_change().any()
    assert compute_relative_error(trainer.get_weight_change(), reference.get_weight_change()) <= 1e-4


def assert_matches_reference(trainer, outputs, reference, batches):
    for actual, expected in zip(outputs, reference.run_steps(batches), strict=True):
        assert_close(actual, expected)
    assert_same_weight_change(trainer, reference)


def assert_within_twice_dense_error(actual, dense, expected, rounding_error):
    for index, (actual_value, dense_value, expected_value) in enumerate(zip(actual, dense, expected, strict=True)):
        tolerance = 2 * compute_relative_error(dense_value, expected_value) + rounding_error
        assert compute_relative_error(actual_value, expected_value) <= tolerance, index


@contextlib.contextmanager
def use_delayed_stream(stream):
    """Queues the body's kernels on `stream`, behind the current stream's work and a busy wait of about 0.1 s."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        yield


def zero_free_blocks():
    """Overwrites each block that the caching allocator would give to the current stream.

    Zero is a valid index, so a use after free gives a wrong result instead of an illegal address.
    """
    stream = torch.cuda.current_stream().cuda_stream
    sizes = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    blocks = []  # all stay allocated until the end, so that no two are the same memory
    for size in sorted(sizes, reverse=True):
        blocks.append(torch.zeros(size, dtype=torch.uint8, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_step_on_alternating_side_streams(device, backend):
    trainer, reference = build_trainers(build_head(device, backend))
    batches, outputs = make_batches(trainer.head, STEP_COUNT + 1), []
    for stream, (embeddings, labels) in zip([torch.cuda.Stream(), torch.cuda.Stream()] * 2, batches, strict=True):
        delayed = torch.zeros_like(embeddings)
        with use_delayed_stream(stream):  # a kernel launched on another stream would read the zeros
            outputs.append(trainer.run_step((delayed.copy_(embeddings), labels)))
        torch.cuda.synchronize()
    assert_matches_reference(trainer, outputs, reference, batches)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("materialize", [False, True], ids=["step", "materialize"])
def test_lazy_gradient_on_side_stream_has_no_use_after_free(device, backend, materialize):
    """Gradient records are allocated on the default stream, and freed while a side stream's kernels are queued."""
    torch.cuda.empty_cache()
    trainer, reference = build_trainers(build_head(device, backend))
    batches, outputs, stream = make_batches(trainer.head, STEP_COUNT + 1), [], torch.cuda.Stream()
    for batch in batches:
        trainer.optimizer.zero_grad()
        outputs.append(trainer.run_backward(*batch))
        with use_delayed_stream(stream):
            if materialize:
                trainer.head.weight.grad.sum(1)
                assert trainer.head.weight.grad.state.dense is not None
            trainer.optimizer.step()
        zero_free_blocks()
        torch.cuda.synchronize()
    assert_matches_reference(trainer, outputs, reference, batches)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("scope", ["whole_step", "optimizer_step"])
def test_step_on_new_thread(device, backend, scope):
    """A new thread has no current CUDA context until a runtime call binds one."""

    def run_on_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function, *arguments).result()

    trainer, reference = build_trainers(build_head(device, backend))
    batches, outputs = make_batches(trainer.head), []
    for batch in batches:
        if scope == "whole_step":
            outputs.append(run_on_new_thread(trainer.run_step, batch))
        else:
            trainer.optimizer.zero_grad()
            outputs.append(trainer.run_backward(*batch))
            run_on_new_thread(trainer.optimizer.step)
    assert_matches_reference(trainer, outputs, reference, batches)


@pytest.mark.gpu
def test_cuda_graph_replay_updates_learning_rate_scale_and_sampled_classes(device):
    learning_rate = torch.tensor(OPTIMIZER_OPTIONS["AdamW"]["lr"], device=device)
    trainer, reference = build_trainers(build_sampled_repface(device, "triton"), "AdamW", lr=learning_rate)
    static_batch, graph = make_batch(trainer.head, BATCH_SIZE), torch.cuda.CUDAGraph()
    with use_delayed_stream(torch.cuda.Stream()):
        trainer.run_step(static_batch)
    torch.cuda.synchronize()
    reference.run_step(static_batch)
    with torch.cuda.graph(graph):
        static_outputs = trainer.run_step(static_batch)
    for index, batch in enumerate(make_batches(trainer.head)):
        for static, value in zip(static_batch, batch, strict=True):
            static.copy_(value)
        trainer.head.scale = reference.head.scale = 12.0 - index
        learning_rate.mul_(0.5)
        reference.optimizer.param_groups[0]["lr"] *= 0.5
        graph.replay()
        assert_close(static_outputs, reference.run_step(batch))
    assert_same_weight_change(trainer, reference)


@pytest.mark.gpu
def test_compile_reduce_overhead_with_gradient_accumulation(device):
    """Replaying the CUDA graph for the second micro-batch must not overwrite the first one's gradient record."""
    torch.compiler.reset()
    trainer, reference = build_trainers(build_head(device, "triton"))
    trainer.head.compile(mode="reduce-overhead", fullgraph=True)
    try:
        for _ in range(STEP_COUNT + 1):
            batches = make_batches(reference.head, 2)
            assert_close(trainer.run_step(*batches), reference.run_step(*batches))
        assert_same_weight_change(trainer, reference)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_grad_scaler_skips_only_overflowed_step(device, backend):
    """The first loss scale overflows only the fp16 gradient of `embeddings`. The second batch itself overflows."""
    head = build_head(device, backend)
    dense = Trainer(copy_head(head, dtype=torch.float32))
    trainer, reference = build_trainers(head)
    batches = [(embeddings.half(), labels) for embeddings, labels in make_batches(trainer.head, STEP_COUNT + 1)]
    batches[1][0][0, 0] = torch.inf
    scaler, is_finite = torch.amp.GradScaler(device.type, init_scale=2.0**30, backoff_factor=2.0**-22), []
    for embeddings, labels in batches:
        trainer.optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = trainer.head(embeddings.requires_grad_(), labels)
        scaler.scale(loss).backward()
        scaler.step(trainer.optimizer)
        scaler.update()
        is_finite.append(embeddings.grad.isfinite().all().item())
    assert is_finite == [False, False, True, True]
    assert scaler.get_scale() == 2.0**8
    del batches[1]
    reference.run_steps(batches)
    dense.head.compute_dtype = torch.float16
    dense.run_steps(batches)
    changes = ([run.get_weight_change()] for run in (trainer, dense, reference))
    assert_within_twice_dense_error(*changes, torch.finfo(torch.float16).eps)


TF32_SETTERS = {
    "fp32_precision": lambda enabled: setattr(
        torch.backends.cuda.matmul, "fp32_precision", "tf32" if enabled else "ieee"
    ),
    "allow_tf32": lambda enabled: setattr(torch.backends.cuda.matmul, "allow_tf32", enabled),
    "matmul_precision": lambda enabled: torch.set_float32_matmul_precision("high" if enabled else "highest"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("flag", TF32_SETTERS)
def test_cached_launches_follow_tf32_flag(device, flag):
    head, set_tf32 = build_head(device, "triton"), TF32_SETTERS[flag]
    embeddings, labels = make_batch(head, 128)
    expected = compute_results(copy_head(head), embeddings.double(), labels)

    def run_repeatedly():
        first, *others = (compute_results(head, embeddings, labels) for _ in range(STEP_COUNT))
        assert all(all(map(torch.equal, first, other)) for other in others)
        return first

    ieee_results = run_repeatedly()
    set_tf32(True)
    try:
        tf32_results, dense = (
            run_repeatedly(),
            compute_results(copy_head(head, dtype=torch.float32), embeddings, labels),
        )
    finally:
        set_tf32(False)
    assert_close(ieee_results, expected)
    assert all(map(torch.equal, run_repeatedly(), ieee_results))
    assert not torch.equal(tf32_results[2], ieee_results[2])
    assert_within_twice_dense_error(tf32_results, dense, expected, 2**-10)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("head_factory", "optimizer_name"), [(build_head, "SGD"), (build_sampled_repface, "AdamW")])
def test_deterministic_mode_reads_no_uninitialized_memory(device, backend, head_factory, optimizer_name, request):
    """In this mode `torch.empty` is filled with NaN, and an operation without a deterministic kernel raises."""
    trainer, reference = build_trainers(head_factory(device, backend), optimizer_name)
    batches = make_batches(trainer.head)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1, device=device).isnan()
    outputs = trainer.run_steps(batches)
    torch.use_deterministic_algorithms(False)
    assert_matches_reference(trainer, outputs, reference, batches)


def copy_unaligned(tensor):
    """Returns a contiguous copy whose address is one element past a multiple of 16 bytes."""
    view = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
    assert view.data_ptr() % 16
    return view


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_step_with_unaligned_views_after_aligned_steps(device, backend):
    """Kernels that were compiled and cached for aligned addresses must not be reused."""
    trainer, reference = build_trainers(build_head(device, backend))
    batches = make_batches(trainer.head, 2 * STEP_COUNT)
    outputs = trainer.run_steps(batches[:STEP_COUNT])
    weight, state = trainer.head.weight, trainer.optimizer.state[trainer.head.weight]
    weight.data, state["momentum_buffer"] = copy_unaligned(weight.data), copy_unaligned(state["momentum_buffer"])
    outputs += trainer.run_steps([tuple(map(copy_unaligned, batch)) for batch in batches[STEP_COUNT:]])
    assert_matches_reference(trainer, outputs, reference, batches)


@pytest.mark.parametrize("backend", COMPILED_BACKENDS)
def test_forward_around_batch_size_thresholds(device, backend):
    """In half precision BLOCK_B grows above a batch size of 64, and cuBLAS computes the weight gradient from 768."""
    head = build_head(device, backend, compute_dtype=torch.bfloat16)
    reference, dense = copy_head(head), copy_head(head, dtype=torch.float32)
    for batch_size in [64, 65, 767, 768] * STEP_COUNT:
        embeddings, labels = make_batch(head, batch_size)
        outputs = (
            compute_results(module, embeddings.to(module.weight.dtype), labels) for module in (head, dense, reference)
        )
        assert_within_twice_dense_error(*outputs, torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("backend", COMPILED_BACKENDS)
def test_fused_step_recomputes_chunks_beyond_max_workspace(device, backend):
    head = build_head(device, backend, LARGE_NUM_CLASSES, max_workspace=7 * 2**20)
    trainer, reference = build_trainers(head)
    batches = make_batches(head, batch_size=128)
    trainer.run_backward(*batches[0])
    (record,) = head.weight.grad.state.records
    plan = get_backend(record.args.backend).plan_chunks(record.args, len(record.exp_cache))
    assert 0 < plan.num_cached_chunks < plan.num_chunks
    assert_matches_reference(trainer, trainer.run_steps(batches), reference, batches)


@pytest.mark.gpu
def test_sampled_repface_step_does_not_synchronize(device):
    trainer, reference = build_trainers(build_sampled_repface(device, "triton"), "AdamW")
    batches = make_batches(trainer.head)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = trainer.run_steps(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_reference(trainer, outputs, reference, batches)


def train_after_first_call(mode, cache_directory):
    """Runs in a new process, where no constant, launch or result of the self-check is cached."""
    self_check.get_cache_directory = lambda: Path(cache_directory)
    trainer, reference = build_trainers(build_head("cuda" if HAS_GPU else "cpu", "auto"))
    batches = make_batches(trainer.head)
    if mode == "compile":
        trainer.head.compile(fullgraph=True, backend="aot_eager")
    else:
        with torch.inference_mode():
            losses = [trainer.head(*batch) for batch in batches]
        for loss, (embeddings, labels) in zip(losses, batches, strict=True):
            assert_close([loss], [reference.head(embeddings.double(), labels)])
    assert_matches_reference(trainer, trainer.run_steps(batches), reference, batches)


@pytest.mark.parametrize("mode", ["inference_mode", "compile"])
def test_training_after_first_call_of_process(mode, tmp_path, pytestconfig):
    program = (
        "import sys, torch; from tests.nn.test_gpu_runtime import train_after_first_call; "
        f"torch.manual_seed({torch.initial_seed()}); train_after_first_call(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, mode, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert process.returncode == 0, process.stderr
