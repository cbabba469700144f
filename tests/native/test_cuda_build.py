"""Compilation with NVRTC, the cubin cache, and the fallback when either fails. No test here needs a GPU."""

import multiprocessing
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastloss
from fastloss.native import __main__ as cli
from fastloss.native import autograd, build, calls, cuda, library, row_kernels
from fastloss.native.build import BuildError
from tests.native.cuda_emulator import emulate_kernels
from tests.native.loss_cases import compute_loss_and_grad, make_loss_case

INTERMEDIATE_ARCHITECTURES = [86, 89, 90, 100]
SOURCE = """
#include "../outer.h"
extern "C" __global__ void fastloss_first(int* const out) { *out = kValue; }
extern "C" __global__ void fastloss_second(int* const out) { *out = 2; }
template <int N> __global__ void store_value(int* const out) { *out = N; }
"""


@pytest.fixture
def nvrtc_version():
    if not torch.version.cuda or sys.platform != "linux":
        pytest.skip("needs the NVRTC of PyTorch's CUDA build")
    return cuda.get_nvrtc_version()


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    """Replaces csrc with a small source that includes headers of other directories, and empties the cache."""
    directory = tmp_path / "my csrc"
    for name, text in {
        "kernels/cuda.cu": SOURCE,
        "outer.h": '#pragma once\n#include "nested/inner.h"\n',
        "nested/inner.h": '#pragma once\n#include "../outer.h"\nconstexpr int kValue = 1;\n',
    }.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    monkeypatch.setattr(build, "SOURCE_DIRECTORY", directory)
    monkeypatch.setenv("FASTLOSS_CACHE", str(tmp_path / "cache"))
    return directory


