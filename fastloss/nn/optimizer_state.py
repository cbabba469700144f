"""Finds the optimizer state that depends on a head's weight, so that a remap or an imprint can update it."""

import functools
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fastloss import torch_internals

# State that starts at 0: names with one meaning in all libraries, and names that are reliable only in torch.optim.
MOMENT_NAMES = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
TORCH_MOMENT_NAMES = ("square_avg", "grad_avg", "acc_delta", "exp_inf", "prev")
# Copies of the weight in ASGD and in implementations of Lookahead. Other copies are detected by their values.
WEIGHT_COPY_NAMES = ("ax", "lookahead_slow_buff", "slow_param", "slow_params", "slow_buffer", "cached_params")
COMPARED_ROW_COUNT = 1024
MAX_COPY_DISTANCE = 0.5  # relative to the weight's norm

_outdated_tensors = WeakIdKeyDictionary()  # used as a set: state that a remap has left on the old class indices


class RowState(NamedTuple):
    """`state[name]` has one row for each row of the weight."""

    state: dict[str, Any]
    name: str
    initial_value: float | None  # for a new class; None in a copy of the weight


def is_optimizer(value: Any) -> bool:
    """Wrappers need not subclass `Optimizer`."""
    groups = _get_param_groups(value) if _defines_step(type(value)) else None
    return isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)


def _defines_step(cls: type) -> bool:
    return any("step" in vars(base) for base in cls.__mro__)


def _get_param_groups(value: Any) -> Any:
    try:
        return value.param_groups
    except Exception:  # `value` can be any live object, with any `__getattr__`
        return None


def _iterate_leaves(value: Any, visited: set[int]) -> Iterator[Any]:
    """Yields what is nested in lists, tuples, sets and dictionaries, including keys."""
    if not isinstance(value, dict | list | tuple | set):
        yield value
    elif id(value) not in visited:
        visited.add(id(value))
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _iterate_leaves(item, visited)


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _iterate_leaves(value, set()) if isinstance(leaf, Tensor) and leaf.numel() > 1]


def _is_close_to_weight(tensor: Tensor, weight: Tensor) -> bool:
    if tensor.shape != weight.shape or tensor.is_meta or weight.is_meta:
        return False
    stride = len(weight) // COMPARED_ROW_COUNT + 1
    actual, expected = (rows.detach()[::stride].cpu().float() for rows in (tensor, weight))
    return bool((actual - expected).norm() < MAX_COPY_DISTANCE * expected.norm())


class OptimizerChain:
    """An optimizer together with the optimizers that it wraps, and their relation to `weight`."""

    def __init__(self, optimizer: Any, weight: Tensor) -> None:
        self.name, self.weight, self.optimizers = type(optimizer).__name__, weight, [optimizer]
        attribute_tensors: list[Tensor] = []
        for member in self.optimizers:  # the list grows during the iteration
            attributes = [value for key, value in getattr(member, "__dict__", {}).items() if key != "state"]
            for leaf in _iterate_leaves(attributes, set()):
                if isinstance(leaf, Tensor):
                    attribute_tensors.append(leaf)
                elif is_optimizer(leaf) and not any(leaf is other for other in self.optimizers):
                    self.optimizers.append(leaf)
        all_groups = [group for member in self.optimizers for group in member.param_groups]
        self.parameters = {id(parameter): parameter for group in all_groups for parameter in group["params"]}
        self.groups = [group for group in all_groups if any(parameter is weight for parameter in group["params"])]
        self.holds_weight = bool(self.groups) or any(tensor is weight for tensor in attribute_tensors)
        self._attribute_tensors = attribute_tensors

    def _list_optimizer_states(self) -> list[dict[Any, Any]]:
        return [member.state for member in self.optimizers if isinstance(getattr(member, "state", None), dict)]

    def list_states(self) -> list[dict[str, Any]]:
        """The entries `optimizer.state[weight]`."""
        return [
            states[self.weight] for states in self._list_optimizer_states() if isinstance(states.get(self.weight), dict)
        ]

    def list_external_tensors(self) -> list[Tensor]:
        """The tensors outside `optimizer.state[weight]` that may have data for each class."""
        if not self.groups:  # it steps master weights and copies them to `weight`
            return list(self.parameters.values())
        all_states = self._list_optimizer_states()
        if any(isinstance(member, torch.optim.LBFGS) for member in self.optimizers):  # it flattens all parameters
            return _list_tensors([list(states.values()) for states in all_states])
        entries = [
            entry
            for states in all_states
            for key, entry in states.items()
            if id(key) not in self.parameters or (key is self.weight and not isinstance(entry, dict))
        ]
        owned_entries = [entry for states in all_states for entry in states.values() if isinstance(entry, dict)]
        excluded = self.parameters.keys() | {id(tensor) for tensor in _list_tensors(owned_entries)}
        tensors = _list_tensors(entries) + [tensor for tensor in self._attribute_tensors if id(tensor) not in excluded]
        return [tensor for tensor in tensors if tensor.shape == self.weight.shape]

    def _get_initial_value(self, name: str, tensor: Tensor) -> float | None:
        """The value with which the state `name` starts, if that is a known constant."""
        options = {key: value for group in self.groups for key, value in group.items()}
        bases = [base for member in self.optimizers for base in type(member).__mro__ if base is not Optimizer]
        if any(base.__module__.startswith("torch.optim.") for base in bases):
            if name == "step_size":  # Rprop; at 0 the class would never train
                return tensor.mean().item()
            if name in TORCH_MOMENT_NAMES:
                return 0.0
        if name == "mean_square" and tensor.shape[1:] == (1,):  # RiemannianRMSprop; 0 would inflate the first step
            return tensor.mean().item()
        if name == "sum":  # Adagrad
            return options.get("initial_accumulator_value")
        return options.get("initial_accumulator", 0.0) if name in MOMENT_NAMES else None  # the option is Yogi's

    def _is_weight_copy(self, name: str, tensor: Tensor, weight: Tensor) -> bool:
        is_schedule_free = name == "z" and any("train_mode" in group for group in self.groups)
        if is_schedule_free or name in WEIGHT_COPY_NAMES:
            return tensor.shape == weight.shape
        return _is_close_to_weight(tensor, weight)

    def describe_state(self, state: dict[str, Any], weight: Tensor, adds_classes: bool) -> list[RowState]:
        """Describes the tensors in `weight`'s `state`. Raises `ValueError` if one cannot be remapped."""
        row_count, embedding_size = weight.shape
        shapes: list[tuple[int, ...]] = [(row_count, embedding_size), (row_count, 1)]
        shapes += [(row_count,)] if row_count != embedding_size else []  # else it may be a value for each column
        described = []
        for name, value in state.items():
            if not _list_tensors(value):
                continue
            if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape in shapes):
                raise ValueError(f"{self.name}'s {name!r} does not have one row per class, so it cannot be remapped")
            if value in _outdated_tensors:
                raise ValueError(f"{self.name}'s {name!r} has the class indices from before an earlier remap")
            initial_value = self._get_initial_value(name, value)
            if initial_value is None and not self._is_weight_copy(name, value, weight):
                if adds_classes:
                    raise ValueError(f"{self.name}'s {name!r} has no known initial value for a new class")
                initial_value = 0.0  # no row gets it
            described.append(RowState(state, name, initial_value))
        return described

    def describe_live_state(self, adds_classes: bool) -> list[RowState]:
        if self.list_external_tensors():
            raise ValueError(f"{self.name} has state outside optimizer.state[head.weight], which cannot be remapped")
        return [row for state in self.list_states() for row in self.describe_state(state, self.weight, adds_classes)]

    def list_weight_copies(self) -> list[Tensor]:
        entries = [(name, value) for state in self.list_states() for name, value in state.items()]
        entries += [("", tensor) for tensor in self.list_external_tensors()]
        return [
            value
            for name, value in entries
            if isinstance(value, Tensor) and self._is_weight_copy(name, value, self.weight)
        ]

    def list_hookable_optimizers(self) -> list[Optimizer]:
        return [member for member in self.optimizers if torch_internals.runs_step_hooks(member)]

    def invalidate(self, reason: str) -> None:
        """Makes `step()` raise for as long as the current state for the weight exists."""
        message = (
            f"head.remap_classes() left {self.name}'s state on the old class indices: {reason}. Build a new optimizer"
        )
        tensors = _list_tensors(self.list_states()) + self.list_external_tensors()
        _outdated_tensors.update([(tensor, None) for tensor in tensors])
        hook = functools.partial(_raise_if_alive, [weakref.ref(tensor) for tensor in tensors], message)
        for optimizer in self.list_hookable_optimizers():
            optimizer.register_step_pre_hook(hook)


