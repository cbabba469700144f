// Matrix multiplication. One micro-kernel computes the cosines, grad_x and the weight gradient, in every format.
#pragma once

#include "formats.h"
#include "threading.h"

namespace fastloss {

// The micro-kernel keeps kMicroKernelRows x kMicroKernelVectors accumulators in registers: the most that leave enough
// registers for the inputs.
#ifdef __aarch64__
constexpr int kMicroKernelVectors = 3;
#else
constexpr int kMicroKernelVectors = kVectorBytes == 64 ? 4 : 2;
#endif
constexpr int kMicroKernelRows = 6;
constexpr int kPanelWidth = kMicroKernelVectors * kLanes;

// A matrix of packed words or float32 results. Its columns are grouped into panels of kPanelWidth.
struct Matrix {
  float* data;
  int64_t stride, panel_stride;

  // The row stride is an odd number of cache lines, so that a column maps to all cache sets.
  static Matrix allocate_row_major(Arena& arena, int64_t num_rows, int64_t num_columns) {
    constexpr int64_t line_size = kCacheLineBytes / sizeof(float);
    const int64_t stride = (ceil_div(num_columns, line_size) | 1) * line_size;
    return {arena.allocate<float>(num_rows * stride), stride, kPanelWidth};
  }

  // Each panel is contiguous, which is the order in which the GEMM reads `rhs`.
  static Matrix allocate_panel_major(Arena& arena, int64_t num_rows, int64_t num_columns) {
    const int64_t panel_stride = (num_rows | 1) * kPanelWidth;
    return {arena.allocate<float>(ceil_div(num_columns, kPanelWidth) * panel_stride), kPanelWidth, panel_stride};
  }

  FL_INLINE float* get_row(int64_t index) const { return data + index * stride; }
  FL_INLINE float* get_address(int64_t index, uint64_t column) const {
    return get_row(index) + column / kPanelWidth * panel_stride + column % kPanelWidth;
  }
  Matrix get_submatrix(int64_t index, int64_t column) const {
    return {get_address(index, column), stride, panel_stride};
  }
};

// A queue of cache lines that are needed next. The micro-kernel prefetches a few at a time, which overlaps the memory
// latency with arithmetic.
struct Prefetcher {
  const char **lines, **capacity_end;  // the queue's storage; lines beyond its capacity are dropped
  const char **next, **end;            // the lines not yet prefetched

  Prefetcher(Arena& arena, int64_t bytes)
      : lines(arena.allocate<const char*>(bytes / kCacheLineBytes)),
        capacity_end(lines + bytes / kCacheLineBytes),
        next(lines),
        end(lines) {}

  void clear() { next = end = lines; }

  void add_range(const void* start, int64_t bytes) {
    const int64_t count = std::min<int64_t>(ceil_div(bytes, kCacheLineBytes), capacity_end - end);
    for (int64_t i = 0; i < count; ++i) end[i] = static_cast<const char*>(start) + i * kCacheLineBytes;
    end += count;
  }
};

struct GemmArgs {
  Matrix lhs;       // [m, k], row-major; [k, m] if Transposed
  Matrix rhs;       // [k, n]
  Matrix out;       // [m, n]
  int64_t m, n, k;  // m is even, n is a multiple of kLanes, and k counts words
  bool accumulate;  // whether to add to `out` instead of overwriting it
};

template <class Format, bool Transposed, int NumRows, int NumVectors>
__attribute__((noinline)) void run_micro_kernel(const GemmArgs& gemm, int64_t row, int64_t column,
                                                Prefetcher& prefetcher) {
  constexpr int kStepsPerPrefetch = 4, kLinesPerPrefetch = ceil_div(kPanelWidth, 16);
  const int64_t lhs_stride_m = Transposed ? 1 : gemm.lhs.stride, lhs_stride_k = Transposed ? gemm.lhs.stride : 1;
  const int64_t rhs_stride = gemm.rhs.stride, out_stride = gemm.out.stride;
  const float *lhs = gemm.lhs.data + row * lhs_stride_m, *rhs = gemm.rhs.get_address(0, column);
  float* out = gemm.out.get_address(row, column);

#pragma GCC unroll 6
  for (int i = 0; i < NumRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < NumVectors * kLanes; j += 16) __builtin_prefetch(out + i * out_stride + j, 1);
  }
  FloatVec sums[NumRows][NumVectors] = {};
  auto accumulate_step = [&]() __attribute__((always_inline)) {
    FloatVec b[NumVectors];
#pragma GCC unroll 4
    for (int j = 0; j < NumVectors; ++j) b[j] = load(rhs + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < NumRows; ++i) {
      const FloatVec a = Format::broadcast(lhs + i * lhs_stride_m);
#pragma GCC unroll 4
      for (int j = 0; j < NumVectors; ++j) sums[i][j] = Format::multiply_add(a, b[j], sums[i][j]);
    }
    lhs += lhs_stride_k;
    rhs += rhs_stride;
  };

  const char **next = prefetcher.next, **const end = prefetcher.end;
  int64_t k = gemm.k;
  for (; k >= kStepsPerPrefetch; k -= kStepsPerPrefetch) {
    if (end - next >= kLinesPerPrefetch) {
#pragma GCC unroll 4
      for (int i = 0; i < kLinesPerPrefetch; ++i) __builtin_prefetch(*next++, 0, 2);
    }
#pragma GCC unroll 1  // unrolled, GCC runs out of registers
    for (int i = 0; i < kStepsPerPrefetch; ++i) accumulate_step();
  }
  for (; k > 0; --k) accumulate_step();
  prefetcher.next = next;

  const bool accumulate = gemm.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < NumRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < NumVectors; ++j) {
      float* destination = out + i * out_stride + j * kLanes;
      const FloatVec sum = Format::read_accumulator(sums[i][j]);
      store(destination, accumulate ? load(destination) + sum : sum);
    }
  }
}

template <class Format, bool Transposed, int NumVectors = kMicroKernelVectors>
void multiply_panel(const GemmArgs& gemm, int64_t column, Prefetcher& prefetcher) {
  if constexpr (NumVectors > 1) {
    if (gemm.n - column < NumVectors * kLanes) {
      return multiply_panel<Format, Transposed, NumVectors - 1>(gemm, column, prefetcher);
    }
  }
  int64_t row = 0;
  // The last 8 rows run as 4 + 4, not 6 + 2: two rows have too few accumulators to saturate the FMA units.
  for (; gemm.m - row >= kMicroKernelRows && gemm.m - row != 8; row += kMicroKernelRows) {
    run_micro_kernel<Format, Transposed, kMicroKernelRows, NumVectors>(gemm, row, column, prefetcher);
  }
  for (; gemm.m - row >= 4; row += 4) {
    run_micro_kernel<Format, Transposed, 4, NumVectors>(gemm, row, column, prefetcher);
  }
  if (row < gemm.m) run_micro_kernel<Format, Transposed, 2, NumVectors>(gemm, row, column, prefetcher);
}

// Each element is accumulated along k in order, so the result does not depend on the tiling.
template <class Format, bool Transposed = false>
void run_gemm(const GemmArgs& gemm, Prefetcher& prefetcher) {
  for (int64_t column = 0; column < gemm.n; column += kPanelWidth) {
    multiply_panel<Format, Transposed>(gemm, column, prefetcher);
  }
}

}  // namespace fastloss