@pytest.fixture
def cuda_path(monkeypatch):
    """Sends CPU tensors down the CUDA path, with no recorded failures."""
    monkeypatch.setattr(calls, "CUDA_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(library, "_disabled_features", set())


@pytest.fixture(scope="module")
def compiler_process():
    """Isolates --Ofast-compile, after which NVRTC 13.2 optimizes every later program in the process less."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize("architecture", [80, *INTERMEDIATE_ARCHITECTURES, 120])
def test_every_kernel_compiles_without_warnings(architecture, nvrtc_version, compiler_process):
    """The oldest and the newest architecture compile every cubin, and the others divide the cubins among them."""
    cubins = cli.list_cubins()
    if architecture in INTERMEDIATE_ARCHITECTURES:
        cubins = cubins[INTERMEDIATE_ARCHITECTURES.index(architecture) :: len(INTERMEDIATE_ARCHITECTURES)]
    if architecture >= 100 and nvrtc_version < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    speed_options = ("--Ofast-compile=max",) if nvrtc_version >= (12, 9) else ()  # a third of the time
    for source, instantiation in cubins:
        options = (*cuda.NVRTC_OPTIONS, f"--gpu-architecture=sm_{architecture}", *speed_options)
        cubin, _, log = compiler_process.submit(cuda.run_nvrtc, source, instantiation, options).result()
        assert (cubin[:4], log) == (b"\x7fELF", "")


@pytest.mark.parametrize("architecture", [75, 90])
def test_row_kernels_compile_without_warnings_or_spills(architecture, nvrtc_version):
    cache_options = ("--no-cache",) if nvrtc_version >= (12, 9) else ()  # a hit in the driver's cache has no log
    options = (*cuda.NVRTC_OPTIONS, f"--gpu-architecture=sm_{architecture}", "--ptxas-options=-v", *cache_options)
    results = [cuda.run_nvrtc(row_kernels.SOURCE, name, options) for name in row_kernels.list_kernel_names()]
    log = "".join(log for _, _, log in results)
    assert "warning" not in log
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * 10
    assert sum(b"ordinal labels must be in" in cubin for cubin, _, _ in results) == 4  # the forward kernels' assert


@pytest.mark.usefixtures("nvrtc_version", "source_directory")
def test_compile_kernel_concurrent_calls_compile_once():
    names = ["fastloss_first", "fastloss_second"] * 3
    with mock.patch.object(cuda, "run_nvrtc", wraps=cuda.run_nvrtc) as run_nvrtc, ThreadPoolExecutor(6) as pool:
        (path,) = set(pool.map(lambda name: cuda.compile_kernel("kernels/cuda.cu", name, 90), names))
    assert run_nvrtc.call_count == 1
    assert sorted(file.suffix for file in path.parent.iterdir() if file.suffix != ".lock") == [".cubin", ".symbol"]


@pytest.mark.usefixtures("nvrtc_version")
def test_compile_kernel_path_depends_on_every_input(source_directory, monkeypatch):
    def compile_kernel(name="store_value<1>", architecture=90):
        return cuda.compile_kernel("kernels/cuda.cu", name, architecture)

    paths = [compile_kernel(), compile_kernel(name="store_value<2>"), compile_kernel(architecture=80)]
    (source_directory / "unrelated.h").write_text("\n")
    assert compile_kernel() == paths[0]
    for name in ("kernels/cuda.cu", "outer.h", "nested/inner.h"):
        with (source_directory / name).open("a") as file:
            file.write("\n")
        paths.append(compile_kernel())
    monkeypatch.setattr(cuda, "NVRTC_OPTIONS", (*cuda.NVRTC_OPTIONS, "--fmad=false"))
    paths.append(compile_kernel())
    monkeypatch.setattr(cuda, "get_nvrtc_version", lambda: (99, 0))
    assert len({*paths, compile_kernel()}) == 8


@pytest.mark.usefixtures("nvrtc_version", "source_directory")
@pytest.mark.parametrize(
    ("name", "architecture", "message"),
    [
        ("fastloss_missing", 90, 'no extern "C" kernel fastloss_missing'),
        ("missing<1>", 90, '"missing" is undefined'),
        ("fastloss_first", 11, "NVRTC_ERROR_INVALID_OPTION"),
    ],
)
def test_compile_kernel_invalid_name_or_architecture_raises(name, architecture, message):
    with pytest.raises(BuildError, match=message):
        cuda.compile_kernel("kernels/cuda.cu", name, architecture)


@pytest.mark.usefixtures("nvrtc_version")
def test_main_prebuilds_every_cubin(source_directory, monkeypatch, capsys):
    (source_directory / "cuda.cu").write_text(SOURCE.replace("../", ""))
    monkeypatch.setattr(row_kernels, "list_kernel_names", lambda: ["store_value<3>"])
    monkeypatch.setattr(cli, "get_cpu_targets", lambda instruction_set: [])
    monkeypatch.setattr(sys, "argv", ["native", "--cuda", "80", "90"])
    cli.main()
    monkeypatch.setattr(cuda, "run_nvrtc", None)
    assert capsys.readouterr().out.splitlines() == [
        str(cuda.compile_kernel(source, name, architecture))
        for architecture in (80, 90)
        for source, name in (("cuda.cu", "store_value<3>"), ("kernels/cuda.cu", "fastloss_first"))
    ]


@pytest.mark.usefixtures("cuda_path")
@pytest.mark.parametrize("failure", ["cannot load NVRTC", "NVRTC_ERROR_INVALID_OPTION", "FASTLOSS_CACHE"])
def test_build_failure_auto_warns_once_and_native_raises(failure, request, monkeypatch, tmp_path):
    if failure == "cannot load NVRTC":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        cuda.get_nvrtc_version.cache_clear()
    else:
        request.getfixturevalue("nvrtc_version")
    if failure == "FASTLOSS_CACHE":
        (tmp_path / "cache").write_text("a file")
    monkeypatch.setenv("FASTLOSS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cuda, "get_kernel", lambda device, source, name: cuda.compile_kernel(source, name, 11))
    cases = [make_loss_case(loss_name, 5, 7, "cpu") for loss_name in ("lcp", "coral")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for logits, loss in cases:
            expected = compute_loss_and_grad(loss, logits, backend="reference")
            torch.testing.assert_close(compute_loss_and_grad(loss, logits), expected, rtol=0, atol=0)
    assert [failure in str(warning.message) for warning in caught] == [True]
    with pytest.raises(BuildError, match=failure):
        loss(logits, backend="native")


@pytest.mark.usefixtures("cuda_path")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_kernel_failure_falls_back_before_forward(is_compiled, monkeypatch):
    emulate_kernels(monkeypatch)
    get_kernel, requested_names = cuda.get_kernel, set()
    forward_name, _, backward_name = row_kernels.get_kernel_names("fastloss_compute_ordinal", False)

    def get_forward_kernel(device, source, name):
        requested_names.add(name)
        if name == backward_name:
            raise BuildError("injected failure")
        return get_kernel(device, source, name)

    def compute_loss(logits, backend="auto"):
        return fastloss.ordinal_loss(logits, labels, reduction="none", backend=backend)

    monkeypatch.setattr(cuda, "get_kernel", get_forward_kernel)
    logits, labels = torch.randn(4, 3), torch.arange(4)
    expected = compute_loss_and_grad(compute_loss, logits, backend="reference")
    loss = torch.compile(compute_loss, backend="aot_eager", fullgraph=True) if is_compiled else compute_loss
    torch.testing.assert_close(loss(logits), expected[0])
    assert requested_names == {forward_name}
    with pytest.warns(UserWarning, match="injected failure"):
        torch.testing.assert_close(compute_loss_and_grad(loss, logits), expected)


@pytest.mark.usefixtures("cuda_path")
@pytest.mark.parametrize("has_fault", [False, True])
def test_self_check_covers_cuda_launches(has_fault, monkeypatch, tmp_path):
    emulate_kernels(monkeypatch)
    monkeypatch.setattr(autograd, "SELF_CHECK_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(autograd, "_self_check_results", {})
    monkeypatch.setattr(autograd.self_check, "get_cache_directory", lambda: tmp_path)
    if has_fault:
        monkeypatch.setattr(row_kernels, "_pack_geometry", lambda *_: b"")
    logits, loss = make_loss_case("coral", 5, 7, "cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [loss(logits.requires_grad_(), backend=name) for name in ("auto", "auto", "reference")]
    torch.testing.assert_close(values[:2], values[2:] * 2)
    assert ["size of `argument`" in str(warning.message) for warning in caught] == [True] * has_fault
    assert (values[0].grad_fn.name() == values[2].grad_fn.name()) == has_fault
