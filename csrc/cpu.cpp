// The CPU driver. Threads process chunks of rows. Vector lanes hold rows (LCP, and ordinal losses with few tasks) or
// tasks (other ordinal losses).
//
// The chunks depend only on the shape and are summed in order, so results do not depend on the number of threads.
#include <algorithm>
#include <vector>

#include "closure.h"
#include "decoding.h"
#include "lcp.h"
#include "ordinal.h"

namespace fastloss {
namespace {

constexpr int64_t kChunkElements = 1 << 14;
constexpr int64_t kMinParallelLcpChunks = 2, kMinParallelOrdinalChunks = 4;  // enough to amortize waking a thread

template <class V>
__attribute__((noinline)) V gather_elements(void* data, DType dtype, int64_t offset, int64_t stride, int64_t count) {
  const TensorView tensor{data, dtype, {}};  // not a reference, which would keep the caller's copy out of registers
  V v{};
  for (int i = 0; i < std::min<int64_t>(count, kWidth<V>); ++i) {
    v[i] = read_elements<Scalar<V>>(tensor, offset + i * stride);
  }
  return v;
}

// Reads up to `count` elements, `stride` apart. The remaining lanes hold unspecified values from before offset `end`.
template <class V>
FL_INLINE V read_lanes(const TensorView& tensor, int64_t offset, int64_t stride, int64_t count, int64_t end) {
  constexpr int W = kWidth<V>;
  if (stride == 1 && offset + W <= end) return read_elements<V>(tensor, offset);
  if (stride == 2 && offset + 2 * W <= end) {
    return extract_even_lanes(read_elements<V>(tensor, offset), read_elements<V>(tensor, offset + W),
                              LaneSequence<V>{});
  }
  return gather_elements<V>(tensor.data, tensor.dtype, offset, stride, count);
}

// The offset just past the last element of a tensor with the logits' rows and columns.
FL_INLINE int64_t get_end_offset(const LossArgs& args, const TensorView& tensor) {
  return (args.num_rows - 1) * tensor.stride[0] + (args.num_columns - 1) * tensor.stride[1] + 1;
}

struct PartialSums {
  double sum = 0, mean_count = 0;
  bool is_valid = true;
};

// A single-thread group with a different row in each lane.
template <class Real>
struct RowPerLane {
  using V = Vector<Real>;
  static constexpr int W = kWidth<V>, rank = 0, size = 1;
  const LossArgs& args;
  int64_t row, num_rows;
  V* scratch;

  void sync() const {}

  void load_row(const TensorView& tensor, V* columns) const {
    const int64_t end = get_end_offset(args, tensor);
    for (int64_t k = 0; k < args.num_columns; k += W) {
      V tile[W];
      for (int i = 0; i < W; ++i) {  // padding lanes repeat the last row
        const int64_t offset = (row + std::min<int64_t>(i, num_rows - 1)) * tensor.stride[0] + k * tensor.stride[1];
        tile[i] = read_lanes<V>(tensor, offset, tensor.stride[1], args.num_columns - k, end);
      }
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) {
        if (k + i < args.num_columns) columns[k + i] = tile[i];
      }
    }
  }

  // Stores the last columns first, so that lanes written past the end of a row are overwritten afterward.
  void store_row(const TensorView& tensor, const V* columns) const {
    const int64_t K = args.num_columns;
    for (int64_t k = (K - 1) / W * W; k >= 0; k -= W) {
      V tile[W];
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) tile[i] = columns[std::min(k + i, K - 1)];
      transpose(tile);
      for (int i = 0; i < num_rows; ++i) write_elements(tensor, (row + i) * K + k, tile[i], (num_rows - i) * K - k);
    }
  }

  FL_INLINE V load_column(const TensorView& tensor, int64_t k) const {
    if (tensor.stride[0] == 0) return splat<V>(read_elements<Real>(tensor, k * tensor.stride[1]));
    const int64_t offset = row * tensor.stride[0] + k * tensor.stride[1];
    return gather_elements<V>(tensor.data, tensor.dtype, offset, tensor.stride[0], num_rows);
  }

