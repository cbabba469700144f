"""The functions of the `Backend` protocol."""

from fastloss.ops.margin_softmax.args import ForwardArgs
from fastloss.ops.margin_softmax.chunked import find_top_classes
from fastloss.ops.margin_softmax.triton.backward import compute_weight_gradient
from fastloss.ops.margin_softmax.triton.forward import compute_forward, find_nearest_negatives
from fastloss.ops.margin_softmax.triton.plan import get_launch_plan
from fastloss.ops.margin_softmax.triton.update import apply_update
from fastloss.ops.margin_softmax.workspace import ChunkPlan

__all__ = [
    "apply_update",
    "compute_forward",
    "compute_weight_gradient",
    "find_nearest_negatives",
    "find_top_classes",
    "plan_chunks",
]


def plan_chunks(args: ForwardArgs, cache_bytes: int) -> ChunkPlan:
    return get_launch_plan(args, cache_bytes).chunk_plan
