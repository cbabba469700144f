"""The base class of the heads: the class centers and their running state, and how both are loaded and remapped."""

import copy
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fastloss import torch_internals
from fastloss.checks import check_int
from fastloss.distributed import Shard, all_gather_objects, check_ranks_agree
from fastloss.native.integers import ceil_div
from fastloss.nn import deepspeed, initialization, optimizer_state, table_checksum
from fastloss.nn.remapping import IndexMapping, check_submodules
from fastloss.nn.stateful import PER_CLASS_SUFFIX, Stateful, get_stateful_modules
from fastloss.ops.margin_softmax.backends import MAX_WEIGHT_ROWS
from fastloss.ops.margin_softmax.lazy_gradient import LazyGradient
from fastloss.ops.rng import CALL_STRIDE, draw_seed
from fastloss.torch_internals import HF_INITIALIZED_FLAG, assume_constant_result

SHARD_RANGE_KEY = "shard_range"  # in the state dict of a sharded head
MAX_NUM_CLASSES = 2**31 - 1  # on all ranks: class indices are stored in 32 bits
RNG_STATE_NAMES = ("seed", "calls")  # the running state that every head has

# These read and replace a tensor of a head or of a checkpoint, by its state dict key.
TensorGetter = Callable[[str], Tensor]
TensorSetter = Callable[[str, Tensor], None]


def check_weight_rows(shard: Shard, sub_centers: int) -> None:
    """All ranks raise if the largest shard has more rows than the kernels can index."""
    if (row_count := ceil_div(shard.num_classes, shard.world_size) * sub_centers) > MAX_WEIGHT_ROWS:
        raise ValueError(
            f"num_classes * sub_centers must be at most {MAX_WEIGHT_ROWS} on each rank, got {row_count}; "
            "shard the head over more ranks with process_group"
        )


