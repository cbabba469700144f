"""Generates the fixtures in this directory. Run it with a checkout of release 0.1.0 or 0.2.0 on the import path:

    PYTHONPATH=CHECKOUT python generate.py release-0.2.0.tar.xz

The archive contains:

    dataset.npz              synthetic images
    arguments.json           the trainer's arguments, except --output and --resume
    run/                     a run whose two heads were both interrupted after 2 of 4 epochs
    expected_history.json    history.json of the same run without the interruption
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from examples.recognition.__main__ import main
from examples.recognition.training import Run  # the name of TrainingRun in those releases

ARGUMENTS = ["dataset.npz", "--epochs", "4", "--lr", "0.001", "--batch-size", "16", "--embedding-size", "8"]
ARGUMENTS += ["--flip-labels", "0.1", "--shift", "0", "--device", "cpu", "--heads", "arcface", "repface"]
NUM_SAVED_EPOCHS = 2
NUM_ACTIVE_CHANNELS = 6


def write_dataset():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(6), 8)
    images = rng.uniform(40, 215, (6, 8, 8))[labels] + rng.normal(0, 10, (len(labels), 8, 8))
    np.savez("dataset.npz", x=images.clip(0, 255).astype(np.uint8), y=labels)


def write_sparse_backbone():
    """Write initial weights with most channels zeroed. They get no gradient, so the checkpoints compress well."""
    main([*ARGUMENTS, "--output", "dense"])
    state_dict = torch.load("dense/arcface/backbone.pt")
    for tensor in state_dict.values():
        if tensor.ndim > 1:
            tensor[:, NUM_ACTIVE_CHANNELS:] = 0
        if tensor.ndim in (1, 4) and len(tensor) >= 16:  # convolutions and their batch norms
            tensor[NUM_ACTIVE_CHANNELS:] = 0
    torch.save(state_dict, "sparse.pt")


def train_epoch_or_interrupt(run, original=Run.train_epoch):
    if len(run.history) == NUM_SAVED_EPOCHS:
        raise KeyboardInterrupt
    return original(run)


def strip_metadata(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def generate_archive(path):
    write_dataset()
    write_sparse_backbone()
    Path("arguments.json").write_text(json.dumps(ARGUMENTS))
    main([*ARGUMENTS, "--init", "sparse.pt", "--output", "reference"])
    shutil.copy("reference/history.json", "expected_history.json")
    for head in ("arcface", "repface"):
        with mock.patch.object(Run, "train_epoch", train_epoch_or_interrupt), contextlib.suppress(SystemExit):
            main([*ARGUMENTS, "--init", "sparse.pt", "--output", "run", "--resume", "--heads", head])
    with tarfile.open(path, "w:xz") as archive:
        for name in ("dataset.npz", "arguments.json", "run", "expected_history.json"):
            archive.add(name, filter=strip_metadata)


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    # All paths are relative, so that the archive does not depend on the machine.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        generate_archive(archive_path)
