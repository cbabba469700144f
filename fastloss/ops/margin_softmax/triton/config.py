"""Tile shapes: fixed for each architecture and dtype, unless `python -m fastloss.tune` has saved better ones.

There is no autotuning at run time, so the first step does not wait for it.
"""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastloss.files import get_cache_directory
from fastloss.native.integers import ceil_div
from fastloss.ops.margin_softmax.triton.common import INTERPRETED, next_power_of_2
from fastloss.self_check import describe_environment
from fastloss.torch_internals import get_cuda_matmul_precision

MAX_TILES_PER_CHUNK = 2048
CUBLAS_MIN_BATCH_SIZE = 768  # from this size, the exponentials that `grad_weight_kernel` reads do not fit in L2
# For each tunable field of `Config`, its key in the tuning file.
TUNING_KEYS = {"use_cublas": "library_product", "logits": "scan", "grad_x": "grad_x", "grad_weight": "gradient"}


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90; 0 for the interpreter
    num_sms: int


class MatmulConfig(NamedTuple):
    """The tile shape and schedule of a matmul kernel. Tuning files store these fields as a list, in this order."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 3
    blocks_per_sm: int = 2
    max_weight_elements: int = 4096  # that a program holds in registers at once

    def get_rows_per_load(self, block_d: int) -> int:
        """Return the number of weight rows, each of `block_d` elements, that a program loads at once."""
        return min(self.block_m, self.block_n, max(1, self.max_weight_elements // block_d))

    def get_compile_options(self) -> dict[str, int]:
        max_registers = min(255, 256 // (self.num_warps * self.blocks_per_sm) * 8)
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": max_registers}


class Config(NamedTuple):
    logits: MatmulConfig  # (m, n, k) = (B, C, D)
    grad_x: MatmulConfig  # (m, n, k) = (B, D, C)
    grad_weight: MatmulConfig  # (m, n, k) = (C, D, B)
    precision: str  # `input_precision` of `tl.dot`
    d_padded: int
    num_sms: int
    d_alignment: int  # `d_padded` is a multiple of this
    max_chunk_size: int
    use_cublas: bool  # for the matmul of the weight gradient

    @property
    def block_c(self) -> int:
        """The number of classes in a tile."""
        return self.logits.block_n


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if INTERPRETED:
        return DeviceProperties(0, 2)
    properties = torch.cuda.get_device_properties(device)
    return DeviceProperties(properties.major * 10 + properties.minor, properties.multi_processor_count)


_tuning_revision = 0


def get_global_settings(device: torch.device) -> tuple[DeviceProperties, str, int]:
    """Return all that `select_config` depends on besides its arguments, for use in cache keys."""
    return get_device_properties(device), get_cuda_matmul_precision(), _tuning_revision


def get_tuning_path(device: torch.device) -> Path:
    return (
        get_cache_directory() / f"tiles-{hashlib.sha256(describe_environment(device).encode()).hexdigest()[:16]}.json"
    )


@functools.cache
def load_tuned_configs(device: torch.device) -> dict[str, dict[str, Any]]:
    """Return, for each size bucket, the values that override the defaults, under the keys in `TUNING_KEYS`."""
    path = get_tuning_path(device)
    return json.loads(path.read_text()) if path.exists() else {}


def set_tuned_config(device: torch.device, size_bucket: str, overrides: dict[str, Any]) -> None:
    """Set the overrides of `size_bucket` for this process, and invalidate the cached launch plans."""
    global _tuning_revision
    load_tuned_configs(device)[size_bucket] = overrides
    _tuning_revision += 1


def _get_precision(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "ieee"
    # Three TF32 matmuls have the accuracy of float32, and still run on the tensor cores.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def get_size_bucket(dtype: torch.dtype, batch_size: int, embedding_size: int, num_classes: int) -> str:
    """Return the name of the range of sizes that use the same tuned config."""
    sizes = f"B<={next_power_of_2(batch_size)}, D={embedding_size}, C<={next_power_of_2(num_classes)}"
    return f"{dtype} {_get_precision(dtype)}, {sizes}"


def select_config(
    device: torch.device, dtype: torch.dtype, batch_size: int, embedding_size: int, num_classes: int
) -> Config:
    """Return the default or tuned config. With sampling, `num_classes` is the number of sampled classes."""
    properties = get_device_properties(device)
    config = _get_default_config(properties, _get_precision(dtype), 64 if batch_size <= 64 else 128, embedding_size)
    if properties.capability:
        config = _shrink_tiles(config, num_classes)
        if batch_size >= CUBLAS_MIN_BATCH_SIZE and dtype != torch.float32:
            config = config._replace(use_cublas=True)
    tuned_configs = load_tuned_configs(device)
    if tuned_configs and (
        overrides := tuned_configs.get(get_size_bucket(dtype, batch_size, embedding_size, num_classes))
    ):
        config = apply_overrides(config, overrides)
    max_batch_size = (2**31 - 1) // max(config.d_padded, config.block_c)  # offsets within a batch are int32
    if batch_size > max_batch_size:
        raise ValueError(f"embeddings must have at most {max_batch_size} rows on the Triton backend, got {batch_size}")
    return config


@functools.cache
def _get_default_config(properties: DeviceProperties, precision: str, block_b: int, embedding_size: int) -> Config:
    if properties.capability == 0:  # small tiles, so that small tests cross every tile boundary
        logits = grad_x = grad_weight = MatmulConfig(16, 16, 16, max_weight_elements=2**16)
    elif precision != "ieee":
        logits = grad_x = grad_weight = MatmulConfig(64, 64, 32 if properties.capability == 90 else 16)
    elif properties.capability == 90:
        logits = MatmulConfig(block_b, 128, 64, max_weight_elements=8192)
        grad_x = MatmulConfig(block_b, 256, 64, num_warps=8, num_stages=4, blocks_per_sm=1)
        grad_weight = MatmulConfig(128, 128, 64)
    else:
        logits = grad_x = MatmulConfig(block_b, 128, 32, num_warps=8, blocks_per_sm=1)
        grad_weight = MatmulConfig(128, 128, 32, num_warps=8, blocks_per_sm=1)
    d_alignment = 16 if properties.capability == 0 else 64
    d_padded = ceil_div(embedding_size, d_alignment) * d_alignment
    grad_x, grad_weight = (
        matmul._replace(block_n=min(matmul.block_n, next_power_of_2(d_padded))) for matmul in (grad_x, grad_weight)
    )
    max_chunk_size = logits.block_n * (4 if properties.capability == 0 else MAX_TILES_PER_CHUNK)
    return Config(
        logits, grad_x, grad_weight, precision, d_padded, properties.num_sms, d_alignment, max_chunk_size, False
    )


def _shrink_tiles(config: Config, num_classes: int) -> Config:
    """Use smaller tiles if `num_classes` would leave more than half of the SMs idle."""
    block_c, min_tiles = config.block_c, config.num_sms // 2
    while block_c > 16 and ceil_div(num_classes, block_c) < min_tiles:
        block_c //= 2
    if block_c == config.block_c:
        return config
    return config._replace(
        logits=MatmulConfig(64 if ceil_div(num_classes, block_c) >= min_tiles else 16, block_c, config.logits.block_k),
        grad_x=MatmulConfig(64, min(64, config.grad_x.block_n), min(block_c, config.grad_x.block_k)),
        grad_weight=MatmulConfig(block_c, min(64, config.grad_weight.block_n), config.grad_weight.block_k),
        max_chunk_size=block_c * MAX_TILES_PER_CHUNK,
        use_cublas=True,
    )


def apply_overrides(config: Config, overrides: dict[str, Any]) -> Config:
    """Apply an entry of the tuning file. Class dimensions are capped at `block_c`, which fixes the memory layout."""
    values = {field: overrides.get(key, getattr(config, field)) for field, key in TUNING_KEYS.items()}
    logits, grad_x, grad_weight = (MatmulConfig(*values[field]) for field in ("logits", "grad_x", "grad_weight"))
    return config._replace(
        logits=logits._replace(block_n=config.block_c),
        grad_x=grad_x._replace(block_k=min(grad_x.block_k, config.block_c)),
        grad_weight=grad_weight._replace(block_m=min(grad_weight.block_m, config.block_c)),
        use_cublas=values["use_cublas"],
    )


def reduce_register_pressure(matmul: MatmulConfig, keeps_logits: bool, keeps_extra_tile: bool) -> MatmulConfig:
    """Leave registers in `logits_kernel` for a tile of logits beside the cosines, and for a sub-center or slopes."""
    if keeps_logits or (keeps_extra_tile and matmul.num_warps == 8):
        matmul = matmul._replace(block_m=min(matmul.block_m, 64))
    return matmul._replace(num_warps=8, blocks_per_sm=1) if keeps_extra_tile else matmul
