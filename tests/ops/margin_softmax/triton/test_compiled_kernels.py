"""The kernels that a step launches, compiled for real architectures without a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.compiled import CASES, measure_resources

# The limit for one program, in bytes, by compute capability.
MAX_SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
MATMUL_KERNELS = {"logits_kernel", "grad_x_kernel", "grad_weight_kernel"}
# sm_80 and sm_89 have the same tiles and matmul instruction, so each case is compiled for one of them.
SM80_CASES = ["bf16", "fp16", "reid", "repface", "sampled repface", "filter", "sphereface2"]
CASES_BY_CAPABILITY = {
    80: SM80_CASES,
    89: [case for case in CASES if case not in SM80_CASES],
    90: list(CASES),
    100: ["repface", "small"],
    120: ["repface", "small"],
}


@pytest.fixture(scope="module")
def compiler_process():
    """A process that imports Triton without its interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.delenv("TRITON_INTERPRET", raising=False)
            process.submit(int).result()  # starts the process
        yield process


@pytest.mark.parametrize(
    ("capability", "case"), [(capability, case) for capability, cases in CASES_BY_CAPABILITY.items() for case in cases]
)
def test_compiled_kernels_fit_and_use_tensor_cores(capability, case, compiler_process):
    kernels = compiler_process.submit(measure_resources, capability, case).result()
    assert {"logits_kernel", "grad_x_kernel"} < {kernel.kernel for kernel in kernels}
    assert [kernel for kernel in kernels if kernel.spills or kernel.shared > MAX_SHARED_MEMORY[capability]] == []
    assert not any(kernel.atomics for kernel in kernels)
    for kernel in kernels:
        if kernel.kernel in MATMUL_KERNELS:
            expected_instruction = {90: "wgmma", 100: "tcgen05"}.get(capability, "mma")
            # A tile of 16 rows is too small for wgmma.
            has_small_tile = case == "reid" and kernel.kernel == "logits_kernel"
            assert kernel.tensor_cores == ("mma" if has_small_tile else expected_instruction), kernel
            assert case != "reid" or kernel.programs >= 132 // 2, kernel
            assert kernel.scalar_16bit_loads == 0, kernel


def test_compiled_cases_launch_matmul_and_update_kernels(compiler_process):
    results = compiler_process.map(measure_resources, [90, 90], ["repface", "small"])
    names = {kernel.kernel for kernels in results for kernel in kernels}
    assert names > MATMUL_KERNELS | {"optimizer_step_kernel", "weight_update_kernel"}
