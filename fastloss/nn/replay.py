"""Activation checkpointing replays a call during backward. The replay must decide alike, and must change no state."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastloss import torch_internals
from fastloss.ops.margin_softmax.per_sample import TARGET, PreparedBatch

MAX_HISTORY_LENGTH = 32  # training calls that may await their backward pass


def is_replaying() -> bool:
    return not torch.compiler.is_compiling() and torch_internals.get_graph_task_id() != -1


class _OriginalCall(NamedTuple):
    labels: Tensor
    row_stats: Tensor
    sequence_number: int  # of autograd's next node when the call began
    checkpoint: Callable[[], object] | None  # a weak reference that identifies its non-reentrant checkpoint
    decisions: dict[str, Any]


class CallHistory:
    """The random draws and decisions of a head's latest training calls."""

    def __init__(self) -> None:
        self.calls: deque[_OriginalCall] = deque(maxlen=MAX_HISTORY_LENGTH)
        self.recomputation: tuple[int, int] | None = None  # the graph task, and the node that triggered it
        self.replayed_ids: list[int] = []  # the `id` of the decisions of each call that it has replayed so far

    def __reduce__(self) -> tuple[Any, ...]:
        return CallHistory, ()

    def get_decisions(self, batch: PreparedBatch) -> dict[str, Any]:
        """Returns an empty dictionary for a new call, or the dictionary of the call that this one replays."""
        hooks = torch_internals.get_saved_tensors_hooks(True)
        if is_replaying():
            return self._find_original_call(batch, is_reentrant=hooks is None).decisions
        checkpoint = weakref.ref(hooks[0]) if hooks is not None and inspect.isfunction(hooks[0]) else None
        sequence_number = torch_internals.get_next_sequence_number()
        self.calls.append(_OriginalCall(batch.labels, batch.row_stats, sequence_number, checkpoint, {}))
        return self.calls[-1].decisions

    def _find_original_call(self, batch: PreparedBatch, is_reentrant: bool) -> _OriginalCall:
        """Of the calls with these labels and cosines, the next one in the checkpoint that is being recomputed."""
        node_number = torch_internals.get_current_node_sequence_number()
        if self.recomputation != (current := (torch_internals.get_graph_task_id(), node_number)):
            self.recomputation, self.replayed_ids = current, []
        matches = [call for call in self.calls if torch.equal(call.labels, batch.labels)]
        if not matches:
            raise RuntimeError(
                f"a checkpointed call of the head must be among its last {MAX_HISTORY_LENGTH} training calls"
            )
        cosines = batch.row_stats[TARGET]
        distances = [(call.row_stats[TARGET] - cosines).nan_to_num().abs().sum().item() for call in matches]
        matches = [call for call, distance in zip(matches, distances, strict=True) if distance == min(distances)]
        if is_reentrant:  # the checkpoint's node was created just before its calls
            candidates = [call for call in matches if call.sequence_number > node_number]
        else:  # the node belongs to the checkpoint, and was created after one of its calls began
            earlier = [c.checkpoint() for c in self.calls if c.sequence_number <= node_number and c.checkpoint]
            candidates = [call for call in matches if earlier and call.checkpoint and call.checkpoint() is earlier[-1]]
        call = next((call for call in candidates if id(call.decisions) not in self.replayed_ids), matches[-1])
        self.replayed_ids.append(id(call.decisions))
        return call


@torch.library.custom_op("fastloss::forbid_replay", mutates_args=())
def forbid_replay(calls: Tensor) -> Tensor:
    """Returns 0, or raises in a replay: a compiled graph cannot repeat its decisions."""
    if is_replaying():
        raise RuntimeError(
            "a compiled head that samples or has running state cannot be inside torch.utils.checkpoint; "
            "checkpoint the backbone alone, or leave the head uncompiled"
        )
    return torch.zeros_like(calls)


def guard_against_replay(calls: Tensor) -> None:
    """Adds `forbid_replay` to a compiled graph that updates running state."""
    if torch.compiler.is_compiling():
        calls.add_(forbid_replay(calls))


@forbid_replay.register_fake
def _fake_forbid_replay(calls: Tensor) -> Tensor:
    return torch.empty_like(calls)
