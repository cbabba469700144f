"""Embeds a dataset on all ranks, and audits its labels."""

import tempfile
from pathlib import Path

import numpy as np

import fastloss
from fastloss import AuditReport
from fastloss.cli.errors import InputError
from fastloss.cli.progress import track_progress
from fastloss.cli.trainer.batches import IGNORE_INDEX, BatchLoader
from fastloss.cli.trainer.encoder import Encoder
from fastloss.native.integers import ceil_div


def audit_labels(encoder: Encoder, loader: BatchLoader, temporary_directory: Path) -> AuditReport | None:
    """Embed all images and audit their labels. Collective: rank 0 returns the report, and the other ranks None.

    The embeddings are stored in a temporary file in `temporary_directory`.
    """
    runtime = encoder.runtime
    labels, embeddings = np.full(len(loader.dataset), IGNORE_INDEX), None
    num_batches = ceil_div(len(labels), loader.batch_size)
    progress_bar = track_progress(loader.iterate_sequentially(), "embedding", num_batches, runtime.rank == 0)
    with tempfile.TemporaryFile(dir=temporary_directory if runtime.rank == 0 else None) as file:
        for images, local_labels, local_indices in progress_bar:
            local_embeddings = encoder.embed_pixels(images).half()
            local_batch = local_embeddings.numpy(), local_labels.numpy(), local_indices.numpy()
            for batch_embeddings, batch_labels, indices in runtime.gather_object(local_batch):
                if embeddings is None:
                    embeddings = np.memmap(file, np.float16, "w+", shape=(len(labels), batch_embeddings.shape[1]))
                embeddings[indices], labels[indices] = batch_embeddings, batch_labels
        if embeddings is None:
            return None
        try:
            return fastloss.audit(embeddings, labels, device=runtime.device)
        except ValueError as error:  # The embeddings are not finite, or too few images are readable.
            raise InputError(f"the labels cannot be audited: {error}") from error
