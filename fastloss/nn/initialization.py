"""Draws a head's initial centers."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from fastloss.torch_internals import HF_INITIALIZED_FLAG

STD = 0.01
MIN_PARALLEL_ELEMENTS = 2**28  # of a CPU weight that several threads fill
BLOCK_ELEMENTS = 2**20  # that one generator draws


def initialize_centers_(weight: Tensor, seed: int, is_sharded: bool) -> None:
    """Fills `weight` from N(0, STD^2). A shard or a large CPU weight follows `seed`, and not the global generator.

    PyTorch's CPU generator is serial, and several times slower for 16-bit tensors than for float32.
    """
    is_plain = type(weight) is nn.Parameter and not hasattr(weight, HF_INITIALIZED_FLAG)
    if not (is_plain and weight.is_cpu and weight.numel() >= MIN_PARALLEL_ELEMENTS):
        generator = torch.Generator(weight.device).manual_seed(seed) if is_sharded else None
        nn.init.normal_(weight, std=STD, generator=generator)
        return
    blocks = weight.detach().split(max(1, BLOCK_ELEMENTS // weight.shape[1]))
    first_seed = int(torch.randint(2**32, (), generator=torch.Generator().manual_seed(seed), device="cpu"))

    @torch.inference_mode(weight.is_inference())
    def fill_block(index: int) -> None:
        generator, block = torch.Generator().manual_seed(first_seed + index), blocks[index]
        block.copy_(torch.empty_like(block, dtype=torch.float32).normal_(std=STD, generator=generator))

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        list(executor.map(fill_block, range(len(blocks))))
