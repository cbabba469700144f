"""Benchmark search_gallery against faiss, and the metrics against their matmuls: python -m benchmarks.search"""

import argparse
import functools
import itertools
import resource
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import describe_platform, format_table, time_interleaved
from fastloss import metrics, search_gallery

MATMUL_BLOCK_SIZE = 2048
SAMPLES_PER_CLASS = 20


def make_embeddings(row_count: int, embedding_size: int) -> tuple[Tensor, Tensor]:
    """Returns normalized embeddings and their labels. It works in place, which leaves the peak memory at their size."""
    labels = torch.randint(max(2, row_count // SAMPLES_PER_CLASS), (row_count,))
    centers = torch.randn(int(labels.max()) + 1, embedding_size) * (4 / embedding_size**0.5) ** 0.5
    embeddings = torch.randn(row_count, embedding_size)
    for rows, row_labels in zip(embeddings.split(4096), labels.split(4096), strict=True):
        F.normalize(rows.add_(centers[row_labels]), out=rows)
    return embeddings, labels


def benchmark_search(options: argparse.Namespace) -> str:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    gallery = make_embeddings(options.gallery_size, options.embedding_size)[0].numpy()
    index, rows = faiss.IndexFlatIP(options.embedding_size), []
    index.add(gallery)
    for query_count, k in itertools.product(options.queries, options.k):
        queries = F.normalize(torch.randn(query_count, options.embedding_size)).numpy()
        cases: dict[str, Callable[[], object]] = {
            "fastloss": functools.partial(search_gallery, queries, gallery, k),
            "faiss": functools.partial(index.search, queries, k),
        }
        actual, baseline = (timing.median for timing in time_interleaved(cases, "cpu", options.seconds).values())
        rows.append([query_count, k, f"{1e3 * actual:,.1f}", f"{1e3 * baseline:,.1f} ({baseline / actual:.2f}x)"])
    return format_table(["queries", "k", "search_gallery, ms", "IndexFlatIP, ms"], rows)


def multiply_blocks(x: Tensor, y: Tensor) -> None:
    """The bare float32 matmul, into one buffer. If `x` is `y`, it computes only the blocks of the upper triangle."""
    buffer = x.new_empty(MATMUL_BLOCK_SIZE**2)
    for (i, rows), (j, columns) in itertools.product(*(enumerate(each.split(MATMUL_BLOCK_SIZE)) for each in (x, y))):
        if x is not y or i <= j:
            torch.mm(rows, columns.T, out=buffer[: len(rows) * len(columns)].view(len(rows), -1))


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def benchmark_metric(name: str, options: argparse.Namespace) -> str:
    """Times one call. The extra memory is the growth of the peak resident set, which Linux reports in KB."""
    is_verification, query_count = name == "verification", max(options.queries)
    row_count = options.num_embeddings if is_verification else options.gallery_size + query_count
    x, labels = make_embeddings(row_count, options.embedding_size)
    metrics.evaluate_verification(x[:2000], labels[:2000] % 10)  # builds the kernel
    queries, gallery = (x, x) if is_verification else (x[:query_count], x[query_count:])
    query_labels = labels[:query_count].index_fill(0, torch.arange(0, query_count, 10), -1)  # some are impostors
    arguments = (x, labels) if is_verification else (queries, query_labels, gallery, labels[query_count:])
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = measure_seconds(getattr(metrics, f"evaluate_{name}"), *arguments)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1024
    matmul_seconds = measure_seconds(multiply_blocks, queries, gallery)
    row = [name, f"{seconds:.2f}", f"{matmul_seconds:.2f}", f"{seconds / matmul_seconds:.2f}x", f"{megabytes:.0f}"]
    return format_table(["metric", "s", "matmul, s", "ratio", "extra memory, MB"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description="Times search_gallery or a metric on the CPU.")
    parser.add_argument("section", choices=["search", "verification", "retrieval", "identification"])
    parser.add_argument("--embedding-size", type=int, default=512)
    parser.add_argument("--gallery-size", type=int, default=200_000)
    parser.add_argument("--num-embeddings", type=int, default=100_000, help="for verification")
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 1000], help="the numbers of queries")
    parser.add_argument("-k", type=int, nargs="+", default=[10])
    parser.add_argument("--seconds", type=float, default=1.0, help="measurement time for each row of the search table")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_platform("cpu"), end="\n\n")
    print(benchmark_search(options) if options.section == "search" else benchmark_metric(options.section, options))


if __name__ == "__main__":
    main()