  // Loads from a tensor with one element per row. Padding lanes hold later rows' elements, or 0.
  FL_INLINE V load_row_values(const TensorView& tensor) const {
    return read_lanes<V>(tensor, row * tensor.stride[0], tensor.stride[0], num_rows,
                         (args.num_rows - 1) * tensor.stride[0] + 1);
  }

  V get_grad_output() const {
    V v = splat<V>(fastloss::get_grad_output<Real>(args, row));
    for (int i = 1; i < num_rows && args.reduction == kNone; ++i) v[i] = fastloss::get_grad_output<Real>(args, row + i);
    return v;
  }

  template <class Loss, bool Backward>
  static PartialSums process_chunk(const LossArgs& args, int64_t begin, int64_t end) {
    static thread_local std::vector<V> scratch;
    scratch.resize(Loss::get_scratch_size(args));
    PartialSums sums;
    for (int64_t row = begin; row < end; row += W) {
      const RowPerLane group{args, row, std::min<int64_t>(W, end - row), scratch.data()};
      const auto result = Loss::template compute_row<Backward>(args, group);
      if (Backward) continue;
      if (args.reduction == kNone) write_elements(args.loss, row, result.loss, group.num_rows);
      const auto row_mask = make_lane_indices<V>(LaneSequence<V>{}) < Real(group.num_rows);
      sums.sum += reduce_sum(row_mask ? result.loss : V{});
      if constexpr (std::is_same_v<decltype(result.mean_count), V>) {
        sums.mean_count += reduce_sum(row_mask ? result.mean_count : V{});
      } else {
        sums.mean_count += result.mean_count * group.num_rows;
      }
      sums.is_valid &= result.is_valid;
    }
    return sums;
  }
};

// A single-thread group with a different column of one row in each lane.
template <class Real>
struct ColumnPerLane {
  using V = Vector<Real>;
  static constexpr int W = kWidth<V>, rank = 0, size = 1;
  const LossArgs& args;
  int64_t row;
  int64_t num_rows;  // remaining in the chunk; this thread writes them next, so a store may overrun into them

  FL_INLINE V get_lane_indices() const { return make_lane_indices<V>(LaneSequence<V>{}); }

  FL_INLINE V load_strided(const TensorView& tensor, int64_t start, int64_t stride, int64_t t) const {
    const int64_t end =
        &tensor == &args.logits ? get_end_offset(args, tensor) : start + (args.num_columns - 1) * stride + 1;
    return read_lanes<V>(tensor, start + t * stride, stride, args.num_columns - t, end);
  }

  FL_INLINE void store_column(const TensorView& tensor, int64_t t, V v) const {
    write_elements(tensor, row * args.num_columns + t, v, num_rows * args.num_columns - t);
  }

  FL_INLINE void store_column_pairs(const TensorView& tensor, int64_t t, V even, V odd) const {
    const int64_t offset = 2 * (row * args.num_columns + t), capacity = 2 * (num_rows * args.num_columns - t);
    write_elements(tensor, offset, interleave<0>(even, odd, LaneSequence<V>{}), capacity);
    if (capacity > W) write_elements(tensor, offset + W, interleave<1>(even, odd, LaneSequence<V>{}), capacity - W);
  }

  template <class Loss, bool Backward>
  static PartialSums process_chunk(const LossArgs& args, int64_t begin, int64_t end) {
    const TensorView& logits = args.logits;
    if constexpr (kIs32Bit<Real>) {
      const bool has_per_task_weights = args.extra_inputs[0].data || args.extra_inputs[3].data;
      if (logits.dtype == kFloat32 && !has_per_task_weights) {
        if (args.ndim == 2 && logits.stride[1] == 1) return process_dense_rows<Loss, Backward, 2>(args, begin, end);
        if (args.ndim == 3 && logits.stride[1] == 2 && logits.stride[2] == 1) {
          return process_dense_rows<Loss, Backward, 3>(args, begin, end);
        }
      }
    }
    return process_rows<Loss, Backward>(args, begin, end);
  }

