"""The GPU check's own code, tested on any machine so that a bug in it does not waste GPU time."""

import sys

import torch

from benchmarks import gpu_check, smoke_test


def test_run_stage_streams_output_and_enforces_timeout(tmp_path, capsys):
    def run_program(timeout_seconds, program):
        stage = gpu_check.Stage(timeout_seconds, [sys.executable, "-c", program])
        return gpu_check.run_stage(stage, tmp_path / "log", "title")

    assert run_program(60, "print('first')") == "passed"
    assert (tmp_path / "log").read_text() == "title\nfirst\n"
    assert run_program(60, "print('second'); exit(3)") == "failed"
    assert run_program(1, "import time; time.sleep(600)") == "timed out after 1 s"
    assert capsys.readouterr().out == "first\nsecond\n"


def test_stages_refer_to_existing_paths_and_marker(pytestconfig, tmp_path):
    arguments = {argument for stage in gpu_check.build_stages(tmp_path).values() for argument in stage.command}
    scripts = [f"{argument.replace('.', '/')}.py" for argument in arguments if argument.startswith("benchmarks.")]
    for path in (*scripts, *gpu_check.TEST_DIRECTORIES, *gpu_check.CPU_ONLY_TESTS):
        assert (pytestconfig.rootpath / path).exists(), path
    for stage in gpu_check.build_stages(tmp_path).values():
        if "benchmarks.smoke_test" in stage.command:
            groups = stage.command[stage.command.index("benchmarks.smoke_test") + 1 :]
            assert set(groups) <= set(smoke_test.CHECK_GROUPS)
    assert gpu_check.LARGE_TEST_MARKER in [line.partition(":")[0] for line in pytestconfig.getini("markers")]


def test_accuracy_stage_reports_missing_data_file(tmp_path, capsys):
    stage = gpu_check.build_stages(tmp_path, tmp_path / "empty")["accuracy"]
    assert gpu_check.run_stage(stage, tmp_path / "log", "title") == "failed"
    assert f"{tmp_path / 'empty/speechocean762.npz'} is missing" in capsys.readouterr().out


def test_two_ranks_over_gloo_match_unsharded_head():
    ((name, check),) = smoke_test.build_distributed_checks(torch.device("cpu"))
    assert name.endswith("over gloo")
    assert check() == "within 0.0001 of float64"
