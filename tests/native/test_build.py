import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastloss
from fastloss.native import __main__ as cli
from fastloss.native import build, library, row_library

LOGITS, LABELS = torch.tensor([[2.0, -1.0]]), torch.tensor([1])


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache, under a path that a shell or ninja could misparse."""
    directory = tmp_path / "my $cache: 1"
    monkeypatch.setenv("FASTLOSS_CACHE", str(directory))
    row_library.LOADER.try_load.cache_clear()
    monkeypatch.setattr(library, "_disabled_features", set())
    yield directory
    row_library.LOADER.try_load.cache_clear()


@pytest.fixture
def install_compiler(tmp_path, monkeypatch):
    """Returns a function that installs a shell script as CXX, and returns a log file with one line per run."""

    def install_script(script):
        (tmp_path / "compiler").write_text(f"echo run >> {tmp_path}/runs\n{script}\n")
        monkeypatch.setenv("CXX", f"sh {tmp_path}/compiler")
        return tmp_path / "runs"

    return install_script


def test_main_prebuilt_libraries_load_without_compiler(install_compiler, request, monkeypatch, capsys):
    """The compiler script copies the two large libraries from the default cache, and compiles only the third."""
    row_path, softmax_path = map(build.build_library, (build.get_cpu_target(), build.get_softmax_target()))
    install_compiler(
        f"""case "$*" in
        */cpu.cpp*) cp {shlex.quote(str(row_path))} library.so;;
        */softmax.cpp*) cp {shlex.quote(str(softmax_path))} library.so;;
        *) {shlex.join(build.find_cxx())} "$@";;
        esac"""
    )
    cache_directory = request.getfixturevalue("cache_directory")
    monkeypatch.setattr(sys, "argv", ["native", "--cuda"])
    cli.main()
    built = [str(next(cache_directory.glob(f"{name}-*.so"))) for name in ("cpu", "softmax", "histogram")]
    assert capsys.readouterr().out.splitlines() == built
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert fastloss.ordinal_loss(LOGITS, LABELS, backend="native").item() == pytest.approx(0.4401897)
    assert hasattr(library.open_library(build.get_softmax_target()), "fastloss_compute_forward")


def test_get_cpu_targets_avx512_includes_bf16_variant():
    names = [target.name for target in build.get_cpu_targets("avx512")]
    assert names == ["cpu-avx512", "softmax-avx512", "softmax-avx512-bf16", "histogram-avx512"]
    assert [target.name for target in build.get_cpu_targets("avx2")] == ["cpu-avx2", "softmax-avx2", "histogram-avx2"]


def test_ordinal_loss_without_compiler_auto_warns_once_and_native_raises(cache_directory, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [fastloss.ordinal_loss(LOGITS, LABELS).item() for _ in range(2)]
    assert values == pytest.approx([0.4401897] * 2)
    assert ["no-such-compiler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(build.BuildError, match=r"found no C\+\+ compiler"):
        fastloss.ordinal_loss(LOGITS, LABELS, backend="native")


def test_build_library_failure_reports_output_and_leaves_no_library(cache_directory, install_compiler):
    install_compiler("echo partial > library.so; echo out of memory; exit 1")
    with pytest.raises(build.BuildError, match="out of memory"):
        build.build_library(build.get_cpu_target())
    assert {path.suffix for path in cache_directory.iterdir()} <= {".lock"}


def test_build_library_unwritable_cache_raises(cache_directory):
    cache_directory.write_text("a file")
    with pytest.raises(build.BuildError, match="FASTLOSS_CACHE"):
        build.build_library(build.get_cpu_target())


def test_build_library_concurrent_calls_compile_once(cache_directory, install_compiler):
    run_log = install_compiler("printf partial > library.so; sleep 0.3; printf complete > library.so")
    with ThreadPoolExecutor(6) as pool:
        contents = list(pool.map(lambda _: build.build_library(build.get_cpu_target()).read_text(), range(6)))
    assert contents == ["complete"] * 6
    assert run_log.read_text() == "run\n"


def test_build_library_after_killed_build(cache_directory, install_compiler, tmp_path):
    write_pid = f"echo $$ > {tmp_path}/pid.new; mv {tmp_path}/pid.new {tmp_path}/pid"
    install_compiler(f"printf partial > library.so; {write_pid}; exec sleep 60")
    with subprocess.Popen([sys.executable, "-m", "fastloss.native", "--cuda"]) as builder:
        while not (tmp_path / "pid").exists():
            assert builder.poll() is None
            time.sleep(0.02)
        builder.kill()
    try:  # its compiler is still running
        install_compiler("printf complete > library.so")
        assert build.build_library(build.get_cpu_target()).read_text() == "complete"
        assert not list(cache_directory.glob("*.build-*"))
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (build.get_cpu_target, "simd.h"),
        (build.get_softmax_target, "simd.h"),
        (build.get_softmax_target, "softmax/forward.h"),
    ],
)
def test_get_path_changes_with_sources(target, name, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCE_DIRECTORY", shutil.copytree(build.SOURCE_DIRECTORY, tmp_path / "csrc"))
    before = target().get_path()
    with (tmp_path / "csrc" / name).open("a") as header:
        header.write("\n")
    assert target().get_path() != before
