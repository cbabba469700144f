"""Every private name of PyTorch that the package relies on. tests/test_torch_internals.py tests what each assumes.

Those that every step calls are aliases, which cost no Python frame.

The hooks that subclasses of `nn.Module` and `Tensor` are meant to override, such as `_load_from_state_dict`, are
overridden where they are needed.
"""

import datetime
import functools
import gc
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

# Compiling


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which takes a second."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def disable_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable`, which imports the compiler only when the function is called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def guard_scalar(value: float) -> float:
    """Makes the compiler treat a number as a constant, and recompile if it changes."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value)


# Devices


assert_async = torch._assert_async  # (condition, message); fails on the device, so the host need not wait for it
# `torch.backends.cuda.matmul.fp32_precision`, in a fifth of the time.
get_cuda_matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")


def get_raw_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def multiply_with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """a b^T, in float32 on the CPU."""
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


# Autograd


get_version: Callable[[Tensor], int] = operator.attrgetter("_version")  # increases with each in-place change
get_graph_task_id = torch._C._current_graph_task_id  # identifies this thread's backward pass; -1 outside one
get_next_sequence_number = torch.autograd._get_sequence_nr  # autograd numbers a thread's nodes in order of creation
# Given True, returns the active (pack, unpack) hooks or None. Each run of a non-reentrant checkpoint has its own.
get_saved_tensors_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks


def queue_backward_callback(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def get_current_node_sequence_number() -> int:
    """The number of the node whose backward is running."""
    return torch._C._current_autograd_node()._sequence_nr()


def register_first_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """`register_hook`, ahead of the hooks that the tensor has already."""
    handle, hooks = tensor.register_hook(hook), tensor._backward_hooks
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


# Function transforms


def is_functorch_active() -> bool:
    """Whether the caller is inside a `torch.func` transform, such as `grad` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def is_transform_active() -> bool:
    """Whether the caller is inside a `torch.func` transform, or a `dual_level` of forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def disable_functorch() -> AbstractContextManager[Any]:
    """Inside it, operations on plain tensors return plain tensors, which may outlive the transform."""
    return torch._C._DisableFuncTorch()


# Tensor subclasses

DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
FOREACH_NORM = torch.ops.aten._foreach_norm
FOREACH_MULTIPLY = torch.ops.aten._foreach_mul_
FOREACH_DIVIDE = torch.ops.aten._foreach_div_
FOREACH_ZERO = torch.ops.aten._foreach_zero_
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_  # what GradScaler does to gradients
make_wrapper_subclass = Tensor._make_wrapper_subclass  # a tensor with no storage, for `__torch_dispatch__`


def set_data(tensor: Tensor, like: Tensor) -> None:
    """`tensor.data = like`, for a subclass that overrides `data`."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, like)


def allow_foreach(tensor_class: type[Tensor]) -> None:
    """Lets clipping and optimizers keep their fast paths for a list that holds such a tensor, as DTensor does."""
    _foreach_supported_types.append(tensor_class)
    _optimizer_foreach_types.append(tensor_class)


# Process groups


def get_group_timeout(group: Any) -> datetime.timedelta:
    """The timeout of the collectives of `group`, or PyTorch's default if its backend exposes no options."""
    backend = group._get_backend(group._device_types[0])
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    try:
        return backend.options._timeout
    except (AttributeError, RuntimeError):
        return torch.distributed.constants.default_pg_timeout


# Optimizers


def runs_step_hooks(optimizer: Any) -> bool:
    """Whether `step` calls registered hooks. `Optimizer.__init__` enables that, and wrappers often skip it."""
    return getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks")


# Wrappers of modules


def get_active_ddp() -> DistributedDataParallel | None:
    """The DistributedDataParallel whose forward pass is running."""
    return DistributedDataParallel._get_active_ddp_module()


def find_ddp_wrapper(parameter: Tensor) -> DistributedDataParallel | None:
    """DDP sets no attribute on the module that it wraps, so outside its forward pass this searches all live objects."""

    def find_wrapper(items: Iterable[Any]) -> DistributedDataParallel | None:
        wrappers = (item for item in items if issubclass(type(item), DistributedDataParallel))
        return next((w for w in wrappers if any(p is parameter for p in getattr(w, "_module_parameters", ()))), None)

    return find_wrapper([get_active_ddp()]) or find_wrapper(gc.get_objects())


def hide_from_ddp(model: nn.Module, names: list[str]) -> None:
    """Makes DDP ignore the parameters and buffers in `names`. `model` is a DDP, or a module that one will wrap."""
    if isinstance(model, DistributedDataParallel):
        model.parameters_to_ignore.update(names)
        model._assign_modules_buffers()
    else:
        ignored_names = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored_names)


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers, as the dictionary that some loaders write to directly."""
    return module._buffers


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


# `get_model_state_dict` and `set_model_state_dict` call this method on each module that has it and has children.
DISTRIBUTED_STATE_DICT_HOOK = "_fqn_modifiers"
# transformers' `from_pretrained` sets this on each tensor that it has loaded, and then on each initialized module.
HF_INITIALIZED_FLAG = "_is_hf_initialized"
