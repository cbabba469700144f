"""The native backend's tiling, threading, cache, updates and top-k search at every vector width, and its selection."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

import fastloss
from fastloss.native.per_sample import are_kernels_available
from fastloss.native.softmax_library import try_load_library
from fastloss.ops.margin_softmax import backends, cpu, workspace
from fastloss.ops.margin_softmax.update import OptimizerStep, update_rows_
from tests.heads import (
    HALF_DTYPES,
    MINING,
    assert_close,
    compute_relative_error,
    compute_results,
    copy_head,
    ignore_near_thresholds,
    make_batch,
    use_num_threads,
)
from tests.native import widths

DTYPES = [torch.float32, *HALF_DTYPES]
ALL_OPTIONS = {"mining": "curricular", "sub_centers": 3, "interclass_threshold": 0.6, "label_smoothing": 0.1}


@pytest.fixture(params=[pytest.param("this machine", id="host"), *widths.NON_HOST_WIDTHS])
def vector_width(request, monkeypatch):
    widths.patch_library(request.param, monkeypatch)


@pytest.fixture
def cold_selection_caches():
    """Clear the cached library, CPU capabilities and warnings, before and after the test."""
    cached_functions = (
        try_load_library,
        are_kernels_available,
        backends._has_matrix_accelerator,
        backends._warn_build_failure,
    )
    for function in cached_functions:
        function.cache_clear()
    yield
    for function in cached_functions:
        function.cache_clear()


def make_head(num_classes, embedding_size, mining=None, **options):
    return fastloss.MarginSoftmaxLoss(num_classes, embedding_size, mining=MINING[mining](), backend="native", **options)


def limit_cache(fraction, monkeypatch):
    """Shrink `exp_cache` to `fraction` of its size, so that the weight gradient recomputes the rest."""
    monkeypatch.setattr(cpu, "get_cache_bytes", lambda args: int(fraction * workspace.get_cache_bytes(args)))


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(
    "options",
    [{"scale": 400.0}, {"label_smoothing": 0.1, "sample_rate": 0.8}, {"mining": "mv", "scale": 8.0}, ALL_OPTIONS],
    ids=["large_scale", "sampled_smoothing", "mv_softmax", "all_options"],
)
def test_loss_matches_reference_over_many_tiles(options, monkeypatch):
    limit_cache(0.4, monkeypatch)
    head = make_head(1101, 43, **options)
    embeddings, labels = make_batch(head, 275)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-5)
    reference = copy_head(head)
    assert_close(compute_results(head, embeddings, labels), compute_results(reference, embeddings.double(), labels))
    assert torch.equal(head.stats.nearest_class, reference.stats.nearest_class)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_precision_error_with_odd_sizes_is_within_twice_dense_error(dtype):
    head = make_head(1101, 43, compute_dtype=dtype, scale=30.0)
    embeddings, labels = make_batch(head, 275)
    reference, dense_head = copy_head(head), copy_head(head, dtype=torch.float32)
    for actual, dense, expected in zip(
        compute_results(head, embeddings, labels),
        compute_results(dense_head, embeddings, labels),
        compute_results(reference, embeddings.double(), labels),
        strict=True,
    ):
        assert compute_relative_error(actual, expected) <= 2 * compute_relative_error(dense, expected)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("scale", [30.0, 500.0])
@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_loss_matches_reference_with_classes_sorted_by_cosine(order, scale):
    """In ascending order, every tile raises the running maximum. In descending order, the exponentials underflow."""
    head, angles = make_head(1200, 16, scale=scale), torch.linspace(2.6, 0.5, 1200)
    angles = (angles if order == "ascending" else angles.flip(0))[:, None]
    head.weight.data = torch.cat([angles.cos(), angles.sin() * F.normalize(torch.randn(1200, 15))], 1)
    embeddings, labels = torch.eye(16)[0] + 1e-3 * torch.randn(5, 16), torch.randint(1200, (5,))
    actual = compute_results(head, embeddings, labels)
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_results_are_bitwise_independent_of_cache_size(dtype, monkeypatch):
    head = make_head(500, 40, mining="mv", sub_centers=2, compute_dtype=dtype)
    batch = make_batch(head, 37)
    expected = compute_results(head, *batch)
    for fraction in (0.3, 0):
        limit_cache(fraction, monkeypatch)
        assert all(map(torch.equal, compute_results(head, *batch), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, ALL_OPTIONS], ids=["smoothing", "all_options"])
def test_results_are_bitwise_independent_of_thread_count(dtype, options):
    initial_head, results = make_head(2500, 48, compute_dtype=dtype, **options), []
    embeddings, labels = make_batch(initial_head, 270)
    for num_threads in (1, 2, 7):
        head, x = copy.deepcopy(initial_head), embeddings.clone().requires_grad_()
        optimizer = fastloss.optim.AdamW(head, 0.01)
        with use_num_threads(num_threads):
            loss = head(x, labels)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            results.append([loss, x.grad, norm, head.weight, *head.predict(embeddings, 7)])
    for actual in results[1:]:
        assert all(map(torch.equal, actual, results[0]))


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_embedding_or_center_propagates(dtype, value):
    head = make_head(700, 24, compute_dtype=dtype, sub_centers=2, reduction="none").eval()
    embeddings, labels = make_batch(head, 9)
    embeddings[4, 5] = value
    is_non_finite = torch.arange(9) == 4
    assert torch.equal(head(embeddings, labels).isnan(), is_non_finite)
    assert torch.equal(head.predict(embeddings, 3)[1][:, 0] == -1, is_non_finite)
    head.weight.data[2 * ((int(labels.max()) + 1) % 700) + 1, 3] = value
    assert head(embeddings, labels).isnan().all()
    assert (head.predict(embeddings, 3)[1] == -1).all()


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("algorithm", ["sgd", "momentum", "nesterov", "adamw"])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_apply_update_matches_pytorch_including_stochastic_rounding(algorithm, dtype, state_dtype):
    num_moments = {"sgd": 0, "adamw": 2}.get(algorithm, 1)
    initial_tensors = [
        torch.randn(37, 50).T.to(dtype),
        torch.randn(50, 37).to(state_dtype),
        torch.rand(50, 37).to(state_dtype),
    ][: 1 + num_moments]
    gradient, mask = torch.randn(45, 37), torch.rand(45) < 0.7

    def make_step(exp_avg=None, exp_avg_sq=None):
        return OptimizerStep(
            exp_avg=exp_avg,
            exp_avg_sq=exp_avg_sq,
            grad_scale=torch.tensor(0.5),
            lr=0.1,
            weight_decay=0.2,
            beta1=0.9,
            beta2=0.99,
            eps=1e-3,
            bias_corrections=torch.tensor([0.3, 0.1]),
            nesterov=algorithm == "nesterov",
            rounding_key=torch.tensor(2**40 - 900),
        )

    weight, *moments = actual_tensors = [tensor.clone() for tensor in initial_tensors]
    cpu.apply_update(make_step(*moments), weight, 3, 48, gradient, mask)
    weight, *moments = expected_tensors = [tensor.clone() for tensor in initial_tensors]
    update_rows_(make_step(*moments), weight, slice(3, 48), gradient.clone(), mask)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(actual.dtype).eps, atol=1e-6)
        # A difference in the last float32 bit can change the direction in which an element is rounded.
        assert actual.dtype == torch.float32 or (actual != expected).float().mean() < 0.01


def test_apply_update_rejects_state_of_wrong_shape():
    head = make_head(30, 8)
    optimizer, initial_weight = fastloss.optim.SGD(head, 0.1, momentum=0.9), head.weight.detach().clone()
    step = OptimizerStep(torch.zeros(20, 8), None, grad_scale=torch.ones(()), lr=0.1, weight_decay=0.1, beta1=0.9)
    with pytest.raises(ValueError, match=r"weight's shape \(30, 8\).*\(20, 8\)"):
        cpu.apply_update(step, head.weight.detach(), 0, 30, None, None)
    optimizer.state[head.weight]["momentum_buffer"] = step.exp_avg
    head(*make_batch(head, 4)).backward()
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()
    assert torch.equal(head.weight, initial_weight)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(("k", "sub_centers"), [(1, 1), (5, 2), (30, 1), (200, 1), (1000, 1)])
@pytest.mark.parametrize("center_std", [1, 1e-3], ids=["separated", "below_16_bit_precision"])
def test_predict_has_float32_precision(k, sub_centers, center_std):
    head = make_head(1000, 35, sub_centers=sub_centers, compute_dtype=torch.bfloat16)
    head.weight.data = torch.randn(35) + center_std * torch.randn_like(head.weight)
    embeddings = torch.randn(70, 35)
    center_cosines = F.linear(F.normalize(embeddings.double()), F.normalize(head.weight.double()))
    class_cosines = center_cosines.view(70, 1000, -1).amax(2)
    with use_num_threads(3):
        cosines, classes = head.predict(embeddings, k)
    for actual in (cosines.double(), class_cosines.gather(1, classes)):
        torch.testing.assert_close(actual, class_cosines.topk(k).values, rtol=0, atol=1e-6)
    assert (classes.sort().values.diff() > 0).all()


@pytest.mark.usefixtures("vector_width")
def test_nearest_class_ties_resolve_to_lowest_index():
    head = make_head(900, 20)
    head.weight.data[100:] = head.weight.data[100]
    embeddings = head.weight.detach()[[100, 100]]
    assert head.predict(embeddings, 4)[1].tolist() == [[100, 101, 102, 103]] * 2
    head(embeddings, torch.tensor([0, 100]))
    assert head.stats.nearest_class.tolist() == [100, 101]


@pytest.mark.parametrize("k", [1, 4])
def test_predict_compiles_with_fullgraph(k):
    head, embeddings = make_head(300, 8), torch.randn(5, 8)
    compiled_predict = torch.compile(head.predict, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled_predict(embeddings, k), head.predict(embeddings, k)))


def test_smoothing_with_mining_calls_each_kernel_once_eager_and_compiled(monkeypatch):
    call_kernel, kernel_names = cpu.call_kernel, []

    def record_call(name, *structs):
        kernel_names.append(name)
        return call_kernel(name, *structs)

    monkeypatch.setattr(cpu, "call_kernel", record_call)
    head = make_head(300, 24, mining="mv", label_smoothing=0.2)
    embeddings, labels = make_batch(head, 9)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-5)
    expected = compute_results(copy_head(head), embeddings.double(), labels)
    assert_close(compute_results(head, embeddings, labels), expected)
    head.compile(fullgraph=True, backend="aot_eager")
    assert_close(compute_results(head, embeddings, labels), expected)
    assert kernel_names == ["compute_forward", "compute_weight_gradient"] * 2


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.1, "sample_rate": 0.5}, ALL_OPTIONS], ids=["sampled_smoothing", "all_options"]
)
@pytest.mark.parametrize("order", [1, 2])
def test_scaled_lazy_gradient_and_its_norm_match_reference(options, order):
    head = make_head(700, 24, **options)
    embeddings, labels = make_batch(head, 9)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-5)
    expected = compute_results(copy_head(head), embeddings.double(), labels)[2] * 3
    _optimizer = fastloss.optim.SGD(head, 0.1)
    head(embeddings, labels).backward()
    gradient = head.weight.grad.mul_(3)
    actual_norm, expected_norm = torch.linalg.vector_norm(gradient, order), torch.linalg.vector_norm(expected, order)
    assert compute_relative_error(actual_norm, expected_norm) < 1e-5
    assert gradient.state.dense is None
    assert compute_relative_error(gradient.state.materialize(), expected) < 1e-4


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("samples", ["distinct", "repeated_and_ignored", "at_centers"])
def test_gradient_norm_with_batch_smaller_than_embedding_size(samples, dtype):
    """This norm comes from a smaller matmul, which must handle a rank-deficient batch and radial gradients."""
    head = make_head(700, 75, margin=fastloss.CosFace(1.0), scale=16.0, sub_centers=2, compute_dtype=dtype)
    embeddings, labels = make_batch(head, 21)
    if samples == "repeated_and_ignored":
        embeddings[5:15], labels[2] = embeddings[4], -100
    elif samples == "at_centers":
        embeddings = head.weight.detach()[2 * labels] * (1 + 1e-3 * torch.randn(21, 75))
    _optimizer = fastloss.optim.SGD(head, 0.1)
    head(embeddings, labels).backward()
    actual = torch.linalg.vector_norm(head.weight.grad)
    expected = head.weight.grad.state.materialize().double().norm()
    assert compute_relative_error(actual, expected) < 1e-6 + torch.finfo(dtype).eps / 2


def test_kernels_restore_flush_to_zero_mode():
    head = make_head(30, 8)
    compute_results(head, *make_batch(head, 4))
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.usefixtures("cold_selection_caches")
@pytest.mark.parametrize(
    ("platform", "capabilities", "accelerated_dtypes"),
    [
        ("linux", {}, []),
        ("linux", {"amx_bf16": True}, [torch.bfloat16]),
        ("linux", {"amx_bf16": True, "amx_fp16": True}, HALF_DTYPES),
        ("darwin", {}, DTYPES),
    ],
    ids=["no_amx", "amx_bf16", "amx_bf16_fp16", "macos"],
)
def test_select_backend_prefers_native_without_matrix_accelerator(
    platform, capabilities, accelerated_dtypes, monkeypatch
):
    try_load_library()  # for the real platform
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    weight = torch.zeros(3, 4)
    for compute_dtype in [*DTYPES, torch.float64]:
        expected = "chunked" if compute_dtype in (*accelerated_dtypes, torch.float64) else "native"
        assert backends.select_backend("auto", weight, torch.float32, compute_dtype) == expected
    assert backends.select_backend("native", weight, torch.float32, torch.bfloat16) == "native"


@pytest.mark.usefixtures("cold_selection_caches")
@pytest.mark.skipif(sys.platform == "darwin", reason="backend='auto' does not try the native backend on macOS")
def test_missing_compiler_warns_once_for_auto_and_raises_for_native(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOSS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    head = fastloss.MarginSoftmaxLoss(30, 8)
    embeddings, labels = make_batch(head, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            actual = compute_results(head, embeddings, labels)
            assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))
    assert ["no-such-compiler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match=r"backend='native' cannot run: found no C\+\+ compiler"):
        copy_head(head, "native", torch.float32)(embeddings, labels)


@pytest.mark.parametrize(
    ("dtype_or_device", "message"),
    [(torch.float64, "got float64"), ("meta", "needs CPU tensors")],
    ids=["float64", "meta"],
)
def test_native_backend_rejects_unsupported_dtype_or_device(dtype_or_device, message):
    head, embeddings = make_head(30, 8).to(dtype_or_device), torch.zeros(2, 8).to(dtype_or_device)
    with pytest.raises(ValueError, match=message):
        head(embeddings, torch.zeros(2, dtype=torch.int64, device=embeddings.device))
