"""Times fastloss in each mode of use, with each option, and at sizes up to the largest that fits in memory.

python -m benchmarks.sweep modes options targets sizes predict
"""

import argparse
import functools
import gc
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastloss
from benchmarks import peers
from benchmarks.timing import describe_platform, format_table, time_interleaved
from benchmarks.workload import PRECISIONS, Case, Workload, measure_peak_bytes, parse_size

TOP_K_VALUES = (1, 5, 100)
COMMON_SIZES = [
    "751x64x2048",
    "1000x32x128",
    "1000x128",
    "1000x4096",
    "10007x333x200",
    "10000x128",
    "85742x128",
    "30000x256x1024",
    "100000x100",
    "100000x1000",
]
GPU_SIZES = ["1000000x128", "1000000x1000", "300000x4096", "4000000x1024", "10000000x1000", "16000000x1024"]
CPU_SIZES = ["1000000x100"]


class CustomMargin(fastloss.Margin):
    def forward(self, cosine: Tensor) -> Tensor:
        return cosine - 0.35 * torch.sigmoid(3 * cosine)


def _capture_cuda_graph(case: Case) -> Case:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case()
    with torch.cuda.graph(graph):
        case()

    def replay_graph(captured_case: Case = case) -> None:  # the default keeps the graph's tensors alive
        graph.replay()

    return replay_graph


