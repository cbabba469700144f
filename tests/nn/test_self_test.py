"""`backend="auto"` tests the GPU kernels before their first use, and falls back if they fail.

Without a GPU, these tests make "auto" select the Triton backend, which then runs in the interpreter.
"""

import functools
import json
import os
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import self_check, tune
from fastloss.native import autograd as native
from fastloss.nn import self_test
from fastloss.ops.margin_softmax.backends import get_backend, select_backend
from fastloss.ops.margin_softmax.triton import config
from fastloss.ops.margin_softmax.triton.grad_x import split_k_reduce_kernel
from fastloss.ops.margin_softmax.triton.launch import Launcher
from tests.heads import assert_close, compute_results, copy_head, make_batch
from tests.ranks import run_ranks


def simulate_untested_gpu(monkeypatch, cache_directory):
    """Makes "auto" select Triton, with no self-test results or tuned tiles in memory or on disk."""

    def select_triton_for_auto(name, *arguments):
        return select_backend("triton" if name == "auto" else name, *arguments)

    monkeypatch.setattr(self_test, "select_backend", select_triton_for_auto)
    monkeypatch.setattr(self_test, "_passed_keys", set())
    monkeypatch.setattr(self_test, "failed_scopes", set())
    for module in (self_check, config):
        monkeypatch.setattr(module, "get_cache_directory", lambda: cache_directory)
    monkeypatch.setattr(config, "load_tuned_configs", functools.cache(config.load_tuned_configs.__wrapped__))


@pytest.fixture(autouse=True)
def _simulate_untested_gpu(monkeypatch, tmp_path):
    simulate_untested_gpu(monkeypatch, tmp_path)


def resolve_backend(head, batch_size=4, dtype=torch.float32):
    """Returns the backend that a call of `head` would use, through the head's cache."""
    embeddings = torch.empty(batch_size, head.embedding_size, dtype=dtype, device=head.weight.device)
    return head._select_backend(embeddings, head.weight, dtype, exchange=None, is_transformed=False)


def assert_matches_reference(head, embeddings, labels):
    actual = compute_results(head, embeddings, labels)
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))


def assert_one_self_test_passed():
    assert len(self_test._passed_keys) == 1
    assert not self_test.failed_scopes


def inject_kernel_fault(monkeypatch, fault):
    """Makes `split_k_reduce_kernel` raise, or negate its output."""
    launch = Launcher.__call__

    def launch_with_fault(self, **arguments):
        if self.kernel is split_k_reduce_kernel and fault == "compile_error":
            raise RuntimeError("ptxas fatal")
        launch(self, **arguments)
        if self.kernel is split_k_reduce_kernel:
            arguments["grad_x_ptr"].neg_()

    monkeypatch.setattr(Launcher, "__call__", launch_with_fault)


@pytest.mark.parametrize(("fault", "report"), [("wrong_output", "embeddings' gradient by"), ("compile_error", "ptxas")])
def test_auto_falls_back_with_one_warning_for_faulty_kernel(device, monkeypatch, fault, report):
    inject_kernel_fault(monkeypatch, fault)
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    with pytest.warns(UserWarning, match="bug report") as caught:
        for batch_size in (4, 70):
            embeddings, labels = make_batch(head, batch_size)
            assert_matches_reference(head, embeddings, labels)
        fastloss.margin_softmax_loss(embeddings, head.weight, labels)
    (message,) = (str(warning.message) for warning in caught if warning.category is UserWarning)
    assert report in message
    assert torch.__version__ in message


@pytest.mark.parametrize("head_type", [fastloss.MarginSoftmaxLoss, fastloss.RepFaceLoss])
def test_self_test_has_no_side_effects_and_is_cached_on_disk(device, monkeypatch, tmp_path, head_type):
    head = head_type(12, 16, device=device, sample_rate=0.5)
    _optimizer, batch, rng_state = fastloss.optim.AdamW(head, 0.1), make_batch(head, 4), torch.get_rng_state()
    triton_head = copy_head(head, "triton", torch.float32)
    with warnings.catch_warnings(), torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        warnings.simplefilter("error", UserWarning)
        assert torch.equal(head(*batch), triton_head(*batch))
        assert torch.equal(torch.get_rng_state(), rng_state)
        assert len(list((tmp_path / "checks").iterdir())) == 1
        # As in a new process, only the result on disk remains.
        head._cached_backends.clear()
        self_test._passed_keys.clear()
        monkeypatch.setattr(self_check, "_passed_markers", set())
        monkeypatch.setattr(self_test.KernelSelfTest, "compare_backends", lambda *_: "the self-test ran again")
        assert torch.equal(head(*batch), triton_head(*batch))
        assert_one_self_test_passed()


