"""Modules that keep their running state and settings on the device, for compiled and captured steps to read.

Running state is stored in buffers, so that loaders and weight averaging see it, but it keeps its dtype when the module
is cast. There are two special kinds:

- A *table*, such as RepFace's memory bank, must not be averaged and is too large to broadcast. It is in the state dict,
  and a loader can assign it as a buffer, but `buffers()` lists an empty tensor under its name.
- A *per-class setting* is an option that the user chose, such as per-class margins. It is saved but never reset.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastloss.checks import NUMBERS, check_float, check_tensor, check_values
from fastloss.nn.pickling import PICKLE_KEY, upgrade_module_state
from fastloss.torch_internals import get_buffer_dict, is_functorch_active

PER_CLASS_SUFFIX = "_per_class"  # the buffer `m_per_class` holds the values of a per-class setting `m`


class StateSpec(NamedTuple):
    """Describes one tensor of running state, or one per-class setting. Pickles store the fields in this order."""

    initial_value: float
    dtype: torch.dtype
    is_table: bool
    if_absent: float | None
    per_class_values: Tensor | None = None  # a CPU copy of a per-class setting, which survives the meta device


class Stateful(nn.Module):
    """A module with running state and settings, which follow its device but keep their dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.settings: dict[str, float] = {}
        self.state_specs: dict[str, StateSpec] = {}
        self.head_num_classes: int | None = None  # set by a head, to validate per-class settings on assignment
        self.head_count = 0  # the number of heads that use this module

    def register_state(
        self,
        name: str,
        value: float,
        shape: tuple[int, ...] = (),
        dtype: torch.dtype = torch.float32,
        *,
        table: bool = False,
        if_absent: float | None = None,
    ) -> None:
        """Adds a tensor of running state, filled with `value`.

        Weight averaging applies to it unless it is a `table`, so store a flag as a float and read it as `flag > 0`.
        `if_absent` is its value after loading a state dict from an earlier release that did not save it.
        """
        tensor = torch.full(shape, value, dtype=dtype)
        self.register_buffer(name, tensor)
        self.state_specs[name] = StateSpec(value, dtype, table, if_absent)
        self._store_state(name, tensor)

    def get_per_class_names(self) -> list[str]:
        return [name for name, spec in self.state_specs.items() if spec.per_class_values is not None]

    def set_per_class(self, name: str, values: Tensor | None, device: torch.device | None = None) -> None:
        """Adds, replaces or removes a per-class setting. It updates in place if possible, for captured CUDA graphs."""
        old = getattr(self, name) if name in self.state_specs else None
        if values is None:
            self.state_specs.pop(name, None)
            get_buffer_dict(self).pop(name, None)
            return
        values = values.detach().to(torch.float32, copy=True)
        cpu_values = values if values.is_meta else values.cpu().clone()
        self.state_specs[name] = StateSpec(math.nan, torch.float32, False, None, cpu_values)
        if old is not None and old.shape == values.shape and not old.is_meta:
            old.copy_(values)
        else:
            device = device if old is None else old.device
            self._store_state(name, values if values.is_meta or device is None else values.to(device))

    def check_num_classes(self, num_classes: int) -> None:
        for name in self.get_per_class_names():
            check_length(name, getattr(self, name), num_classes)

    def _store_state(self, name: str, tensor: Tensor) -> None:
        spec = self.state_specs[name]
        if tensor.dtype != spec.dtype or not tensor.is_contiguous():
            attributes, tensor = vars(tensor), tensor.to(spec.dtype).contiguous()
            vars(tensor).update(attributes)  # loaders flag the tensors that they have loaded
        if spec.is_table:
            vars(self)[name], tensor = tensor, tensor.new_empty(0)
        get_buffer_dict(self)[name] = tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("state_specs", ()):
            self._store_state(name, value)
        else:
            super().__setattr__(name, value)

    def _sync_loaded_buffers(self) -> None:
        """Handles tensors that a loader wrote directly to `_buffers`: stores tables, and restores dtypes."""
        if is_functorch_active():  # the buffers may be `functional_call`'s, and must not outlive the transform
            return
        for name in self.state_specs:
            if (tensor := get_buffer_dict(self)[name]).numel():
                self._store_state(name, tensor)

    @contextmanager
    def _override_buffers(self, values: Mapping[str, Tensor | None]) -> Iterator[None]:
        """Temporarily replaces buffers with `values`, for the methods of `nn.Module`."""
        buffers = get_buffer_dict(self)
        originals = {name: buffers[name] for name in values}
        buffers.update(values)
        try:
            yield
        finally:
            buffers.update({name: originals[name] for name, value in values.items() if buffers[name] is value})

    def get_tables(self) -> dict[str, Tensor]:
        self._sync_loaded_buffers()
        return {name: getattr(self, name) for name, spec in self.state_specs.items() if spec.is_table}

    def reset_state(self, names: Iterable[str]) -> None:
        """Fills the running state in `names` with its initial values. Per-class settings are skipped."""
        self._sync_loaded_buffers()
        for name in names:
            if self.state_specs[name].per_class_values is None:
                getattr(self, name).fill_(self.state_specs[name].initial_value)

    def move_state(self, get_device: Callable[[Tensor], torch.device]) -> None:
        """Moves the state and settings. A tensor that leaves the meta device gets its initial value."""

        def move_tensor(tensor: Tensor, initial_value: float) -> Tensor:
            device = get_device(tensor)
            if device.type == "mps" and tensor.dtype == torch.float64:
                tensor = tensor.float()
            return torch.full_like(tensor, initial_value, device=device) if tensor.is_meta else tensor.to(device)

        self._sync_loaded_buffers()
        for name, spec in self.state_specs.items():
            tensor = getattr(self, name)
            if tensor.is_meta and spec.per_class_values is not None and not spec.per_class_values.is_meta:
                self._store_state(name, spec.per_class_values.to(get_device(tensor), copy=True))
            else:
                self._store_state(name, move_tensor(tensor, spec.initial_value))
        for name, value in self.settings.items():
            setattr(self, f"_{name}", move_tensor(getattr(self, f"_{name}"), value))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def get_device(tensor: Tensor) -> torch.device:
            try:
                return fn(torch.empty(0, device=tensor.device)).device
            except NotImplementedError:  # `to()` after a loader that left this tensor on the meta device
                return fn(torch.empty(0, device="cpu")).device

        self.move_state(get_device)
        with self._override_buffers(dict.fromkeys(self.state_specs)):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._override_buffers(self.get_tables()):
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A per-class setting keeps its values if the state dict lacks it or has another number of classes.
        for name in self.get_per_class_names():
            if getattr(state.get(prefix + name), "shape", None) != getattr(self, name).shape:
                state[prefix + name] = getattr(self, name)
        with self._override_buffers(self.get_tables()):
            super()._load_from_state_dict(state, prefix, *args)

    def _pack_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        """Removes the internal attributes from `state`, and returns their pickled form: see pickling.py."""
        return {
            "settings": {name: (value, state.pop(f"_{name}")) for name, value in state.pop("settings").items()},
            "specs": {name: tuple(spec) for name, spec in state.pop("state_specs").items()},
            "head_num_classes": state.pop("head_num_classes"),
            "head_count": state.pop("head_count"),
        }

    def _unpack_attributes(self, packed: dict[str, Any]) -> dict[str, Any]:
        """The inverse of `_pack_attributes`."""
        return {f"_{name}": tensor for name, (_, tensor) in packed["settings"].items()} | {
            "settings": {name: value for name, (value, _) in packed["settings"].items()},
            "state_specs": {name: StateSpec(*fields) for name, fields in packed["specs"].items()},
            "head_num_classes": packed["head_num_classes"],
            "head_count": packed["head_count"],
        }

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state[PICKLE_KEY] = self._pack_attributes(state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_module_state(state)
        if PICKLE_KEY in state:  # absent if a subclass's `__getstate__` returns `__dict__`
            state |= self._unpack_attributes(state.pop(PICKLE_KEY))
        super().__setstate__(state)

    def extra_repr(self) -> str:
        values = {name: f"{value:g}" for name, value in self.settings.items()}
        values |= {name: "per class" for name in self.settings if name + PER_CLASS_SUFFIX in self.state_specs}
        return ", ".join(f"{name}={value}" for name, value in values.items())


def check_length(name: str, values: Tensor, num_classes: int | None) -> None:
    if values.ndim != 1 or num_classes not in (None, len(values)):
        expected, name = num_classes or "classes", name.removesuffix(PER_CLASS_SUFFIX)
        raise ValueError(f"{name} must have shape [{expected}], a value for each class, got {list(values.shape)}")


def parse_per_class_values(name: str, values: Any, low: float, high: float, num_classes: int | None) -> Tensor:
    """Returns `values` as a tensor, after checking that it has one finite number in [low, high] for each class."""
    values = torch.as_tensor(values, device="cpu") if isinstance(values, np.ndarray | list | tuple) else values
    check_tensor(name, values, NUMBERS)
    check_length(name, values, num_classes)
    if values.requires_grad:
        raise ValueError(f"{name} is not learned, so it must not require grad")
    if not values.is_meta:
        cpu_values = values.cpu().float()
        is_valid = cpu_values.isfinite() & (cpu_values >= low) & (cpu_values <= high)
        check_values(name, cpu_values, is_valid, f"finite and in [{low:g}, {high:g}]")
    return values


def get_stateful_modules(module: nn.Module, prefix: str = "") -> dict[str, Stateful]:
    """Returns the `Stateful` modules in `module`, including itself, by the prefix of their state dict keys."""
    return {
        f"{prefix}{path}." if path else prefix: child
        for path, child in module.named_modules()
        if isinstance(child, Stateful)
    }


class Setting:
    """A number that may change between steps: `module.m` is the float, and `module._m` its copy on the device."""

    def __init__(self, low: float = -math.inf, high: float = math.inf, *, exclude_low: bool = False) -> None:
        self.low, self.high, self.exclude_low = low, high, exclude_low

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Stateful | None, owner: type | None = None) -> Any:
        return self if module is None else module.settings[self.name]

    def __set__(self, module: Stateful, value: float) -> None:
        value = check_float(self.name, value, self.low, self.high, exclude_low=self.exclude_low)
        if self.name in module.settings:
            getattr(module, f"_{self.name}").fill_(value)
        else:
            setattr(module, f"_{self.name}", torch.tensor(value, dtype=torch.float64))
        module.settings[self.name] = value


class PerClassSetting(Setting):
    """A setting that may also be a tensor [C], with a value for each class."""

    def __get__(self, module: Stateful | None, owner: type | None = None) -> Any:
        if module is not None and self.name + PER_CLASS_SUFFIX in module.state_specs:
            return getattr(module, self.name + PER_CLASS_SUFFIX)
        return super().__get__(module, owner)

    def __set__(self, module: Stateful, value: Any) -> None:
        if getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple):
            super().__set__(module, value)
            module.set_per_class(self.name + PER_CLASS_SUFFIX, None)
            return
        values = parse_per_class_values(self.name, value, self.low, self.high, module.head_num_classes)
        super().__set__(module, self.low)
        module.set_per_class(self.name + PER_CLASS_SUFFIX, values, getattr(module, f"_{self.name}").device)