def _raise_if_alive(references: list["weakref.ref[Tensor]"], message: str, *_: Any) -> None:
    if any(reference() is not None for reference in references):
        raise RuntimeError(message)


def find_optimizers(weight: Tensor) -> list[OptimizerChain]:
    """All live optimizers that hold `weight`. A parameter has no reference to them, so this searches the heap."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # `get_objects` omits frozen objects
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    types = {cls for cls in set(map(type, objects)) if _defines_step(cls)}
    chains = [OptimizerChain(value, weight) for value in objects if type(value) in types and is_optimizer(value)]
    return [chain for chain in chains if chain.holds_weight]


class RemapPlan(NamedTuple):
    row_states: list[RowState]  # to remap
    invalid_chains: list[tuple[OptimizerChain, str]]  # optimizers that must raise at their next step, with the reason


def plan_remap(
    weight: Tensor, optimizers: Any, fused_optimizer: Any, adds_classes: bool, is_sharded: bool
) -> RemapPlan:
    """Raises if the state of one of `optimizers` cannot be remapped. It changes nothing."""
    given = [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)
    for optimizer in given:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizers must be optimizers, got {type(optimizer).__name__}")
    chains = [
        OptimizerChain(optimizer, weight)
        for optimizer in given + ([] if fused_optimizer is None else [fused_optimizer])
    ]
    chains = [chain for chain in chains if chain.holds_weight]
    if given and not chains:
        raise ValueError("none of the optimizers holds head.weight")
    required = _index_states(row for chain in chains for row in chain.describe_live_state(adds_classes))
    given_ids = {id(member) for chain in chains for member in chain.optimizers}
    if is_sharded and any(id(chain.optimizers[0]) not in given_ids for chain in find_optimizers(weight)):
        gc.collect()  # an unreachable optimizer may have been collected on only some ranks
    discovered: list[RowState] = []
    invalid_chains = []
    for chain in find_optimizers(weight):
        try:
            discovered += chain.describe_live_state(adds_classes)
        except ValueError as error:
            if not chain.list_hookable_optimizers():
                raise
            invalid_chains.append((chain, str(error)))
    extra = [row for key, row in _index_states(discovered).items() if key not in required]
    extra.sort(key=lambda row: row.name)
    if is_sharded and len({row.name for row in extra}) < len(extra):  # the order in the heap differs between ranks
        raise ValueError("several optimizers hold this sharded head.weight; pass all of them in optimizers")
    return RemapPlan([*required.values(), *extra], invalid_chains)


def _index_states(rows: Iterable[RowState]) -> dict[tuple[int, str], RowState]:
    """Removes duplicates: a wrapper may share its state with the optimizer that it wraps."""
    return {(id(row.state), row.name): row for row in rows}