class ClassCenters(Stateful):
    """Maintains one invariant under every loader: the running state either belongs to `weight` or is reset."""

    weight: Any
    seed: Tensor
    calls: Tensor
    table_stamp: Tensor  # see table_checksum.py
    fused_optimizer: Callable[[], Any] | None  # a weak reference
    _initialized_for: object  # the id, device and shape of the weight that `ensure_initialized` last checked

    def __init__(self, shard: Shard, sub_centers: int, embedding_size: int) -> None:
        super().__init__()
        vars(self).update(self._create_transient_attributes())
        self.shard, self.sub_centers, self.embedding_size = shard, sub_centers, embedding_size
        self.register_state("seed", 0, dtype=torch.int64)
        self.register_state("calls", 0, dtype=torch.int64)
        self._may_be_uninitialized = False  # the weight was created on the meta device, and may not have been loaded

    @property
    def num_classes(self) -> int:
        return self.shard.num_classes

    @property
    def weight_shape(self) -> tuple[int, int]:
        return (self.shard.stop - self.shard.start) * self.sub_centers, self.embedding_size

    # Running state

    def register_state(self, name: str, *args: Any, table: bool = False, **options: Any) -> None:
        if table and table_checksum.KEY not in self.state_specs:
            super().register_state(table_checksum.KEY, 0, table_checksum.SHAPE, table=True, if_absent=0)
        super().register_state(name, *args, table=table, **options)

    def named_state(self) -> dict[str, Tensor]:
        """The running state and per-class settings by key. Unlike `state_dict()`, this runs no hooks."""
        modules = get_stateful_modules(self).items()
        return {prefix + name: getattr(module, name) for prefix, module in modules for name in module.state_specs}

    def list_per_class_keys(self) -> list[str]:
        modules = get_stateful_modules(self).items()
        return [prefix + name for prefix, module in modules for name in module.get_per_class_names()]

    def get_optional_keys(self) -> set[str]:
        """The keys that a state dict from an earlier release may lack."""
        return {
            prefix + name
            for prefix, module in get_stateful_modules(self).items()
            for name, spec in module.state_specs.items()
            if spec.if_absent is not None
        }

    def get_sharded_layout(self) -> dict[str, tuple[int, int]]:
        """(first row, total rows) of each sharded tensor in the state dict. All other tensors are replicated."""
        return {"weight": (self.shard.start * self.sub_centers, self.num_classes * self.sub_centers)}

    def has_intact_tables(self) -> bool:
        """False if the tables have been averaged in place, as by an EMA over `state_dict()`."""
        checksum = self.get_tables().get(table_checksum.KEY)
        return checksum is None or checksum.is_meta or bool(table_checksum.is_valid(checksum))

    def _get_running_state(self) -> dict[str, Tensor]:
        per_class_keys = self.list_per_class_keys()
        return {key: tensor for key, tensor in self.named_state().items() if key not in per_class_keys}

    def _move_state_to(self, device: torch.device) -> None:
        for module in get_stateful_modules(self).values():
            module.move_state(lambda _: device)

    def _reset_running_state(self) -> None:
        """Resets all running state except the seed."""
        self._move_state_to(self.weight.device)
        for module in get_stateful_modules(self).values():
            module.reset_state([name for name in module.state_specs if module is not self or name != "seed"])
        self._invalidate_checks()

    def _invalidate_checks(self) -> None:
        """Makes the next call repeat its one-time checks, after the state has been replaced."""
        self._initialized_for = None

    # Initialization

    def reset_parameters(self) -> None:
        """Draws the centers from a normal distribution with std 0.01, draws a new seed, and resets all other state."""
        self._may_be_uninitialized = self.weight.is_meta
        if self.weight.is_meta:
            return
        seed, old_version = int(draw_seed()), torch_internals.get_version(self.weight)
        # The shards must differ even if all ranks have the same seed.
        initialization.initialize_centers_(self.weight, seed + 7919 * self.shard.rank, self.shard.world_size > 1)
        # Inside transformers' `from_pretrained`, `nn.init` skips a loaded weight. Its state must then be kept too.
        if torch_internals.get_version(self.weight) != old_version or not hasattr(self.weight, HF_INITIALIZED_FLAG):
            self._reset_running_state()
            self.seed.fill_(seed)
            for tensor in self._get_running_state().values():
                setattr(tensor, HF_INITIALIZED_FLAG, True)

    @assume_constant_result
    def ensure_initialized(self) -> None:
        """Validates the weight and moves the state to its device, which a loader of single tensors does not do."""
        weight = self.weight
        if self._initialized_for == (weight_key := (id(weight), weight.device, weight.shape)):
            return
        if torch_internals.is_data_parallel_replica(self):
            raise RuntimeError("a head does not support nn.DataParallel; use DistributedDataParallel or process_group")
        if deepspeed.get_full_shape(weight) != self.weight_shape:
            raise ValueError(
                f"head.weight must have shape {list(self.weight_shape)}, got {list(weight.shape)}; "
                "use head.remap_classes() to change the classes"
            )
        if self._may_be_uninitialized and not weight.is_meta:
            if _has_nan(_get_local_tensor(weight)[-1:]):
                raise RuntimeError(
                    "head.weight was built on the meta device and never initialized; load it, or call "
                    "head.reset_parameters() (in a transformers model, from its _init_weights)"
                )
            self._may_be_uninitialized = False
        with torch.inference_mode(False), torch_internals.disable_functorch():
            self._move_state_to(weight.device)
        if not weight.is_meta:
            self._check_option_tensors()
        self._initialized_for = weight_key

    def _get_option_tensors(self) -> dict[str, Tensor]:
        """The tensors that the user passed as options, by key."""
        state = self.named_state()
        return {key: state[key] for key in self.list_per_class_keys()}

    def _check_option_tensors(self) -> None:
        """An option that was created on the meta device is NaN until it is loaded."""
        for key, tensor in self._get_option_tensors().items():
            if tensor.is_meta or _has_nan(_get_local_tensor(tensor)):
                raise RuntimeError(
                    f"head.{key.removesuffix(PER_CLASS_SUFFIX)} has no values, because it was created on the meta "
                    "device and not loaded; assign it again, or create it with device='cpu'"
                )

    def _mark_uninitialized(self) -> None:
        """Fills the last row of `weight` with NaN, so that `ensure_initialized` detects uninitialized storage."""
        _get_local_tensor(self.weight.data)[-1:] = torch.nan

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = getattr(self, "weight", None) is not None and self.weight.is_meta
        gradient = self.weight.grad if getattr(self, "weight", None) is not None and self.weight.is_leaf else None
        if isinstance(gradient, LazyGradient) and gradient.state.is_stale():  # an optimizer step has consumed it
            self.weight.grad = None
        super()._apply(fn, recurse)
        if was_meta and not self.weight.is_meta:
            self._may_be_uninitialized = True
            self._mark_uninitialized()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == HF_INITIALIZED_FLAG and self._is_loading_pretrained():
            self._initialize_missing_tensors()

    def _is_loading_pretrained(self) -> bool:
        """Whether `from_pretrained` has just replaced the meta tensors with loaded or uninitialized ones."""
        return not self.weight.is_meta and (self._may_be_uninitialized or hasattr(self.weight, HF_INITIALIZED_FLAG))

    def _initialize_missing_tensors(self) -> None:
        """Initializes the state that `from_pretrained` did not find in its checkpoint."""
        state = {"weight": self.weight} | self.named_state()
        loaded = {key: tensor.detach() for key, tensor in state.items() if hasattr(tensor, HF_INITIALIZED_FLAG)}
        for prefix, module in get_stateful_modules(self).items():
            for name in module.get_per_class_names():
                if prefix + name not in loaded:
                    module.set_per_class(name, module.state_specs[name].per_class_values)
        if "seed" not in loaded:
            self.seed.copy_(draw_seed())
        if "weight" in loaded:
            self.load_state_dict(loaded, strict=False, assign=True)
            return
        self._reset_running_state()
        if torch_internals.get_version(self.weight) == 0:
            self._mark_uninitialized()

    # Remapping

    @torch.inference_mode(False)
    @torch.no_grad()
    def remap_classes(self, mapping: Any, num_classes: int, optimizers: Any = ()) -> None:
        """Renumbers, merges, drops and adds classes. Every rank of a sharded head must make the same call.

        `weight` remains the same parameter object. Its gradient, the per-class margins and class weights, and all
        running state are remapped with it.

        Args:
            mapping: the new index of each current class, or -1 to drop it. Classes with the same new index merge into
                their mean; with sub-centers, the lowest class provides the centers. Unused indices become new classes.
            num_classes: the new number of classes.
            optimizers: the optimizers that hold the weight. The call raises if the state of one cannot be remapped.
                An optimizer that is omitted is remapped too, or else raises at its next step.
        """

        def parse_arguments() -> tuple[IndexMapping, Shard, optimizer_state.RemapPlan, bool]:
            shard = Shard.from_group(check_int("num_classes", num_classes, 2, MAX_NUM_CLASSES), self.shard.group)
            check_weight_rows(shard, self.sub_centers)
            classes = self._parse_mapping(mapping, self.num_classes, shard.num_classes)
            check_submodules(self, self.num_classes)
            fused_optimizer = None if self.fused_optimizer is None else self.fused_optimizer()
            plan = optimizer_state.plan_remap(
                self.weight, optimizers, fused_optimizer, classes.adds_indices(), shard.world_size > 1
            )
            return classes, shard, plan, self._materialize_gradient() is not None

        classes, shard, plan, has_gradient = self._parse_on_all_ranks(parse_arguments)
        if shard.world_size > 1:  # remapping a tensor is a collective operation
            names = str([row.name for row in plan.row_states])
            check_ranks_agree(
                shard.group, {"the optimizer state": names, "`weight.grad is None`": str(not has_gradient)}
            )
        for chain, reason in plan.invalid_chains:
            chain.invalidate(reason)
        gradient, was_lazy = self._materialize_gradient(), isinstance(self.weight.grad, LazyGradient)
        self.weight.grad = None
        if gradient is not None:
            gradient = classes.get_weight_mapping(self.sub_centers).remap_rows(gradient, 0, self.sub_centers)
        self._copy_shared_submodules()
        self.remap_class_tensors(classes, self._get_tensor, self._replace_tensor, plan.row_states)
        torch.autograd.graph.increment_version(self.weight)  # the backward pass of an earlier call must raise
        if gradient is not None and was_lazy:
            gradient = LazyGradient.from_dense(self.weight, gradient)
            gradient.state.process_group = shard.group if shard.world_size > 1 else None
        self.weight.grad = gradient
        self.shard = shard
        for module in get_stateful_modules(self).values():
            module.head_num_classes = shard.num_classes
        self._invalidate_checks()

    def remap_class_tensors(
        self,
        classes: IndexMapping,
        get_tensor: TensorGetter,
        set_tensor: TensorSetter,
        row_states: list[optimizer_state.RowState],
        new_settings: dict[str, Tensor] | None = None,
        weight_only: bool = False,
    ) -> None:
        """Remaps the tensors of this head or of its checkpoint one at a time, so that only one extra copy exists.

        `row_states` is the optimizers' state for the weight. New classes take their per-class settings from
        `new_settings`, by key, or else get the mean over the old classes.
        """
        sub_centers, weight_mapping = self.sub_centers, classes.get_weight_mapping(self.sub_centers)
        seed = (int(self.seed) + int(self.calls) * CALL_STRIDE + self.shard.rank + 7919 * classes.new_count) % 2**63
        generator = torch.Generator(get_tensor("weight").device).manual_seed(seed)

        def initialize_centers(centers: Tensor) -> None:
            centers.normal_(std=initialization.STD, generator=generator)

        set_tensor("weight", weight_mapping.remap_rows(get_tensor("weight"), initialize_centers, sub_centers))
        if weight_only:
            return
        for state, name, initial_value in row_states:
            initial = get_tensor("weight") if initial_value is None else initial_value
            state[name] = weight_mapping.remap_rows(state[name], initial, sub_centers)
        for key in sorted(self.get_sharded_layout().keys() - {"weight"} - self.get_tables().keys()):
            set_tensor(key, classes.remap_rows(get_tensor(key), self.state_specs[key].initial_value))
        for key in self.list_per_class_keys():
            initial = (new_settings or {}).get(key, get_tensor(key).mean().item())
            set_tensor(key, classes.remap_rows(get_tensor(key), initial, is_sharded=False))
        self._remap_table_classes_(get_tensor, classes.new_indices)

    def remap_sample_tensors(self, samples: IndexMapping, get_tensor: TensorGetter, set_tensor: TensorSetter) -> None:
        """Remaps the sharded tables of this head or of its checkpoint, which have one row for each sample."""
        samples = samples.remove_merges()
        for key in sorted(self.get_sharded_layout().keys() & self.get_tables().keys()):
            set_tensor(key, samples.remap_rows(get_tensor(key), self.state_specs[key].initial_value))

    def _remap_table_classes_(self, get_table: TensorGetter, mapping: Tensor) -> None:
        """A subclass whose tables contain class indices overrides this to remap them in place."""

    def _parse_mapping(self, mapping: Any, old_count: int, new_count: int) -> IndexMapping:
        if hasattr(self.weight, "device_mesh"):
            raise TypeError("a head inside FSDP cannot be remapped; remap it before fully_shard")
        if deepspeed.is_partitioned(self.weight):
            raise TypeError("a head under DeepSpeed ZeRO-3 cannot be remapped; remap it before partitioning")
        self.ensure_initialized()
        return IndexMapping(mapping, old_count, new_count, self.shard, self.weight.device)

    def _parse_on_all_ranks[Parsed: tuple[Any, ...]](self, parse_arguments: Callable[[], Parsed]) -> Parsed:
        """Raises on all ranks if `parse_arguments` raises on any, or if its first result, the mapping, differs."""
        if self.shard.world_size == 1:
            return parse_arguments()
        try:
            parsed = parse_arguments()
        except (RuntimeError, TypeError, ValueError) as error:
            all_gather_objects(self.shard.group, (str(error), None))
            raise
        checksum = zlib.crc32(parsed[0].new_indices.cpu().numpy().tobytes())
        expected = f"{parsed[0].new_count} new indices and CRC-32 {checksum:#x}"
        for rank, (message, actual) in enumerate(all_gather_objects(self.shard.group, (None, expected))):
            if message is not None:
                raise ValueError(f"on rank {rank}, {message}")
            if actual != expected:
                raise ValueError(
                    f"mapping must be identical on all ranks; rank {rank} has {actual}, expected {expected}"
                )
        return parsed

    def _materialize_gradient(self) -> Tensor | None:
        """`weight.grad` as a dense tensor, or None if there is none or a fused step has consumed it."""
        if not isinstance(gradient := self.weight.grad, LazyGradient):
            return gradient
        state = gradient.state
        return None if state.dense is None and not state.records else state.materialize()

    def _copy_shared_submodules(self) -> None:
        """Replaces a per-class margin that other heads also use with a copy, so that they keep their classes."""
        for name, module in list(self.named_children()):
            if isinstance(module, Stateful) and module.head_count > 1 and module.get_per_class_names():
                module.head_count -= 1
                setattr(self, name, module_copy := copy.deepcopy(module))
                module_copy.head_count = 1

    def _get_tensor(self, key: str) -> Tensor:
        return self.weight.data if key == "weight" else self.named_state()[key]

    def _replace_tensor(self, key: str, tensor: Tensor) -> None:
        path, _, name = key.rpartition(".")
        module = get_stateful_modules(self)[f"{path}." if path else ""]
        if key == "weight":
            # A change of dtype resets the gradient accumulator, which expects the old shape while an old graph exists.
            other_dtype = torch.float32 if tensor.dtype == torch.float64 else torch.float64
            self.weight.data = tensor.new_empty(0, dtype=other_dtype)
            self.weight.data = tensor
        elif name in module.get_per_class_names():
            module.set_per_class(name, tensor)
        else:
            setattr(module, name, tensor)

    # State dicts

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        old_checksum = self.get_tables().get(table_checksum.KEY)
        if old_checksum is not None and old_checksum.device == self.calls.device:
            new_checksum = table_checksum.compute_checksum(self.num_classes, self.calls)
            self.table_stamp = torch.where(table_checksum.is_valid(old_checksum), new_checksum, old_checksum)
        super()._save_to_state_dict(destination, prefix, *args)
        if self.shard.world_size > 1:
            destination[prefix + SHARD_RANGE_KEY] = torch.tensor([self.shard.start, self.shard.stop, self.num_classes])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        shard, saved_range = self.shard, state.pop(prefix + SHARD_RANGE_KEY, None)
        if saved_range is not None and saved_range.tolist() != [shard.start, shard.stop, shard.num_classes]:
            start, stop, total = saved_range.tolist()
            raise ValueError(
                f"this state dict holds classes {start} to {stop} of {total}, but the head holds {shard.start} to "
                f"{shard.stop} of {shard.num_classes}; fastloss.checkpoint saves all the shards, and loads them on any "
                "number of ranks"
            )
        weight = state.get(prefix + "weight")
        if weight is not None and weight.shape == self.weight.shape:
            if metadata.get("assign_to_params_buffers"):
                self._move_state_to(weight.device)
            self._sanitize_state_dict(state, prefix)
            self._invalidate_checks()
        elif saved_keys := [key for key in self._get_running_state() if prefix + key in state]:
            if weight is None:  # the saved state belongs to some other weight
                self._reset_running_state()
            state.update({prefix + key: self.named_state()[key] for key in saved_keys})
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _sanitize_state_dict(self, state: dict[str, Any], prefix: str) -> None:
        """Edits a state dict that has a weight, so that loading it resets any state that is invalid for that weight."""
        if self._has_different_num_classes(state, prefix):
            for key in self._get_running_state():
                state.pop(prefix + key, None)
        for module_prefix, module in get_stateful_modules(self, prefix).items():
            specs = {name: spec for name, spec in module.state_specs.items() if spec.per_class_values is None}
            # Without any of these names, the state dict is from another kind of head or margin.
            required_names = [name for name, spec in specs.items() if spec.if_absent is None]
            specific_names = [name for name in required_names if module is not self or name not in RNG_STATE_NAMES]
            if not any(module_prefix + name in state for name in specific_names or required_names):
                for name, spec in specs.items():
                    state[module_prefix + name] = _expand_constant(getattr(module, name), spec.initial_value)
                if module is self:
                    state[prefix + "seed"] = self.seed
                continue
            if module is self and self.get_tables():
                self._discard_invalid_tables(state, prefix)
            for name, spec in module.state_specs.items():
                if module_prefix + name not in state and spec.if_absent is not None:
                    state[module_prefix + name] = torch.full_like(getattr(module, name), spec.if_absent)
            missing_names = [name for name in module.state_specs if module_prefix + name not in state]
            module.reset_state([name for name in missing_names if name != "seed"])

    def _has_different_num_classes(self, state: dict[str, Any], prefix: str) -> bool:
        """Whether the weight in `state` was sliced or padded to this head's classes, but the running state was not."""
        tables, current = self.get_tables(), self.named_state()
        class_keys = [key for key in self.get_sharded_layout() if key in current and key not in tables]
        if any(prefix + key in state and state[prefix + key].shape != current[key].shape for key in class_keys):
            return True
        checksum = state.get(prefix + table_checksum.KEY)
        if checksum is None or checksum.is_meta:
            return False
        return table_checksum.has_different_num_classes(checksum, self.num_classes)

    def _discard_invalid_tables(self, state: dict[str, Any], prefix: str) -> None:
        """Replaces the tables in `state` if they have been averaged, or if some of them are missing."""
        tables = self.get_tables()
        saved = {name: state[prefix + name] for name in tables if prefix + name in state}
        if any(tensor.is_meta for tensor in saved.values()):
            return
        is_complete = saved.keys() >= tables.keys() - self.get_optional_keys()
        if table_checksum.KEY in saved:
            is_valid = bool(table_checksum.is_valid(saved[table_checksum.KEY]))
        else:  # release 0.1.0 saved no checksum, but averaging converts integer tensors to floating point
            is_valid = all(saved[name].is_floating_point() == tables[name].is_floating_point() for name in saved)
        if is_complete and is_valid:
            return
        keep_current = is_complete and self.has_intact_tables()  # an average is being loaded into the trained head
        for name in tables if is_complete else saved:
            initial_value = self.state_specs[name].initial_value
            state[prefix + name] = tables[name] if keep_current else torch.full_like(tables[name], initial_value)

    # Pickling and copying

    def _create_transient_attributes(self) -> dict[str, Any]:
        """The initial values of the caches and references that a copy of the head does not inherit."""
        return {"fused_optimizer": None, "_initialized_for": None}

    def _pack_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in self._create_transient_attributes():
            del state[name]
        shard = state.pop("shard")
        return super()._pack_attributes(state) | {
            "shard": shard.num_classes if shard.group is None else shard,  # `deepcopy` keeps the process group
            "may_be_uninitialized": state.pop("_may_be_uninitialized"),
        }

    def _unpack_attributes(self, packed: dict[str, Any]) -> dict[str, Any]:
        shard = packed["shard"] if isinstance(packed["shard"], Shard) else Shard.from_group(packed["shard"], None)
        attributes = super()._unpack_attributes(packed) | self._create_transient_attributes()
        return attributes | {"shard": shard, "_may_be_uninitialized": packed["may_be_uninitialized"]}


def _expand_constant(like: Tensor, value: float) -> Tensor:
    """`torch.full_like`, without the memory."""
    return like.new_full((), value).expand_as(like)


def _has_nan(tensor: Tensor) -> bool:
    """Under `vmap`, whether any slice has one."""
    return bool(torch.func.debug_unwrap(tensor.isnan()).any())


def _get_local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
