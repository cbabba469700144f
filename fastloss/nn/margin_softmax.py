"""The margin softmax as a module that owns its class centers."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastloss import self_check, torch_internals
from fastloss.checks import FLOATS, check_choice, check_int, select_transform_backend
from fastloss.distributed import BatchExchange, Shard, check_ranks_agree
from fastloss.nn import classifier, deepspeed, imprinting, parallelism, pickling, self_test, step, transforms
from fastloss.nn.centers import MAX_NUM_CLASSES, ClassCenters, check_weight_rows
from fastloss.nn.margins import ArcFace, Margin
from fastloss.nn.mining import Mining
from fastloss.nn.replay import CallHistory, is_replaying
from fastloss.nn.stateful import Setting, Stateful, parse_per_class_values
from fastloss.nn.stats import Stats
from fastloss.nn.validation import Options, parse_embeddings, parse_int_vector, parse_labels
from fastloss.ops.margin_softmax.backends import device_guard
from fastloss.ops.margin_softmax.context import ForwardContext
from fastloss.ops.margin_softmax.function import find_nearest_negatives, find_top_classes
from fastloss.ops.margin_softmax.lazy_gradient import register_shard_hook
from fastloss.ops.margin_softmax.per_sample import NEAREST
from fastloss.ops.rng import RngState
from fastloss.torch_internals import assume_constant_result, is_functorch_active

DEFAULT_MARGIN = ArcFace(0.5)  # each head takes a copy
PREDICT_BATCH_SIZE = 4096  # the most embeddings that an unsharded head searches at once


class ScaleSetting(Setting):
    """`head.scale`: a float, or the parameter `learned_scale` if an `nn.Parameter` was assigned."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        learned = None if module is None else module.learned_scale
        return super().__get__(module, owner) if learned is None else learned

    def __set__(self, module: Any, value: Any) -> None:
        if is_learned := isinstance(value, nn.Parameter):
            if value.numel() != 1:
                raise ValueError(f"scale must have one element, got a parameter of shape {list(value.shape)}")
        elif isinstance(value, Tensor):
            raise TypeError("scale must be a number, or an nn.Parameter to learn it, got a plain tensor")
        super().__set__(module, value if not is_learned else 1.0 if value.is_meta else value.item())
        module.learned_scale = value if is_learned else None