def test_self_test_is_skipped_during_capture_and_runs_during_compile(device, monkeypatch):
    inject_kernel_fault(monkeypatch, "wrong_output")
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "is_capturing", lambda device: True)
        head(*make_batch(head, 2))
    assert not (self_test._passed_keys or self_test.failed_scopes or head._cached_backends)
    monkeypatch.setattr(self_test, "MAX_BATCH_SIZE", 4)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="embeddings' gradient by"):
        batch = make_batch(head, 3)
        actual = compute_results(torch.compile(head, fullgraph=True, backend="aot_eager"), *batch)
    assert_close(actual, compute_results(copy_head(head), batch[0].double(), batch[1]))


@pytest.fixture
def compare_mock(monkeypatch):
    """Replaces `KernelSelfTest.compare_backends` with a mock that reports no mismatch."""
    monkeypatch.setattr(self_test.KernelSelfTest, "compare_backends", compare := mock.Mock(return_value=None))
    return compare


def test_fallback_warning_is_error_in_tests_and_subprocesses():
    def run_rank():
        with pytest.raises(UserWarning, match="injected failure"):
            self_check.warn_failure("injected failure")

    run_rank()
    run_ranks(1, run_rank)


def test_self_test_detects_fault_only_in_third_step(device, monkeypatch):
    factors, compute_forward = iter([1, 1, -1]), get_backend("triton").compute_forward

    def corrupt_forward(*args, **kwargs):
        result = compute_forward(*args, **kwargs)
        result.grad_x.mul_(next(factors))
        return result

    monkeypatch.setattr(get_backend("triton"), "compute_forward", corrupt_forward)
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    with pytest.warns(UserWarning, match="in step 3 of 3, .* embeddings' gradient by"):
        assert_matches_reference(head, *make_batch(head, 4))


def test_self_test_tolerates_bf16_weight_rounding(device):
    head = fastloss.MarginSoftmaxLoss(12, 16, dtype=torch.bfloat16, device=device)
    _optimizer = fastloss.optim.AdamW(head, 0.1)
    assert resolve_backend(head, 2, torch.bfloat16) == "triton"


def get_process_modes():
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "anomaly": torch.is_anomaly_enabled(),
        "sync": torch.cuda.get_sync_debug_mode(),
    }


@pytest.fixture
def set_unusual_modes(device, monkeypatch):
    """Without a GPU, the sync debug mode is a stub that only stores its value."""
    if device.type != "cuda":
        state = {"sync": 0}
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state["sync"])
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: state.update(sync=mode))

    def set_modes(enabled):
        torch.set_default_dtype(torch.float16 if enabled else torch.float32)
        torch.set_deterministic_debug_mode(2 * enabled)
        torch.set_anomaly_enabled(enabled)
        torch.cuda.set_sync_debug_mode(2 * enabled)

    yield set_modes
    set_modes(False)


@pytest.mark.parametrize("error_type", [None, ValueError, torch.OutOfMemoryError])
def test_run_check_suspends_and_restores_process_wide_modes(device, set_unusual_modes, error_type):
    default_modes, modes_in_check = get_process_modes(), []

    def compare():
        modes_in_check.append(get_process_modes())
        if error_type is not None:
            raise error_type

    set_unusual_modes(True)
    caller_modes = get_process_modes()
    if error_type is torch.OutOfMemoryError:
        with pytest.raises(error_type):
            self_check.run_check(device, "subject", compare)
    else:
        assert (self_check.run_check(device, "subject", compare) is None) == (error_type is None)
    assert modes_in_check == [default_modes]
    assert get_process_modes() == caller_modes


def test_self_test_passes_under_process_wide_modes(device, set_unusual_modes):
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    embeddings, labels = make_batch(head, 4)
    set_unusual_modes(True)
    loss = head(embeddings, labels)
    set_unusual_modes(False)
    assert_one_self_test_passed()
    assert_close([loss], [copy_head(head)(embeddings.double(), labels)])


