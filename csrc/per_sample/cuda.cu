// The CUDA driver of the per-sample kernels. One block runs a task.
//
// Reductions use fixed trees and no atomics, so results are deterministic.
#include "kernels.h"

namespace fastloss::per_sample {

struct Block {
  using V = float;
  static constexpr int kSize = kSamplesPerTask, kWarpSize = 32;
  int rank;

  template <class T>
  __device__ T sum(T value) const {
    __shared__ T warp_sums[kSize / kWarpSize];
    for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2)
      value += __shfl_xor_sync(0xffffffffu, value, lane_mask);
    if (rank % kWarpSize == 0) warp_sums[rank / kWarpSize] = value;
    __syncthreads();
    value = 0;
    for (const T warp_sum : warp_sums) value += warp_sum;
    __syncthreads();
    return value;
  }
};

}  // namespace fastloss::per_sample

#define FL_DEFINE_CUDA_KERNEL(name, Kernel)                                                      \
  extern "C" __global__ void __launch_bounds__(fastloss::per_sample::Block::kSize)               \
      fastloss_##name(const fastloss::per_sample::Kernel kernel) {                               \
    const bool is_valid = kernel.run(fastloss::per_sample::Block{int(threadIdx.x)}, blockIdx.x); \
    assert(is_valid && "fastloss: a label or a sample index is out of range");                   \
  }
FL_PER_SAMPLE_KERNELS(FL_DEFINE_CUDA_KERNEL)