class MarginSoftmaxLoss(ClassCenters):
    """The last layer and the loss of a recognition model: cross-entropy over scaled cosines, with a margin.

    It owns the class centers, `weight` [classes * sub_centers, embedding_size]. It processes the classes in chunks, so
    its scratch memory stays within `max_workspace`. After a call, `stats` describes that call. docs/reference.md has
    the formulas.

    Args:
        num_classes: the number of classes, on all ranks together.
        embedding_size: the length of an embedding.
        margin: lowers the label's logit, for example `ArcFace(0.5)` or `CosFace(0.35)`.
        scale: the factor from cosines to logits. `head.scale` may be set between steps; an `nn.Parameter` is learned.
        mining: `MVSoftmax()`, `CurricularFace()` or `InterTopK()` raises the logits of the hard negatives.
        sub_centers: the number of centers per class, up to 16. A class's cosine is the maximum over its centers.
        sample_rate: the fraction of the classes that a training call samples (Partial FC), including the labels.
        label_smoothing: as in `F.cross_entropy`.
        class_weights: [num_classes], as `weight` in `F.cross_entropy`.
        interclass_threshold: a negative whose cosine is above this gets the logit 0, as it may be the same identity.
        reduction: "mean", "sum" or "none", as in `F.cross_entropy`.
        ignore_index: samples with this label contribute to neither the loss nor the running state.
        compute_dtype: the dtype of the matmuls; by default autocast's, or else the inputs'.
        max_workspace: the most bytes of scratch memory that a call may hold. With less, it recomputes more.
        process_group: shards the classes over this group's ranks, each of which passes its own batch.
        backend: "triton", "native", "chunked", "reference", or "auto" for the fastest one that supports the call.
        device: the weight's device.
        dtype: the weight's dtype.
    """

    stats_class: ClassVar[type[Stats]] = Stats
    scale = ScaleSetting(0, exclude_low=True)
    learned_scale: nn.Parameter | None
    class_weights: Any
    _scale: Tensor
    replica_group: Any
    deferred_grad_id: int | None  # set while a fused optimizer trains the weight
    self_test_optimizer: Callable[..., Any] | None  # builds an optimizer like that one
    _history: CallHistory
    _checked_setups: set[object]  # values of `parallelism.get_setup_key`
    _cached_options: Options | None  # until one of them is set
    _cached_backends: dict[tuple[Any, ...], str]  # for each kind of call

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        margin: Margin = DEFAULT_MARGIN,
        scale: float | nn.Parameter = 64.0,
        mining: Mining | None = None,
        sub_centers: int = 1,
        sample_rate: float = 1.0,
        label_smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        interclass_threshold: float | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        compute_dtype: torch.dtype | None = None,
        max_workspace: int | None = None,
        process_group: Any = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shard = Shard.from_group(check_int("num_classes", num_classes, 2, MAX_NUM_CLASSES), process_group)
        super().__init__(shard, sub_centers, check_int("embedding_size", embedding_size, 1))
        self.register_parameter("learned_scale", None)
        self.class_weights, self.margin = class_weights, copy.deepcopy(margin) if margin is DEFAULT_MARGIN else margin
        self.scale, self.mining, self.sample_rate = scale, mining, sample_rate
        self.label_smoothing, self.interclass_threshold = label_smoothing, interclass_threshold
        self.reduction, self.ignore_index, self.backend = reduction, ignore_index, backend
        self.compute_dtype, self.max_workspace = compute_dtype, max_workspace
        self.is_standalone = False  # whether the head ignores the other ranks of its job
        self.saved_by_callback = False  # whether a trainer's checkpoints will hold every shard
        self._last_call: tuple[dict[str, Tensor], tuple[int, int] | None] = {}, None  # the arguments of `Stats`
        check_weight_rows(shard, self._get_options().sub_centers)
        check_choice("dtype", dtype, (None, *FLOATS))
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self._move_state_to(self.weight.device)
        if self.learned_scale is not None and not self.weight.is_meta:
            self.learned_scale.data = self.learned_scale.data.to(self.weight.device)
        self.reset_parameters()

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: None = None,
        *,
        indices: Tensor | None = None,
        sample_weights: Tensor | None = None,
        label_weights: Tensor | None = None,
    ) -> Tensor:
        """Computes the loss, and in training mode updates the running state.

        Args:
            embeddings: [B, embedding_size] or [B, 1, embedding_size], not necessarily normalized.
            labels: [B] or [B, 1], of any integer dtype; with `label_weights`, [B, K].
            indices_tuple: must be None. Loops written for pytorch-metric-learning pass it.
            indices: [B], the samples' indices in the dataset, for RepFace's memory bank.
            sample_weights: [B], multiplies each sample's loss.
            label_weights: [B, K] with K up to 8, for mixup and CutMix. A sample's loss is the weighted sum of its
                losses with each of its labels.
        """
        if indices_tuple is not None:
            raise ValueError(
                f"indices_tuple must be None, as this loss takes no mined pairs, got {type(indices_tuple).__name__}; "
                "pass the samples' dataset indices as indices="
            )
        weight, is_transformed = self.weight, torch_internals.is_transform_active()
        if is_transformed:  # before any collective operation
            transforms.check_call(self.shard.world_size > 1, self._list_state_users() if self.training else [])
        # Before the options, because PyTorch 2.11 cannot keep them over a graph break.
        embeddings, exchange = self._begin_call(embeddings, weight, not (is_transformed and is_functorch_active()))
        options, shard = self._get_options(), self.shard
        targets = parse_labels(
            embeddings, labels, label_weights, sample_weights, self.class_weights, exchange, options, shard.num_classes
        )
        indices = None if indices is None else parse_int_vector("indices", indices, embeddings)
        options, num_soft_classes = self._configure_call(options, indices)
        compute_dtype = options.get_compute_dtype(embeddings, weight)
        backend = self._select_backend(embeddings, weight, compute_dtype, exchange, is_transformed)
        scale = self._scale if (learned_scale := self.learned_scale) is None else learned_scale.reshape(())
        with device_guard(weight.device):
            context = step.prepare_context(
                options,
                backend,
                shard,
                exchange,
                scale,
                embeddings,
                weight,
                targets,
                compute_dtype,
                num_soft_classes,
                self.deferred_grad_id,
            )
            loss, tensors = self._run_call(context, options, indices)
        if (
            not is_replaying()
            and (stats := transforms.unwrap_stats(tensors) if is_transformed else tensors) is not None
        ):
            self.__dict__["_last_call"] = stats, context.local_range
        return loss

    def _configure_call(self, options: Options, indices: Tensor | None) -> tuple[Options, int | None]:
        """Returns the `options` and `num_soft_classes` of `step.prepare_context`."""
        return options, None

    def _run_call(
        self, context: ForwardContext, options: Options, indices: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss, and the tensors behind `stats`."""
        training, batch = None, context.batch
        if self.training and (options.sample_rate < 1 or options.list_batch_observers()):
            training = step.begin_training(context, RngState(self.seed, self.calls), self._history, self.replica_group)
        step.run_forward(context, options, training)
        if training is not None:
            step.count_call(context, training)
        stats = {"labels": batch.labels, "row_stats": batch.row_stats}
        stats |= {"nearest_cosine": batch.row_stats[NEAREST], "nearest_class": context.nearest_class}
        return step.compute_loss(context, options), stats

    def _list_state_users(self) -> list[str]:
        """The names of the components whose running state a training call updates."""
        options = self._get_options()
        return options.list_batch_observers() + ["sample_rate < 1"] * (options.sample_rate < 1)

    @property
    def stats(self) -> Any:
        """Statistics of the last call."""
        return self.stats_class(*self._last_call)

    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Finds the `k` nearest classes of each embedding, without sampling or a margin.

        Args:
            embeddings: [B, embedding_size] or [B, 1, embedding_size].
            k: the number of classes to return for each embedding.

        Returns:
            The cosines [B, k] in descending order, and their classes. An embedding with a NaN gets the class -1.
        """
        with deepspeed.gather_weight(self.weight):
            return self._predict_classes(embeddings, k)

    def _predict_classes(self, embeddings: Tensor, k: int) -> tuple[Tensor, Tensor]:
        weight, is_transformed = self.weight, torch_internals.is_transform_active()
        if is_transformed:
            transforms.check_call(self.shard.world_size > 1, [])
        if hasattr(weight, "full_tensor"):  # FSDP gathers it only for `forward`
            weight = weight.full_tensor()
        embeddings, exchange = self._begin_call(embeddings, weight, check_setup=False)
        options, k = self._get_options(), check_int("k", k, 1, self.num_classes)
        compute_dtype, all_cosines, all_classes = options.get_compute_dtype(embeddings, weight), [], []
        backend = self._select_backend(embeddings, weight, compute_dtype, exchange, is_transformed)
        with device_guard(weight.device):
            for queries in embeddings.split(PREDICT_BATCH_SIZE) if exchange is None else [embeddings]:
                context = step.prepare_context(
                    options, backend, self.shard, exchange, self._scale, queries, weight, None, compute_dtype
                )
                if k == 1:
                    cosines, classes = (values[:, None] for values in find_nearest_negatives(context))
                else:
                    cosines, classes = find_top_classes(context, k)
                local = slice(None) if context.local_range is None else slice(*context.local_range)
                all_cosines.append(cosines[local])
                all_classes.append(classes[local].masked_fill(cosines[local].isnan().any(1, keepdim=True), -1))
        return torch.cat(all_cosines), torch.cat(all_classes)

    def imprint(self, embeddings: Tensor, labels: Tensor) -> None:
        """Sets the centers of the classes in `labels` to the direction of their mean embedding.

        Use it to initialize new classes. Every rank must call it, with the same samples or with different ones.

        Args:
            embeddings: [N, embedding_size] or [N, 1, embedding_size].
            labels: [N], the class of each embedding.
        """
        with deepspeed.gather_weight(self.weight, is_modified=True):
            self.ensure_initialized()
            embeddings = parse_embeddings(embeddings, self.weight)
            group = self.shard.group if self.shard.world_size > 1 else self._get_replica_group()
            labels = parse_int_vector("labels", labels, embeddings)
            imprinting.imprint_centers(self.weight, self.shard, group, embeddings, labels, self.ignore_index)

    def _get_replica_group(self) -> Any:
        return deepspeed.get_group(self.weight) if self.replica_group is None else self.replica_group

    def classifier(self) -> nn.Module:
        """Returns a module that computes the cosines [B, num_classes] of embeddings, for distillation and deployment.

        It shares the head's weight and is differentiable. Its saved and exported forms load without fastloss.
        Under DeepSpeed ZeRO-3 it has a frozen copy of the weight, and every rank must make the call.
        """
        if self.shard.world_size > 1:
            raise RuntimeError(
                "a sharded head has no classifier; load its checkpoint into a head without process_group"
            )
        with deepspeed.gather_weight(self.weight):
            self.ensure_initialized()
            weight = self.weight
            if deepspeed.is_partitioned(weight):  # its data is released at the end of this block
                weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
        return classifier.build_classifier(weight, self.sub_centers)

    def _begin_call(self, embeddings: Tensor, weight: Tensor, check_setup: bool) -> tuple[Tensor, BatchExchange | None]:
        """Runs the checks before any call. The ranks compare their heads first, so that all raise or none does."""
        exchange = None
        if self.shard.world_size > 1:
            exchange = BatchExchange(self.shard.group, len(embeddings), self._describe_setup)
        if check_setup and self.training and not self.is_standalone and dist.is_available() and dist.is_initialized():
            self._check_distributed_setup()
        if torch.compiler.is_compiling() or self._initialized_for != (id(weight), weight.device, weight.shape):
            self.ensure_initialized()
        return parse_embeddings(embeddings, weight), exchange

    def _get_self_test_factory(self) -> Callable[..., "MarginSoftmaxLoss"]:
        """Builds a small head that launches the same kernels as this one: see self_test.py."""
        return MarginSoftmaxLoss

    def _select_backend(
        self,
        embeddings: Tensor,
        weight: Tensor,
        compute_dtype: torch.dtype,
        exchange: BatchExchange | None,
        is_transformed: bool,
    ) -> str:
        if is_transformed:
            return select_transform_backend(self.backend)
        if torch.compiler.is_compiling():  # one graph may run with any batch size
            return self._resolve_backend(128, embeddings.dtype, compute_dtype)
        batch_size = embeddings.shape[0] if exchange is None else sum(exchange.batch_sizes)
        batch_size, precision = min(batch_size, self_test.MAX_BATCH_SIZE), torch_internals.get_cuda_matmul_precision()
        key: tuple[Any, ...] = (batch_size, embeddings.dtype, compute_dtype, precision)
        key += (len(self_test.failed_scopes),)  # after any failed self-test, every head resolves again
        key += (weight.device, weight.dtype, weight.shape, self.deferred_grad_id, *self.margin.state_specs)
        if (backend := self._cached_backends.get(key)) is None:
            backend = self._resolve_backend(batch_size, embeddings.dtype, compute_dtype)
            if not self_check.is_capturing(weight.device):  # a capture postpones the self-test
                self._cached_backends[key] = backend
        return backend

    @assume_constant_result
    def _resolve_backend(self, batch_size: int, embeddings_dtype: torch.dtype, compute_dtype: torch.dtype) -> str:
        return self_test.resolve_backend(
            self._get_options(),
            self.shard,
            self.weight,
            batch_size,
            (embeddings_dtype, compute_dtype),
            self._get_self_test_factory(),
            None if self.deferred_grad_id is None else self.self_test_optimizer,
        )

    def _describe_setup(self) -> dict[str, str]:
        """The values that must be the same on every rank."""
        values = {"kind": type(self).__name__, "num_classes": self.num_classes, "embedding_size": self.embedding_size}
        values |= self._get_options()._asdict() | {"training": self.training}
        values["class_weights"] = "class_weights" in self.state_specs
        values["scale"] = self.scale if self.learned_scale is None else "learned"
        del values["backend"], values["max_workspace"]
        shape, expected = list(self.weight.shape), list(self.weight_shape)
        values["the weight's shape"] = "correct" if shape == expected else f"{shape} instead of {expected}"
        return {name: str(value) for name, value in values.items()}

    @assume_constant_result
    def _check_distributed_setup(self) -> None:
        """In a job of several ranks, checks that the head is sharded or replicated, and broadcasts rank 0's state."""
        if dist.get_world_size() == 1 or (key := parallelism.get_setup_key(self.weight)) in self._checked_setups:
            return
        is_sharded = self.shard.world_size > 1
        if is_sharded and not self.saved_by_callback and parallelism.is_inside_transformers_trainer():
            raise RuntimeError(
                "transformers' Trainer saves only rank 0's state, and would lose this sharded head's other "
                "classes; pass callbacks=[fastloss.checkpoint.transformers.HeadCallback(head)] to it"
            )
        self.replica_group = parallelism.resolve_replica_group(self, self._get_replica_group())
        if self.replica_group is not None:
            check_ranks_agree(self.replica_group, self._describe_setup())
        self.ensure_initialized()
        if (group := self.shard.group or self.replica_group) is not None:
            for name, tensor in self.named_state().items():
                if not (is_sharded and name in self.get_sharded_layout()):
                    dist.broadcast(tensor, group_src=0, group=group)
        if is_sharded and self.weight.requires_grad and self.weight.is_leaf:
            register_shard_hook(self.weight, self.shard.group)
        self._checked_setups.add(key)

    def _get_option_tensors(self) -> dict[str, Tensor]:
        return super()._get_option_tensors() | ({} if self.learned_scale is None else {"scale": self.learned_scale})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.learned_scale is not None and self.learned_scale.is_meta
        super()._apply(fn, recurse)
        if was_meta and self.learned_scale is not None:
            self.learned_scale.data.fill_(torch.nan)
        return self

    def _invalidate_checks(self) -> None:
        super()._invalidate_checks()
        self._checked_setups = set()

    def _get_options(self) -> Options:
        if not torch.compiler.is_compiling() and self._cached_options is not None:
            return self._cached_options
        options = Options(*[getattr(self, name) for name in Options._fields]).validate(self.shard.world_size > 1)
        if not torch.compiler.is_compiling():
            self._cached_options = options
        return options

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Options._fields or name == "shard":
            self._cached_options, self._cached_backends = None, {}
        if name == "scale":  # bypass `nn.Module`, which would register a parameter as "scale"
            return object.__setattr__(self, name, value)
        if name == "class_weights":
            return self._set_class_weights(value)
        if name == "margin" and isinstance(value, Margin):
            value.check_num_classes(self.num_classes)
            value.head_num_classes = self.num_classes
            value.head_count += value is not getattr(self, "margin", None)
        if name in ("margin", "mining") and isinstance(value, Stateful) and hasattr(self, "weight"):
            value.to(self.weight.device)
        if name == "weight" and value is not getattr(self, "weight", None):
            self.deferred_grad_id = None  # a fused optimizer updates only the weight that it was built for
            if hasattr(value, "device_mesh") and self.replica_group is None:
                self.replica_group = parallelism.get_fsdp_group(value, self.shard)
        super().__setattr__(name, value)

    def _set_class_weights(self, values: Any) -> None:
        weight = getattr(self, "weight", None)
        if (
            "class_weights" in self.state_specs
            and self._may_be_uninitialized
            and getattr(values, "shape", ()) == (self.num_classes,)
        ):
            return self._store_state("class_weights", values)  # from a loader, so possibly uninitialized
        values = (
            None if values is None else parse_per_class_values("class_weights", values, 0, math.inf, self.num_classes)
        )
        vars(self).pop("class_weights", None)
        self.set_per_class("class_weights", values, None if weight is None else weight.device)
        if values is None:
            vars(self)["class_weights"] = None

    def _create_transient_attributes(self) -> dict[str, Any]:
        return super()._create_transient_attributes() | {
            "replica_group": None,
            "deferred_grad_id": None,
            "self_test_optimizer": None,
            "_history": CallHistory(),
            "_checked_setups": set(),
            "_cached_options": None,
            "_cached_backends": {},
        }

    def _pack_attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        return super()._pack_attributes(state) | {
            "is_standalone": state.pop("is_standalone"),
            "saved_by_callback": state.pop("saved_by_callback"),
            "last_call": state.pop("_last_call"),
        }

    def _unpack_attributes(self, packed: dict[str, Any]) -> dict[str, Any]:
        return super()._unpack_attributes(packed) | {
            "is_standalone": packed["is_standalone"],
            "saved_by_callback": packed["saved_by_callback"],
            "_last_call": packed["last_call"],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.upgrade_head_state(state))
        if pickling.is_from_0_1_0(state):  # its margins did not record their heads
            self.margin.head_num_classes = self.num_classes
            self.margin.head_count += 1

    def extra_repr(self) -> str:
        return f"{self.num_classes}, {self.embedding_size}, scale={self.settings['scale']:g}, backend={self.backend!r}"


def _check_distributed_state_dict(head: MarginSoftmaxLoss) -> dict[str, str]:
    """Raises for a sharded head. Returns the keys for `torch.distributed.checkpoint` to rename, which are none."""
    if head.shard.world_size > 1:
        raise RuntimeError(
            "torch.distributed.checkpoint would treat the shards of this head as replicas, and keep only one; "
            "pass it only the backbone, and save the head with fastloss.checkpoint"
        )
    return {}


setattr(MarginSoftmaxLoss, torch_internals.DISTRIBUTED_STATE_DICT_HOOK, _check_distributed_state_dict)