def build_mode_cases(workload: Workload) -> dict[str, Case]:
    """Training with each optimizer, compilation, the functional API, and inference."""
    head, eval_head, frozen_head, compiled_head, adamw_head, clipped_head = (workload.build_head() for _ in range(6))
    rmsprop_head = workload.build_head()
    torch_sgd, embeddings = workload.build_torch_sgd(workload.weight), workload.embeddings
    frozen_head.weight = torch.nn.Parameter(workload.weight.detach(), requires_grad=False)
    compiled_head.compile(fullgraph=True, dynamic=False)
    clipped_sgd = workload.build_fused_sgd(clipped_head)

    def clip_gradient(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(clipped_head.weight, 5.0)

    clipped_sgd.register_step_pre_hook(clip_gradient)

    def compute_functional_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        return fastloss.margin_softmax_loss(embeddings, workload.weight, labels, compute_dtype=workload.compute_dtype)

    def build_inference_case(case: Case) -> Case:
        return torch.no_grad()(workload.autocast()(case))

    build_case, build_head_case = workload.build_case, workload.build_head_case
    cases = {
        "step, fused SGD": build_head_case("fused"),
        "step, fused SGD with clipping": build_case(clipped_head, clipped_sgd),
        "step, fused AdamW": build_case(adamw_head, fastloss.optim.AdamW(adamw_head, 1e-6)),
        "step, RiemannianRMSprop": build_case(rmsprop_head, fastloss.optim.RiemannianRMSprop(rmsprop_head, 1e-6)),
        "step, torch.optim.SGD": build_head_case("torch"),
        "step, fused SGD, compiled": build_case(compiled_head, workload.build_fused_sgd(compiled_head)),
        "step, sampled 0.1, torch.optim.SGD": build_head_case("torch", sample_rate=0.1),
        "step, sampled 0.1, fused SGD": build_head_case("fused", sample_rate=0.1),
        "step, sampled 0.1, lazy SGD": build_head_case("lazy", sample_rate=0.1),
        "step, RepFace, sampled 0.1, lazy SGD": build_head_case(
            "lazy", head_type=fastloss.RepFaceLoss, sample_rate=0.1
        ),
        "forward and backward, module": build_head_case(None),
        "forward and backward, function": build_case(compute_functional_loss, torch_sgd, step=False),
        "forward and backward, frozen weight": build_case(frozen_head, torch_sgd, step=False),
        "eval loss": build_inference_case(lambda: eval_head.eval()(embeddings, workload.labels)),
        "predict, k=1": build_inference_case(lambda: head.predict(embeddings)),
        "predict, k=5": build_inference_case(lambda: head.predict(embeddings, 5)),
    }
    if workload.device.type == "cuda":
        cases["step, fused SGD, CUDA graph"] = _capture_cuda_graph(build_head_case("fused"))
        cases["step, sampled 0.1, lazy SGD, CUDA graph"] = _capture_cuda_graph(build_head_case("lazy", sample_rate=0.1))
    return cases


def build_option_cases(workload: Workload) -> dict[str, Case]:
    """The forward and backward passes with each margin, mining method and loss option."""
    margins = [fastloss.CosFace(), fastloss.CombinedMargin(0.3, 0.2), fastloss.SphereFace(), fastloss.AdaFace()]
    margins += [fastloss.MagFace(), fastloss.ElasticFace(), fastloss.Circle(), CustomMargin()]
    options_by_name: dict[str, dict[str, Any]] = {
        "ArcFace": {},
        **{type(margin).__name__: {"margin": margin} for margin in margins},
        "SphereFace2": {"head_type": fastloss.SphereFace2Loss},
        "MVSoftmax": {"mining": fastloss.MVSoftmax()},
        "CurricularFace": {"mining": fastloss.CurricularFace()},
        "inter-class filter": {"interclass_threshold": 0.4},
        "label smoothing": {"label_smoothing": 0.1},
        "label smoothing with mining": {"label_smoothing": 0.1, "mining": fastloss.MVSoftmax()},
        "3 sub-centers": {"sub_centers": 3},
        "RepFace, correcting": {"head_type": fastloss.RepFaceLoss},
    }
    cases = {name: workload.build_head_case(None, **options) for name, options in options_by_name.items()}
    head = workload.build_head(fastloss.RepFaceLoss, correction_start="auto")
    head.share.fill_(-1e30)  # keeps the running top-1 rate below the threshold at which correction starts
    cases["RepFace, cleaning"] = workload.build_case(head, workload.build_torch_sgd(workload.weight), step=False)
    return cases


def build_target_cases(workload: Workload) -> dict[str, Case]:
    """Whole steps with per-class margins, class and sample weights, mixed labels, and the inter-top-k penalty."""
    per_class = torch.rand(workload.num_classes, device=workload.device)
    per_sample = torch.rand(len(workload.labels), device=workload.device)
    mixed_labels = torch.stack([workload.labels, workload.labels.flip(0)], 1)
    label_weights = torch.stack([per_sample, 1 - per_sample], 1)

    def build_case(
        labels: Tensor = workload.labels, call_options: dict[str, Tensor] | None = None, **options: Any
    ) -> Case:
        head = fastloss.MarginSoftmaxLoss(*workload.weight.shape, compute_dtype=workload.compute_dtype, **options)
        head.to(workload.device).weight = workload.weight
        return workload.build_case(lambda x, _: head(x, labels, **call_options or {}), workload.build_fused_sgd(head))

    return {
        "ArcFace": build_case(),
        "per-class margins": build_case(margin=fastloss.ArcFace(per_class / 2)),
        "class and sample weights": build_case(call_options={"sample_weights": per_sample}, class_weights=per_class),
        "two mixed labels": build_case(mixed_labels, {"label_weights": label_weights}),
        "InterTopK(5)": build_case(mining=fastloss.InterTopK(5)),
    }


CASE_BUILDERS = {"modes": build_mode_cases, "options": build_option_cases, "targets": build_target_cases}


def _measure_relative_times(workload: Workload, table_name: str, seconds: float) -> list[list[str]]:
    timings = time_interleaved(CASE_BUILDERS[table_name](workload), workload.device, seconds)
    baseline = next(iter(timings.values())).median
    return [
        [name, f"{timing.median * 1e3:.2f}", f"{timing.spread * 1e3:.2f}", f"{timing.median / baseline:.2f}"]
        for name, timing in timings.items()
    ]


def _measure_predict(workload: Workload, seconds: float) -> list[str]:
    head, embeddings = workload.build_head(), workload.embeddings.detach()
    row = [f"{workload.num_classes:,}", *map(str, embeddings.shape)]

    def predict_dense(k: int) -> object:
        return F.linear(F.normalize(embeddings), F.normalize(workload.weight)).topk(k)

    for k in TOP_K_VALUES:
        cases: dict[str, Case] = {
            "fastloss": functools.partial(head.predict, embeddings, k),
            "dense": functools.partial(predict_dense, k),
        }
        with torch.no_grad(), workload.autocast(is_peer=True):
            timings = time_interleaved(cases, workload.device, seconds)
        median = timings["fastloss"].median
        row.append(f"{median * 1e3:.2f} ({timings['dense'].median / median:.2f})")
    return row


def _measure_step(workload: Workload, seconds: float, max_dense_elements: float) -> list[str]:
    batch_size, embedding_size = workload.embeddings.shape
    cases = {
        "ArcFace": workload.build_head_case("fused"),
        "RepFace": workload.build_head_case("fused", head_type=fastloss.RepFaceLoss),
    }
    if workload.num_classes * (batch_size + embedding_size) <= max_dense_elements:
        cases["eager"] = workload.build_peer_case(peers.compute_eager_loss)
    timings = time_interleaved(cases, workload.device, seconds)
    peak_bytes = measure_peak_bytes(cases["ArcFace"], workload.device)
    row = [f"{workload.num_classes:,}", str(batch_size), str(embedding_size)]
    for median in (timings["ArcFace"].median, timings["RepFace"].median):
        speedup = f" ({timings['eager'].median / median:.2f})" if "eager" in timings else ""
        row.append(f"{median * 1e3:.2f}{speedup}")
    return [*row, f"{peak_bytes / 2**20:.0f}", f"{peak_bytes / (2 * workload.weight.nbytes):.0%}"]


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=[*CASE_BUILDERS, "sizes", "predict"])
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16" if has_gpu else "fp32")
    parser.add_argument(
        "--at", default="1000000x1024" if has_gpu else "50000x256", help="CxB or CxBxD, for modes, options and targets"
    )
    parser.add_argument("--sizes", nargs="+", default=COMMON_SIZES + (GPU_SIZES if has_gpu else CPU_SIZES))
    parser.add_argument("--seconds", type=float, default=0.3)
    arguments = parser.parse_args()

    def build_workload(size: str) -> Workload:
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        return Workload(*parse_size(size), arguments.precision, arguments.device)

    print(f"{describe_platform(arguments.device)}, {arguments.precision}")
    for name in arguments.tables:
        title = name.title()
        if name == "sizes":
            header = ["C", "B", "D", "ArcFace ms (speedup over eager)", "RepFace ms (speedup over eager)"]
            header += ["peak MiB", "peak / (weight + momentum)"]
            max_dense_elements = 2e9 if has_gpu else 7e8
            rows = [
                _measure_step(build_workload(size), arguments.seconds, max_dense_elements) for size in arguments.sizes
            ]
        elif name == "predict":
            header = ["C", "B", "D", *(f"k={k}: ms (speedup over dense topk)" for k in TOP_K_VALUES)]
            rows = [_measure_predict(build_workload(size), arguments.seconds) for size in arguments.sizes]
        else:
            title += f" at {arguments.at}"
            header = ["case", "median ms", "IQR ms", "ratio to the first case"]
            rows = _measure_relative_times(build_workload(arguments.at), name, 5 * arguments.seconds)
        print(f"\n## {title}\n\n{format_table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