  // Assigns the values that `args` has already, so that the compiler removes the branches on them from the inner loop.
  template <class Loss, bool Backward, int NumDims>
  static PartialSums process_dense_rows(LossArgs args, int64_t begin, int64_t end) {
    args.ndim = NumDims;
    args.logits.dtype = args.grad_logits.dtype = kFloat32;
    args.logits.stride[1] = NumDims - 1;
    args.logits.stride[2] = NumDims - 2;
    args.extra_inputs[0].data = args.extra_inputs[3].data = nullptr;
    return process_rows<Loss, Backward>(args, begin, end);
  }

  template <class Loss, bool Backward>
  static FL_INLINE PartialSums process_rows(const LossArgs& args, int64_t begin, int64_t end) {
    PartialSums sums;
    for (int64_t row = begin; row < end; ++row) {
      const RowResult<V> result = Loss::template compute_row<Backward>(args, ColumnPerLane{args, row, end - row});
      if (Backward) continue;
      const Real loss = reduce_sum(result.loss);
      if (args.reduction == kNone) write_elements(args.loss, row, loss);
      sums.sum += loss;
      sums.mean_count += result.mean_count;
      sums.is_valid &= result.is_valid;
    }
    return sums;
  }
};

template <class Loss, template <class> class ThreadGroup>
int launch_loss(const LossArgs& args, int64_t min_parallel_chunks) {
  return dispatch(args, [&](auto real, auto backward) {
    using Real = decltype(real);
    constexpr bool Backward = decltype(backward)::value;
    const int64_t chunk_size = (kChunkElements / args.num_columns / 16 + 1) * 16,
                  num_chunks = (args.num_rows + chunk_size - 1) / chunk_size;
    std::vector<PartialSums> chunk_sums(num_chunks);
    auto process_chunk = [&](int64_t c) __attribute__((noinline)) {
      chunk_sums[c] = ThreadGroup<Real>::template process_chunk<Loss, Backward>(
          args, c * chunk_size, std::min(args.num_rows, (c + 1) * chunk_size));
    };
    if (num_chunks < min_parallel_chunks) {  // libgomp makes a system call even for a team of one thread
      for (int64_t c = 0; c < num_chunks; ++c) process_chunk(c);
    } else {
#pragma omp parallel for schedule(static) num_threads(int(args.num_threads))
      for (int64_t c = 0; c < num_chunks; ++c) process_chunk(c);
    }
    PartialSums total;
    for (const PartialSums& partial : chunk_sums) {
      if (!partial.is_valid) return kInvalidTarget;
      total.sum += partial.sum;
      total.mean_count += partial.mean_count;
    }
    if (!Backward && args.reduction != kNone) store_reduced_loss<Real>(args, total.sum, total.mean_count);
    return 0;
  });
}

}  // namespace

extern "C" {
int fastloss_compute_lcp(const LossArgs* args) {
  return launch_loss<LcpLoss, RowPerLane>(*args, kMinParallelLcpChunks);
}
int fastloss_compute_ordinal(const LossArgs* args) {
  return OrdinalLossFewTasks::is_preferred(*args)
             ? launch_loss<OrdinalLossFewTasks, RowPerLane>(*args, kMinParallelOrdinalChunks)
             : launch_loss<OrdinalLoss, ColumnPerLane>(*args, kMinParallelOrdinalChunks);
}
void fastloss_decode_closure(const DecodeArgs* args) { decode_rows<ClosureSolver>(*args); }
void fastloss_decode_compensation(const DecodeArgs* args) { decode_rows<CompensationSolver>(*args); }
void fastloss_decode_diagram(const DecodeArgs* args) { decode_rows<DiagramSolver>(*args); }
void fastloss_decode_forest(const DecodeArgs* args) { decode_rows<ForestSolver>(*args); }
}

}  // namespace fastloss
