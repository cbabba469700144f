"""The heads' self-test: a small head with the caller's options trains on Triton and on the chunked backend.

"auto" uses Triton only if the two agree.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss import self_check
from fastloss.distributed import Shard, all_gather_objects
from fastloss.native.build import SOURCE_DIRECTORY
from fastloss.nn.margins import ArcFace, Circle, CombinedMargin, CosFace, Margin
from fastloss.nn.validation import Options
from fastloss.ops.margin_softmax.backends import select_backend
from fastloss.ops.margin_softmax.context import ADDITIVE
from fastloss.torch_internals import get_cuda_matmul_precision

FALLBACK_BACKEND = "chunked"
MAX_NUM_CLASSES, MAX_BATCH_SIZE = 16384, 1024  # by default, no larger problem uses other kernels
STEP_COUNT = 3  # so that it reaches the cached launches
_passed_keys: set[tuple[Any, ...]] = set()
failed_scopes: set[tuple[Any, ...]] = set()  # (device, process group)


class _CustomMargin(Margin):
    """Represents every margin that has no kernel."""

    def forward(self, cosine: Tensor) -> Tensor:
        return cosine - 0.2


def _build_similar_margin(margin: Margin, num_classes: int) -> Margin | float:
    """A value of the `margin` option that launches the same kernels as `margin`."""
    if margin.transforms_negatives:
        return Circle() if isinstance(margin, Circle) else 0.2  # SphereFace2Loss takes a number
    if (parameters := margin.get_kernel_margin(torch.empty(0, device="meta"))) is None:
        return _CustomMargin()
    if parameters.kind != ADDITIVE:
        return type(margin)()
    angle, cosine = (
        torch.linspace(0, 0.3, num_classes, device="cpu") if value is not None and value.ndim else 0.2
        for value in (parameters.angle, parameters.cosine)
    )
    if parameters.angle is None:
        return CosFace(cosine)
    return ArcFace(angle) if parameters.cosine is None else CombinedMargin(angle, cosine)


def _describe_factory(factory: Callable[..., Any] | None) -> tuple[Any, ...]:
    """The class and the keyword arguments of a head's or optimizer's factory, as a hashable value."""
    return (factory.func, *factory.keywords.items()) if isinstance(factory, functools.partial) else (factory,)


@dataclasses.dataclass(frozen=True)
class KernelSelfTest:
    """The values that determine which kernels a call launches."""

    head_factory: Callable[..., Any]
    optimizer_factory: Callable[..., Any] | None
    options: Options
    num_sampled_classes: int
    batch_size: int
    embedding_size: int
    embeddings_dtype: torch.dtype
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype
    device: torch.device

    @property
    def num_classes(self) -> int:
        return self.num_sampled_classes * (1 if self.options.sample_rate == 1 else 2)

    def build_head_options(self) -> dict[str, Any]:
        options = self.options
        head_options = {
            "margin": _build_similar_margin(options.margin, self.num_classes),
            "mining": None if options.mining is None else type(options.mining)(),
            "sub_centers": options.sub_centers,
            "sample_rate": 1.0 if options.sample_rate == 1 else 0.5,
            "interclass_threshold": options.interclass_threshold and 0.9,
            "reduction": options.reduction,
            "compute_dtype": self.compute_dtype,
            "scale": 8.0,  # so small that no sample's loss vanishes, and that no discontinuity at a threshold matters
        }
        return head_options | {"label_smoothing": 0.1} if options.label_smoothing else head_options

    def run_steps(self, backend: str) -> Iterator[self_check.Results]:
        """Yields the results of each step. All start from the same weight, so that rounding errors do not compound.

        It draws from its own generator, and builds the head on the meta device, where `reset_parameters` draws nothing.
        """
        options, generator = self.build_head_options(), torch.Generator().manual_seed(0)
        # In a smaller batch, one differently rounded element of a 16-bit weight can exceed the tolerance of the step.
        batch_size = max(self.batch_size, 16 if self.weight_dtype.itemsize == 2 else 2)
        head = self.head_factory(self.num_classes, self.embedding_size, backend=backend, device="meta", **options)
        centers = F.normalize(torch.randn(head.weight_shape, generator=generator))
        labels = torch.randint(self.num_classes, (batch_size,), generator=generator)
        true_centers = torch.where(torch.arange(batch_size) % 4 == 3, labels.roll(1), labels) * head.sub_centers
        noise = F.normalize(torch.randn(batch_size, self.embedding_size, generator=generator))
        samples = centers[true_centers] + 0.5 * noise
        head.weight = torch.nn.Parameter(centers.to(self.device, self.weight_dtype, copy=True))
        head.is_standalone, initial_weight = True, head.weight.detach().clone()
        optimizer = self.optimizer_factory and self.optimizer_factory(head)
        for step in range(STEP_COUNT):
            indices = torch.arange(batch_size).roll(step)  # a launch that read an earlier step's tensors would differ
            embeddings = samples[indices].to(self.device, self.embeddings_dtype).requires_grad_()
            loss = head(embeddings, labels[indices], indices=indices)
            (loss.sum() * (batch_size if options["reduction"] == "mean" else 1)).backward()
            results = {"the loss": loss.detach(), "the embeddings' gradient": embeddings.grad}
            if hasattr(head, "bias"):
                results["the bias's gradient"], head.bias.grad = head.bias.grad, None
            if optimizer is None:
                yield results | {"the weight's gradient": head.weight.grad}
            else:
                optimizer.step()
                yield results | {"the step": head.weight.detach().float() - initial_weight.float()}
            head.zero_grad()
            head.weight.detach().copy_(initial_weight)

    def compare_backends(self) -> str | None:
        """Describes the first mismatch, or returns None."""
        dtypes = {self.embeddings_dtype, self.weight_dtype, self.compute_dtype}
        tolerance = 0.01 if dtypes == {torch.float32} and get_cuda_matmul_precision() != "tf32" else 0.05
        steps = zip(self.run_steps("triton"), self.run_steps(FALLBACK_BACKEND), strict=True)
        for step, (actual, expected) in enumerate(steps, 1):
            if (mismatch := self_check.describe_mismatch(actual, expected, tolerance)) is not None:
                return f"in step {step} of {STEP_COUNT}, {mismatch}"
        return None

    def run_test(self) -> str | None:
        """Returns a failure report, or None if the test passes now or has passed in an earlier process."""
        import fastloss.ops.margin_softmax.triton.config as config  # Triton is optional

        tiles = config.select_config(
            self.device, self.compute_dtype, self.batch_size, self.embedding_size, self.num_sampled_classes
        )
        factories = [_describe_factory(factory) for factory in (self.head_factory, self.optimizer_factory)]
        dtypes = self.embeddings_dtype, self.weight_dtype, self.compute_dtype
        subject = (
            f"{factories}, D={self.embedding_size}, {dtypes}, {self.build_head_options()}, "
            f"compiling={torch.compiler.is_compiling()}\n"
            f"{tiles}, sources {[*map(self_check.hash_sources, (self_check.PACKAGE_DIRECTORY, SOURCE_DIRECTORY))]}"
        )
        return self_check.run_check(self.device, subject, self.compare_backends)


def resolve_backend(
    options: Options,
    shard: Shard,
    weight: Tensor,
    batch_size: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    head_factory: Callable[..., Any],
    optimizer_factory: Callable[..., Any] | None = None,
) -> str:
    """The name of the backend for a call. `dtypes` are those of the embeddings and of the matmuls.

    Every rank of a sharded head gets here with the same key in the same call, so that they can agree on the outcome.
    """
    backend = select_backend(options.backend, weight, *dtypes)
    if options.backend != "auto":
        return backend
    device, group = weight.device, shard.group if shard.world_size > 1 else None
    scope = device, None if group is None else weakref.ref(group)  # a destroyed group must be freed
    if scope in failed_scopes:
        return FALLBACK_BACKEND
    batch_size = min(batch_size, MAX_BATCH_SIZE)
    key = (
        *(scope, weight.dtype, dtypes, shard.num_classes, weight.shape[1], batch_size),
        *(_describe_factory(head_factory), _describe_factory(optimizer_factory)),
        *(type(options.margin), tuple(options.margin.state_specs), type(options.mining), options.sub_centers),
        *(options.sample_rate, options.reduction, not options.label_smoothing, options.interclass_threshold is None),
        *(get_cuda_matmul_precision(), torch.compiler.is_compiling()),
    )
    if key in _passed_keys or self_check.is_capturing(device):  # nothing can be checked during a capture
        return backend
    report = None
    if backend == "triton":
        test = KernelSelfTest(
            head_factory=head_factory,
            optimizer_factory=optimizer_factory,
            options=options,
            num_sampled_classes=min(MAX_NUM_CLASSES, max(2, round((shard.stop - shard.start) * options.sample_rate))),
            batch_size=batch_size,
            embedding_size=weight.shape[1],
            embeddings_dtype=dtypes[0],
            weight_dtype=weight.dtype,
            compute_dtype=dtypes[1],
            device=device,
        )
        report = test.run_test()
    for failure in filter(None, [report] if group is None else all_gather_objects(group, report)):
        self_check.warn_failure(failure)
        failed_scopes.add(scope)
        return FALLBACK_BACKEND
    _passed_keys.add(key)
    return backend
