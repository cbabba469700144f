// Adds a block of cosines to the histograms of genuine and impostor pairs. See fastloss/metrics/histogram.py.
#include <algorithm>
#include <cstdint>

namespace fastloss {
namespace {

struct HistogramArgs {
  const void* cosines;    // [num_rows, num_columns]
  const int64_t* bounds;  // [2, num_rows], each row's first genuine column and first impostor column
  int64_t* counts;        // [num_threads, 2, num_bins]
  int64_t is_float64, num_rows, num_columns, num_threads, num_bins;
  double start, inverse_width;
};

template <class T>
void count_cosines(const HistogramArgs& args, const T* cosines, int64_t count, int64_t* histogram) {
  constexpr int64_t kBatchSize = 256;  // computing a batch of indices first lets that loop vectorize
  const T start = args.start, inverse_width = args.inverse_width, last_bin = args.num_bins - 1;
  int32_t bins[kBatchSize];
  for (; count > 0; count -= kBatchSize, cosines += kBatchSize) {
    const int batch_size = std::min(count, kBatchSize);
#pragma omp simd
    for (int i = 0; i < batch_size; ++i) {
      T bin = (cosines[i] - start) * inverse_width;
      bin = bin > 0 ? bin : 0;
      bins[i] = bin < last_bin ? bin : last_bin;
    }
#pragma GCC unroll 4
    for (int i = 0; i < batch_size; ++i) ++histogram[bins[i]];
  }
}

template <class T>
void count_block(const HistogramArgs& args) {
#pragma omp parallel for num_threads(args.num_threads)
  for (int64_t thread = 0; thread < args.num_threads; ++thread) {
    int64_t* counts = args.counts + thread * 2 * args.num_bins;
    const int64_t row_stop = (thread + 1) * args.num_rows / args.num_threads;
    for (int64_t row = thread * args.num_rows / args.num_threads; row < row_stop; ++row) {
      const T* cosines = static_cast<const T*>(args.cosines) + row * args.num_columns;
      const int64_t genuine_start = args.bounds[row], impostor_start = args.bounds[args.num_rows + row];
      count_cosines(args, cosines + genuine_start, impostor_start - genuine_start, counts);
      count_cosines(args, cosines + impostor_start, args.num_columns - impostor_start, counts + args.num_bins);
    }
  }
}

}  // namespace

extern "C" void fastloss_count_block(const HistogramArgs* args) {
  args->is_float64 ? count_block<double>(*args) : count_block<float>(*args);
}

}  // namespace fastloss
