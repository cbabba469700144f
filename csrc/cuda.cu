// The CUDA kernels of the LCP and ordinal losses, launched by fastloss/native/row_kernels.py. A group of 1 to 256
// adjacent threads processes a row, and blocks stride over the rows.
//
// Reductions use fixed trees and no atomics, so results are deterministic.
#include "lcp.h"
#include "ordinal.h"

namespace fastloss {

constexpr int kBlockSize = 256, kWarpSize = 32;

struct RowKernelArgs : LossArgs {
  int64_t group_size;
  int64_t num_blocks;    // of row_loss_kernel
  void* global_scratch;  // null if the scratch memory is dynamic shared memory
};

template <class Real>
struct ThreadGroup {
  using V = Real;
  const LossArgs& args;
  int64_t row;
  int rank, size;
  bool is_active;  // false past the last row, which the group repeats to reach every barrier, without writing
  V* scratch;

  FL_INLINE void sync() const { __syncthreads(); }
  FL_INLINE V get_lane_indices() const { return 0; }
  FL_INLINE V get_grad_output() const { return fastloss::get_grad_output<Real>(args, row); }
  FL_INLINE V load_strided(const TensorView& tensor, int64_t start, int64_t stride, int64_t k) const {
    return read_elements<V>(tensor, start + k * stride);
  }
  FL_INLINE V load_column(const TensorView& tensor, int64_t k) const {
    return load_strided(tensor, row * tensor.stride[0], tensor.stride[1], k);
  }
  FL_INLINE void store_column(const TensorView& tensor, int64_t k, V v) const {
    if (is_active) write_elements(tensor, row * args.num_columns + k, v);
  }
  FL_INLINE void store_column_pairs(const TensorView& tensor, int64_t k, V even, V odd) const {
    if (!is_active) return;
    write_elements(tensor, 2 * (row * args.num_columns + k), even);
    write_elements(tensor, 2 * (row * args.num_columns + k) + 1, odd);
  }
  FL_INLINE void load_row(const TensorView& tensor, V* columns) const {
    for (int k = rank; k < args.num_columns; k += size) columns[k] = load_column(tensor, k);
  }
  FL_INLINE void store_row(const TensorView& tensor, const V* columns) const {
    for (int k = rank; k < args.num_columns; k += size) store_column(tensor, k, columns[k]);
  }
};

// Returns the sum over each group of `group_size` adjacent threads in the group's first thread. Every thread of the
// block must call it.
template <class Real>
__device__ Real reduce_group_sum(Real value, int group_size) {
  __shared__ Real warp_sums[kBlockSize / kWarpSize];
  for (int lane_mask = 1; lane_mask < group_size && lane_mask < kWarpSize; lane_mask *= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, lane_mask);
  }
  if (group_size <= kWarpSize) return value;
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x % group_size == 0) {
    for (int w = 1; w < group_size / kWarpSize; ++w) value += warp_sums[threadIdx.x / kWarpSize + w];
  }
  __syncthreads();
  return value;
}

// Reduces the block's sums: into the loss if the grid has one block, else into the workspace.
template <class Real>
__device__ void reduce_block_sum(const LossArgs& args, double sum, double mean_count) {
  sum = reduce_group_sum(sum, kBlockSize);
  mean_count = reduce_group_sum(mean_count, kBlockSize);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return store_reduced_loss<Real>(args, sum, mean_count);
  double* partial = static_cast<double*>(args.workspace.data) + 1 + 2 * blockIdx.x;
  partial[0] = sum;
  partial[1] = mean_count;
}

template <class Loss, class Real, bool Backward>
__global__ void __launch_bounds__(kBlockSize, 3) row_loss_kernel(const RowKernelArgs args) {
  extern __shared__ double shared[];
  const int group_size = int(args.group_size), groups_per_block = kBlockSize / group_size,
            group_index = threadIdx.x / group_size, rank = threadIdx.x % group_size;
  Real* global_scratch = static_cast<Real*>(args.global_scratch);
  Real* scratch = global_scratch ? global_scratch + blockIdx.x * groups_per_block * Loss::get_scratch_size(args)
                                 : reinterpret_cast<Real*>(shared);
  scratch += group_index * Loss::get_scratch_size(args);
  double sum = 0;
  int64_t mean_count = 0;
  for (int64_t row_start = int64_t{blockIdx.x} * groups_per_block; row_start < args.num_rows;
       row_start += int64_t{gridDim.x} * groups_per_block) {
    const bool is_active = row_start + group_index < args.num_rows;
    const ThreadGroup<Real> group{
        args, is_active ? row_start + group_index : args.num_rows - 1, rank, group_size, is_active, scratch};
    const RowResult<Real> result = Loss::template compute_row<Backward>(args, group);
    if (Backward) continue;
    assert(result.is_valid && "fastloss: ordinal labels must be in 0..K-1, and LCP targets must be in 0..1 or NaN");
    if (args.reduction == kNone) {
      const Real loss = reduce_group_sum(result.loss, group_size);
      if (is_active && rank == 0) write_elements(args.loss, group.row, loss);
    } else if (is_active) {
      sum += result.loss;
      if (rank == 0) mean_count += result.mean_count;
    }
  }
  if (!Backward && args.reduction != kNone) reduce_block_sum<Real>(args, sum, double(mean_count));
}

template <class Real>
__global__ void __launch_bounds__(kBlockSize) reduce_partials_kernel(const RowKernelArgs args) {
  const double* partials = static_cast<const double*>(args.workspace.data) + 1;
  double sum = 0, mean_count = 0;
  for (int b = threadIdx.x; b < args.num_blocks; b += kBlockSize) {
    sum += partials[2 * b];
    mean_count += partials[2 * b + 1];
  }
  reduce_block_sum<Real>(args, sum, mean_count);
}

}  // namespace fastloss
