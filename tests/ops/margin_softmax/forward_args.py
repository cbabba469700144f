"""Builds the arguments of a backend's functions, for tests that call them without a head."""

import torch

from fastloss.ops.margin_softmax.args import ForwardArgs
from fastloss.ops.margin_softmax.per_sample import prepare_batch


def prepare_unsharded_batch(embeddings, labels, weight, compute_dtype):
    return prepare_batch(
        embeddings,
        labels,
        weight,
        sub_centers=1,
        class_start=0,
        num_classes=len(weight),
        ignore_index=-100,
        num_extra_classes=0,
        compute_dtype=compute_dtype,
    )


def make_forward_args(x_normalized, x_compute, labels, weight, backend, scale=1.0, max_workspace=2**30):
    """Return the arguments of an unsharded pass over all classes, without mining or sub-centers."""
    return ForwardArgs(
        x_normalized=x_normalized,
        x_compute=x_compute,
        labels=labels,
        weight=weight,
        scale=torch.tensor(scale, device=weight.device),
        sampled_classes=None,
        mining_threshold=None,
        transform_parameters=None,
        backend=backend,
        sub_centers=1,
        class_start=0,
        max_workspace=max_workspace,
        is_workspace_strict=True,
    )