@pytest.mark.parametrize("caller", ["hook", "reentrant_checkpoint", "checkpoint"])
def test_self_test_during_backward_does_not_deadlock(device, monkeypatch, caller):
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    embeddings, labels = make_batch(head, 4)
    losses, backward, thread_ids = [], torch.Tensor.backward, []

    def run_checked_backward(loss):
        assert not torch.autograd.is_multithreading_enabled()  # on a GPU, fails instead of deadlocking
        loss.register_hook(lambda _: thread_ids.append((threading.get_ident(), check_thread_id)))
        check_thread_id = threading.get_ident()
        backward(loss)

    def compute_loss(*_):
        with torch.no_grad():
            losses.append(head(embeddings, labels))

    def run_segment(tensor):
        if in_backward:
            compute_loss()
        return tensor.sin()

    in_backward, leaf = False, torch.ones((), device=device, requires_grad=True)
    if caller == "hook":
        (output := leaf.sin()).register_hook(compute_loss)
    else:
        output = checkpoint(run_segment, leaf, use_reentrant=caller == "reentrant_checkpoint")
    in_backward = True
    monkeypatch.setattr(torch.Tensor, "backward", run_checked_backward)
    backward(output)
    assert thread_ids and all(actual == expected for actual, expected in thread_ids)
    assert_one_self_test_passed()
    assert_close(losses, [copy_head(head)(embeddings.double(), labels)])


@pytest.mark.parametrize(
    "options", [{"adaptive": False}, {"tau": 0.3}, {"num_auxiliary": 8}, {"bank_slots": 2}, {"protect_classes": False}]
)
def test_self_test_runs_once_per_repface_kernel_option(device, compare_mock, options):
    for head_options in ({}, options, {}, options):
        assert resolve_backend(fastloss.RepFaceLoss(12, 16, device=device, **head_options)) == "triton"
    assert compare_mock.call_count == 2


@pytest.mark.parametrize(
    ("name", "value"), [("adaptive", False), ("tau", 0.3), ("num_auxiliary", 8), ("protect_classes", False)]
)
def test_self_test_runs_again_after_repface_option_change(device, compare_mock, name, value):
    head = fastloss.RepFaceLoss(12, 16, device=device)
    resolve_backend(head)
    setattr(head, name, value)
    assert resolve_backend(head) == "triton"
    assert compare_mock.call_count == 2


def test_self_test_failure_disables_triton_for_heads_that_passed(device, compare_mock):
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    assert resolve_backend(head) == "triton"
    compare_mock.return_value = "injected failure"
    with pytest.warns(UserWarning, match="injected failure"):
        assert resolve_backend(fastloss.RepFaceLoss(12, 16, device=device)) == "chunked"
    assert resolve_backend(head) == "chunked"


def test_resolve_backend_runs_on_every_rank_after_remap_classes():
    """It is a collective operation, and the new class changes the shape of only one rank's weight."""

    def run_rank():
        head = fastloss.MarginSoftmaxLoss(12, 16, backend="chunked", process_group=dist.group.WORLD)
        batch = torch.randn(2, 16), torch.arange(2)
        head(*batch)
        head.remap_classes(torch.arange(12), 13)
        with mock.patch.object(self_test, "resolve_backend", wraps=self_test.resolve_backend) as spy:
            head(*batch)
        return spy.call_count

    assert list(run_ranks(2, run_rank)) == [1, 1]


def test_self_test_is_not_repeated_for_new_tau_value(device, compare_mock):
    for tau in (0.1, 0.3):
        resolve_backend(fastloss.RepFaceLoss(12, 16, tau=tau, device=device))
    assert compare_mock.call_count == 1


@pytest.mark.usefixtures("h100")
def test_self_test_runs_for_each_setting_that_selects_kernels(device, compare_mock, monkeypatch, request):
    head = fastloss.MarginSoftmaxLoss(10_000, 16, device=device)

    def count_new_checks(*arguments):
        compare_mock.reset_mock()
        resolve_backend(head, *arguments)
        return compare_mock.call_count

    assert [count_new_checks(batch_size, torch.bfloat16) for batch_size in (700, 767, 768, 800)] == [1, 0, 1, 0]
    assert [count_new_checks(), count_new_checks()] == [1, 0]
    for options in ({}, {"momentum": 0.9}, {"momentum": 0.9, "state_dtype": torch.bfloat16}):
        _optimizer = fastloss.optim.SGD(head, 0.1, **options)
        assert count_new_checks() == 1
    matmul, precision = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", precision))
    matmul.fp32_precision = "tf32"
    assert count_new_checks() == 1
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert count_new_checks() == 1


def test_self_test_is_not_repeated_with_unwritable_cache(device, compare_mock, tmp_path):
    (tmp_path / "checks").touch()
    head = fastloss.MarginSoftmaxLoss(12, 16, device=device)
    assert [resolve_backend(head, batch_size) for batch_size in (3, 4)] == ["triton", "triton"]
    assert compare_mock.call_count == 1


