"""The emulator must report the faults that the kernels' tests rely on it to find."""

import struct

import pytest
import torch

from fastloss.native import cuda
from tests.native.cuda_emulator import emulate_kernels

SOURCE = """
namespace fastloss {
struct Args { float* out; long fault; };
extern "C" __global__ void fastloss_sum(const Args args) {
  __shared__ float warp_sum;
  if (threadIdx.x >= 32) {  // only the second warp shuffles
    float value = threadIdx.x;
    for (int lane_mask = 1; lane_mask < 32; lane_mask *= 2) value += __shfl_xor_sync(0xffffffffu, value, lane_mask);
    warp_sum = value + blockIdx.x;
  }
  if (args.fault != 1 || threadIdx.x < 32) __syncthreads();
  assert(args.fault != 2);
  if (args.fault == 3) shared[0] = 0;
  if (threadIdx.x == 0) args.out[blockIdx.x] = warp_sum;
}
}
"""


def test_emulator_runs_warp_shuffles_and_reports_faults(monkeypatch, tmp_path):
    emulate_kernels(monkeypatch)
    monkeypatch.setenv("FASTLOSS_CACHE", str(tmp_path))
    (tmp_path / "sum.cu").write_text(SOURCE)
    output = torch.zeros(2)
    kernel = cuda.get_kernel(output.device, str(tmp_path / "sum.cu"), "fastloss_sum")
    for fault, message in ((1, "divergent barrier"), (2, "args.fault != 2"), (3, "write past shared memory")):
        with pytest.raises(RuntimeError, match=message):
            kernel.launch(2, 64, 0, struct.pack("2q", output.data_ptr(), fault))
    with pytest.raises(RuntimeError, match="size of `argument`"):
        kernel.launch(2, 64, 0, bytes(8))
    kernel.launch(2, 64, 0, struct.pack("2q", output.zero_().data_ptr(), 0))
    assert output.tolist() == [sum(range(32, 64)), sum(range(32, 64)) + 1]
