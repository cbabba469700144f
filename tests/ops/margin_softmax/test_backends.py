"""The fused backends against the float64 reference. Without a GPU, Triton's interpreter runs the kernels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloss
from fastloss.ops.margin_softmax import chunked, workspace
from fastloss.ops.margin_softmax.backends import get_backend
from fastloss.ops.margin_softmax.triton import config
from fastloss.ops.margin_softmax.triton import plan as triton_plan
from fastloss.ops.margin_softmax.triton.grad_x import split_k_reduce_kernel
from tests.heads import (
    FUSED_BACKENDS,
    HALF_DTYPES,
    MARGINS,
    MINING,
    assert_close,
    compute_relative_error,
    compute_results,
    copy_head,
    ignore_near_thresholds,
    make_batch,
)
from tests.native import widths
from tests.ops.margin_softmax.forward_args import make_forward_args

# Sizes around tile boundaries. The interpreter has tiles of 16 and chunks of 64; a GPU has tiles of up to 256.
HAS_GPU = torch.cuda.is_available()
BATCH_SIZES = st.sampled_from([1, 2, 63, 129, 300] if HAS_GPU else [1, 2, 15, 17, 33])
CLASS_COUNTS = st.sampled_from([2, 3, 127, 128, 129, 1000, 4099] if HAS_GPU else [2, 3, 15, 16, 17, 65, 131])
EMBEDDING_SIZES = st.sampled_from([24, 200] if HAS_GPU else [3, 16, 24, 40])
OPTIONS = [
    *({"margin": name} for name in MARGINS),
    {"mining": "mv"},
    {"mining": "curricular", "margin": "cos"},
    {"mining": "mv", "margin": "own", "scale": 400.0},
    {"scale": 0.5},
    {"sub_centers": 3},
    {"sub_centers": 11, "num_classes": 60, "scale": 200.0},
    {"sub_centers": 2, "mining": "mv", "sample_rate": 0.6},
    {"sample_rate": 0.3},
    {"interclass_threshold": 0.4},
    {"label_smoothing": 0.1},
    {"label_smoothing": 0.1, "sample_rate": 0.5, "margin": "mag"},
    {"label_smoothing": 0.2, "mining": "curricular", "sub_centers": 2, "interclass_threshold": 0.6},
]


@pytest.fixture(params=FUSED_BACKENDS + ([] if HAS_GPU else [f"native, {width}" for width in widths.NON_HOST_WIDTHS]))
def backend(request, monkeypatch):
    """Every fused backend, and the native backend at the vector widths of other CPUs."""
    name, _, width = request.param.partition(", ")
    if width:
        widths.patch_library(width, monkeypatch)
    return name


def make_head(device, backend, num_classes=150, embedding_size=24, margin="arc", mining=None, **options):
    margin, mining = MARGINS[margin](), MINING[mining]()
    return fastloss.MarginSoftmaxLoss(
        num_classes, embedding_size, margin=margin, mining=mining, backend=backend, device=device, **options
    )


def format_options(options):
    return ",".join(f"{name}={value}" for name, value in options.items()) or "default"


def convert_layout(tensor, layout):
    if layout == "transposed":
        return tensor.T.contiguous().T
    if layout == "sliced":
        return tensor.new_full((2 * tensor.shape[0], 2 * tensor.shape[1] + 1), torch.nan)[::2, 1::2].copy_(tensor)
    return tensor


def assert_within_twice_dense_error(actual_results, dense_results, expected_results, eps):
    """`dense_results` are those of the reference backend at the precision of `actual_results`."""
    for actual, dense, expected in zip(actual_results, dense_results, expected_results, strict=True):
        assert compute_relative_error(actual, expected) <= 2 * compute_relative_error(dense, expected) + eps


def assert_close_for_dtype(actual_results, dense_results, expected_results, compute_dtype):
    if compute_dtype == torch.float32:
        assert_close(actual_results, expected_results, 1e-4)
    else:
        assert_within_twice_dense_error(actual_results, dense_results, expected_results, torch.finfo(compute_dtype).eps)


@given(
    batch_size=BATCH_SIZES,
    num_classes=CLASS_COUNTS,
    embedding_size=EMBEDDING_SIZES,
    layout=st.sampled_from(["contiguous", "transposed", "sliced"]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignored_fraction=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_backend_matches_reference_over_shapes_strides_and_reductions(
    backend, device, batch_size, num_classes, embedding_size, layout, reduction, ignored_fraction, seed
):
    torch.manual_seed(seed)
    head = fastloss.MarginSoftmaxLoss(num_classes, embedding_size, reduction=reduction, backend=backend, device=device)
    embeddings, labels = make_batch(head, batch_size)
    labels = ignore_near_thresholds(head, embeddings, labels, 0)
    is_ignored = torch.rand(batch_size, device=device) < ignored_fraction
    embeddings[is_ignored], labels[is_ignored] = torch.nan, -100
    head.weight.data, embeddings = convert_layout(head.weight.data, layout), convert_layout(embeddings, layout)
    labels = labels.repeat_interleave(2)[::2]
    loss_grad = torch.randn(batch_size, device=device) if reduction == "none" and seed % 2 else None
    reference = copy_head(head)
    actual = compute_results(head, embeddings, labels, loss_grad)
    assert_close(actual, compute_results(reference, embeddings.double(), labels, loss_grad))
    assert torch.equal(head.stats.nearest_class, reference.stats.nearest_class)
    for name in ("accuracy", "target_cosine", "nearest_cosine"):
        torch.testing.assert_close(getattr(head.stats, name), getattr(reference.stats, name), check_dtype=False)


@pytest.mark.parametrize("options", OPTIONS, ids=format_options)
def test_backend_matches_reference_with_options(backend, device, options):
    batch_size, num_classes = 19, 150
    if backend == "triton" and not HAS_GPU:  # two batch tiles and two chunks; no Triton kernel depends on the margin
        batch_size, num_classes = (6, 40) if options.keys() == {"margin"} else (17, 70)
    head = make_head(device, backend, **{"num_classes": num_classes} | options)
    reference = copy_head(head)
    for training in (True, True, False) if options.get("margin") in ("ada", "elastic") else (True,):
        embeddings, labels = make_batch(head.train(training), batch_size)
        labels = ignore_near_thresholds(head, embeddings, labels, 1e-5)
        actual = compute_results(head, embeddings, labels)
        assert_close(actual, compute_results(reference.train(training), embeddings.double(), labels))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("dtype_source", ["autocast", "compute_dtype", "inputs"])
@settings(max_examples=3)
@given(
    options=st.sampled_from([{}, {"mining": "mv"}, {"mining": "curricular"}, {"scale": 8.0}, {"scale": 300.0}]),
    loss_scale=st.sampled_from([1.0, 1e-6, 65536.0]),
    seed=st.integers(0, 1000),
)
def test_half_precision_error_is_within_twice_dense_error(
    backend, device, dtype, dtype_source, options, loss_scale, seed
):
    torch.manual_seed(seed)
    head = make_head(device, backend, 1500 if HAS_GPU else 90, 200 if HAS_GPU else 32, **options)
    embeddings, labels = make_batch(head, 129 if HAS_GPU else 24)
    if dtype_source == "compute_dtype":
        head.compute_dtype = dtype
    elif dtype_source == "autocast":
        embeddings = embeddings.to(dtype)
    else:
        head, embeddings, loss_scale = head.to(dtype), embeddings.to(dtype), 1.0
    labels = ignore_near_thresholds(head, embeddings, labels, torch.finfo(dtype).eps)
    if dtype_source == "autocast" and dtype == torch.float16:
        loss_scale = 16.0  # the gradient of the embeddings is itself float16
    loss_grad = torch.tensor(loss_scale, device=device)
    expected = compute_results(copy_head(head), embeddings.double(), labels, loss_grad)
    dense_head = copy_head(head, dtype=head.weight.dtype)
    # A dense float16 backward pass would overflow or underflow under `loss_scale`, so its results are scaled instead.
    scale_afterward = dtype == torch.float16 and dtype_source == "compute_dtype"
    with torch.autocast(device.type, dtype, enabled=dtype_source == "autocast"):
        actual = compute_results(head, embeddings, labels, loss_grad)
        dense = compute_results(dense_head, embeddings, labels, None if scale_afterward else loss_grad)
    if scale_afterward:
        dense[1:] = [gradient * loss_grad for gradient in dense[1:]]
    assert [tensor.dtype for tensor in actual] == [torch.float32, embeddings.dtype, head.weight.dtype]
    assert_within_twice_dense_error(actual, dense, expected, torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", ["chunked", "triton"])
@pytest.mark.parametrize("options", [{}, {"mining": "mv", "sub_centers": 2}, {"sample_rate": 0.7}], ids=format_options)
@pytest.mark.parametrize("num_cached_chunks", [0, 2])
def test_backend_matches_reference_with_recomputed_chunks(backend, device, options, num_cached_chunks, monkeypatch):
    is_interpreted = backend == "triton" and not HAS_GPU
    head = make_head(device, backend, 150 if is_interpreted else 3000, **options)
    embeddings, labels = make_batch(head, 7 if is_interpreted else 20)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-5)
    chunk_size, plans = 32 if is_interpreted else 256, []

    def fit_small_chunks(args, *limits):
        plan = workspace.fit_chunks(args, *limits)
        plan = plan._replace(
            chunk_size=chunk_size,
            num_chunks=-(-args.num_sampled_classes // chunk_size),
            num_cached_chunks=num_cached_chunks,
            exp_bytes=plan.exp_bytes // plan.chunk_size * chunk_size,
        )
        plans.append(plan)
        return plan

    monkeypatch.setattr(triton_plan if backend == "triton" else chunked, "fit_chunks", fit_small_chunks)
    monkeypatch.setattr(triton_plan, "_plans", {})
    reference = copy_head(head)
    assert_close(compute_results(head, embeddings, labels), compute_results(reference, embeddings.double(), labels))
    assert plans[0].num_chunks > 3


@pytest.mark.skipif(HAS_GPU, reason="on a GPU, the other tests use these tile sizes")
@pytest.mark.parametrize(
    ("capability", "dtype", "batch_size", "options"),
    [
        (90, torch.bfloat16, 131, {}),
        (90, torch.float16, 20, {"mining": "mv"}),
        (80, torch.float16, 20, {"sub_centers": 2, "sample_rate": 0.8}),
        (89, torch.float32, 20, {}),
    ],
    ids=["sm90_bfloat16", "sm90_float16_mining", "sm80_float16_sampled", "sm89_float32"],
)
def test_triton_matches_reference_with_gpu_tile_sizes(capability, dtype, batch_size, options, monkeypatch):
    monkeypatch.setattr(config, "get_device_properties", lambda device: config.DeviceProperties(capability, 2))
    monkeypatch.setattr(config, "MAX_TILES_PER_CHUNK", 4)
    monkeypatch.setattr(config, "_get_default_config", config._get_default_config.__wrapped__)
    head = make_head("cpu", "triton", 650, 300, compute_dtype=dtype, scale=30.0, **options)
    embeddings, labels = make_batch(head, batch_size)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-4)
    expected = compute_results(copy_head(head), embeddings.double(), labels)
    dense = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels)
    assert_close_for_dtype(compute_results(head, embeddings, labels), dense, expected, dtype)


def test_backend_matches_reference_with_repeated_labels_and_nearest_class(backend, device):
    head, batch_size = make_head(device, backend, 40), 3000 if HAS_GPU else 70
    embeddings = head.weight.detach()[7] + 0.003 * torch.randn(batch_size, 24, device=device)
    labels = torch.randint(3, (batch_size,), device=device)
    actual = compute_results(head, embeddings, labels)
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))


def test_backend_keeps_relative_accuracy_for_small_loss(backend, device):
    head = make_head(device, backend, 20, 64, margin="cos", scale=30.0)
    labels = torch.arange(8, device=device)
    embeddings = head.weight.detach()[labels] + 0.003 * torch.randn(8, 64, device=device)
    actual = compute_results(head, embeddings, labels)
    assert actual[0] < 1e-2
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))


def test_split_k_reduce_kernel_with_several_blocks_of_splits(device):
    partial, grad_x, zeros = torch.randn(5, 3, 16, device=device), *torch.zeros(2, 3, 16, device=device)
    launch = split_k_reduce_kernel.bind(
        grad_x.device, (3,), batch_size=3, num_splits=5, D=16, D_PADDED=16, SUM_LOGITS=False, BLOCK_D=16, BLOCK_SPLITS=2
    )
    launch(
        partial_ptr=partial,
        exp_offsets_ptr=zeros,
        lse_ptr=zeros,
        scale_ptr=torch.ones((), device=device),
        grad_x_ptr=grad_x,
    )
    torch.testing.assert_close(grad_x, partial.sum(0))


def test_chunked_matches_reference_in_float64(device):
    head = make_head(device, "chunked", 5000, mining="mv", dtype=torch.float64)
    embeddings, labels = make_batch(head, 30)
    actual = compute_results(head, embeddings.double(), labels)
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels), 1e-12)


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("max_workspace", [None, 2**29])
def test_triton_is_accurate_and_deterministic_with_many_classes(device, dtype, max_workspace):
    head = make_head(device, "triton", 300_007, 512, compute_dtype=dtype, max_workspace=max_workspace)
    embeddings, labels = make_batch(head, 700)
    actual = compute_results(head, embeddings, labels)
    expected = compute_results(copy_head(head), embeddings.double(), labels)
    assert all(map(torch.equal, actual, compute_results(head, embeddings, labels)))
    dense = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels)
    assert_close_for_dtype(actual, dense, expected, dtype)


@pytest.mark.gpu
def test_triton_float32_uses_tf32_setting(device, request):
    head = make_head(device, "triton", 1500, 200)
    embeddings, labels = make_batch(head, 129)
    expected = compute_results(copy_head(head), embeddings.double(), labels)
    full_precision = compute_results(head, embeddings, labels)
    matmul, initial_precision = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", initial_precision))
    matmul.fp32_precision = "tf32"
    actual = compute_results(head, embeddings, labels)
    dense = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels)
    assert compute_relative_error(actual[2], expected[2]) > 2 * compute_relative_error(full_precision[2], expected[2])
    assert_within_twice_dense_error(actual, dense, expected, 2**-10)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("masked_count", [0, 1, 17, 40])
def test_find_nearest_negatives_searches_only_samples_in_mask(backend, device, masked_count):
    weight, labels = torch.randn(131, 24, device=device), torch.randint(131, (40,), device=device)
    nearest_classes = (labels + torch.randint(1, 131, (40,), device=device)) % 131
    centers = F.normalize(weight)
    x = F.normalize(centers[nearest_classes] + 0.1 * centers[labels])
    mask = torch.randperm(40, device=device) < masked_count
    cosines, classes = get_backend(backend).find_nearest_negatives(
        make_forward_args(x, x, labels, weight, backend), mask
    )
    assert torch.equal(classes, nearest_classes.where(mask, -1))
    torch.testing.assert_close(cosines, (x * centers[nearest_classes]).sum(1).where(mask, -torch.inf))
