"""Runs a function on several ranks of a gloo process group."""

import contextlib
import datetime
import io
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import traceback
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=300)  # of the collectives

# Ranks fork from a server process that has already imported the slow modules.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.checkpoint", "pytest", "fastloss"])


def _exit_with_parent(pipe):
    """Kills this rank when the test process closes `pipe`, which also happens if that process is killed."""
    pipe.poll(None)
    os.killpg(0, signal.SIGKILL)


def _run_rank(rank, world_size, store_uri, pickled_call, pipe):
    os.setpgrp()  # so that a DataLoader's workers are killed with their rank
    watcher = threading.Thread(target=_exit_with_parent, args=(pipe,))
    watcher.start()
    try:
        torch.set_num_threads(1)
        torch.manual_seed(int(os.environ.get("FASTLOSS_TEST_SEED", 0)))
        dist.init_process_group("gloo", init_method=store_uri, rank=rank, world_size=world_size, timeout=TIMEOUT)
        function, args = cloudpickle.loads(pickled_call)
        result = io.BytesIO()
        torch.save(function(*args), result)
        pipe.send((True, result.getvalue()))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    watcher.join()  # exiting before the other ranks finish would break their last collective


def run_ranks(world_size, function, *args):
    """Calls `function(*args)` on each rank, with a default process group and the same seed; returns the results.

    `function` may be a closure or a lambda. If a rank raises, all are killed and the test fails with its traceback.
    """
    pickled_call = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as directory:
        store_uri = (Path(directory) / "store").as_uri()
        rank_by_pipe, processes, results = {}, [], {}
        try:
            for rank in range(world_size):
                parent_pipe, child_pipe = _context.Pipe()
                process = _context.Process(
                    target=_run_rank, args=(rank, world_size, store_uri, pickled_call, child_pipe)
                )
                process.start()
                child_pipe.close()
                processes.append(process)
                rank_by_pipe[parent_pipe] = rank
            while pending_pipes := [pipe for pipe, rank in rank_by_pipe.items() if rank not in results]:
                for pipe in multiprocessing.connection.wait(pending_pipes):
                    try:
                        succeeded, payload = pipe.recv()
                    except EOFError:
                        succeeded, payload = False, "the process exited without a result"
                    if not succeeded:
                        pytest.fail(f"rank {rank_by_pipe[pipe]} of {world_size} failed:\n{payload}", pytrace=False)
                    results[rank_by_pipe[pipe]] = torch.load(io.BytesIO(payload), weights_only=False)
        finally:
            for pipe in rank_by_pipe:
                pipe.close()
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
    return [results[rank] for rank in range(world_size)]