def test_self_test_cache_key_covers_source_file_contents(device, tmp_path, monkeypatch):
    (path := tmp_path / "repface" / "kernels.py").parent.mkdir()
    digests = set()
    for text in ("BLOCK = 1", "BLOCK = 2"):
        path.write_text(text)
        os.utime(path, (0, 0))  # as in a reproducible build
        digests.add(self_check.hash_sources.__wrapped__(tmp_path))
    assert len(digests) == 2
    assert (self_check.PACKAGE_DIRECTORY / "ops" / "repface" / "kernels.py").exists()
    monkeypatch.setattr(self_check, "run_check", run_check := mock.Mock(return_value=None))
    resolve_backend(fastloss.MarginSoftmaxLoss(12, 16, device=device))
    assert self_check.hash_sources(self_check.PACKAGE_DIRECTORY) in run_check.call_args.args[1]


def test_self_test_failure_on_one_rank_makes_all_ranks_fall_back(tmp_path):
    def run_rank():
        simulate_untested_gpu(pytest.MonkeyPatch(), tmp_path / str(dist.get_rank()))
        self_test.KernelSelfTest.compare_backends = lambda *_: "injected failure" if dist.get_rank() == 1 else None
        get_backend("triton").compute_forward = None
        head = fastloss.MarginSoftmaxLoss(12, 16, process_group=dist.group.WORLD)
        with pytest.warns(UserWarning, match="injected failure"):
            return head(torch.randn(2, 16), torch.arange(2))

    assert torch.equal(*run_ranks(2, run_rank))


@pytest.mark.parametrize("is_faulty", [False, True])
def test_corn_loss_self_tests_cuda_kernels(device, monkeypatch, is_faulty):
    monkeypatch.setattr(native, "SELF_CHECK_DEVICE_TYPE", device.type)
    monkeypatch.setattr(native, "_self_check_results", {})
    backward = native.calls.run_backward
    monkeypatch.setattr(native.calls, "run_backward", lambda *args: backward(*args) * (2 if is_faulty else 1))
    logits, labels = torch.randn(6, 4, device=device, requires_grad=True), torch.arange(6, device=device) % 5
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = [fastloss.corn_loss(logits, labels, backend=name) for name in ("auto", "auto", "reference")]
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses[1:]))
    assert len(caught) == is_faulty
    assert (losses[0].grad_fn.name() == losses[2].grad_fn.name()) == is_faulty


def test_tune_config_saves_fastest_correct_candidate(device, monkeypatch, capsys):
    def generate_candidates(field, best):
        return {
            "use_cublas": [True],
            "grad_x": [best.grad_x._replace(block_m=32), best.grad_x._replace(block_m=48)],
        }.get(field, [])

    def measure_fake_seconds(*arguments):
        result = measure_seconds(*arguments)
        return result if isinstance(result, str) else next(fake_times)  # a string is an error message

    fake_times, measure_seconds = iter([3.0, 2.0, 2.5]), tune.StepBenchmark.measure_seconds
    monkeypatch.setattr(tune, "generate_candidates", generate_candidates)
    monkeypatch.setattr(tune.StepBenchmark, "measure_seconds", measure_fake_seconds)
    tune.tune_config(20, 3, 16, torch.float32, device, repeats=1)
    assert "m=48" in next(line for line in capsys.readouterr().out.splitlines() if "Error" in line)
    assert list(json.loads(config.get_tuning_path(device).read_text()).values()) == [{"library_product": True}]
    config.load_tuned_configs.cache_clear()
    assert config.select_config(device, torch.float32, 4, 16, 30).use_cublas


@pytest.mark.usefixtures("h100")
def test_generate_candidates_covers_every_field():
    best = config.select_config(torch.device("meta"), torch.bfloat16, 128, 512, 10**6)
    assert [len(list(tune.generate_candidates(field, best))) for field in config.TUNING_KEYS] == [1, 7, 9, 10]


@pytest.mark.parametrize(
    ("head_type", "options"),
    [
        (fastloss.SphereFace2Loss, {}),
        (fastloss.MarginSoftmaxLoss, {"margin": fastloss.Circle()}),
        (fastloss.RepFaceLoss, {"sample_rate": 0.5}),
    ],
    ids=["sphereface2", "circle", "sampled_repface"],
)
def test_self_test_passes_with_riemannian_rmsprop_on_bfloat16_weight(device, head_type, options):
    head = head_type(12, 16, device=device, dtype=torch.bfloat16, **options)
    _optimizer = fastloss.optim.RiemannianRMSprop(head)
    assert resolve_backend(head, dtype=torch.bfloat16) == "triton"
    assert_one_self_test_passed()
