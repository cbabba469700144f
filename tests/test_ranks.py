import subprocess

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

from tests.ranks import run_ranks


def _sum_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total


def test_run_ranks_returns_results_in_rank_order():
    assert run_ranks(3, _sum_ranks, 10) == [(0, 33), (1, 33), (2, 33)]


def test_run_ranks_reports_failure_while_another_rank_is_blocked():
    def run_rank():
        assert dist.get_rank() == 0, "failure on rank 1"
        dist.barrier()

    with pytest.raises(pytest.fail.Exception, match="failure on rank 1"):
        run_ranks(2, run_rank)


def test_run_ranks_kills_subprocesses_of_ranks(tmp_path):
    def run_rank():
        command = ["flock", tmp_path / "lock", "sh", "-c", "echo locked; sleep 600"]
        subprocess.Popen(command, stdout=subprocess.PIPE).stdout.readline()

    run_ranks(1, run_rank)
    with FileLock(tmp_path / "lock", timeout=60) as lock:
        assert lock.is_locked
