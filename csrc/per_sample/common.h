// The heads' per-sample kernels, written once for the CPU and the GPU.
//
// A kernel is a struct of arguments, as packed by fastloss/ops/margin_softmax/kernels.py, with a method
//
//   template <class Group> bool run(const Group& group, int64_t task) const
//
// that returns false for an invalid input. Tasks are independent. A Group is the threads that run one task: a CUDA
// block with one lane each, or one CPU thread with a SIMD vector. It has:
//
//   V               float, or a vector of floats
//   rank, kSize     this thread's index, and the number of threads
//   sum(value)      the sum over the threads, returned to all of them. It is also a barrier.
//
// A pointer is to a contiguous tensor, and is null for an omitted one.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

#include "../loss_args.h"

// Loops in which the threads of `group` share the samples from `start` to `stop`, or the vectors of an embedding.
#define FL_FOR_SAMPLES(i, start, stop) for (int64_t i = (start) + group.rank; i < (stop); i += Group::kSize)
#define FL_FOR_COLUMNS(d, size) \
  for (int64_t d = group.rank * kWidth<typename Group::V>; d < (size); d += Group::kSize * kWidth<typename Group::V>)

namespace fastloss::per_sample {

constexpr int64_t kSamplesPerTask = 128;  // in the kernels that give each sample one thread
constexpr float kNormEpsilon = 1e-12f;    // as in F.normalize

// The rows of `row_stats`, as in fastloss/ops/margin_softmax/per_sample.py.
enum Stat { kLse, kNorm, kTarget, kNearest, kExtra };

FL_INLINE float get_infinity() { return bit_cast<float>(0x7f800000u); }
FL_INLINE bool is_finite(float x) { return compute_abs(x) < get_infinity(); }

// These keep a NaN in x.
FL_INLINE float clamp_max(float x, float high) { return x > high ? high : x; }
FL_INLINE float clamp(float x, float low, float high) { return clamp_max(clamp_min(x, low), high); }

// The factor that normalizes a vector. It is 0 for a zero vector, whose cosines and gradient are therefore 0.
FL_INLINE float compute_inverse_norm(float norm) { return norm == 0 ? 0 : 1 / clamp_min(norm, kNormEpsilon); }

FL_INLINE int64_t get_task_stop(int64_t task, int64_t count) {
  return (task + 1) * kSamplesPerTask < count ? (task + 1) * kSamplesPerTask : count;
}

// A scalar tensor, or one element of a vector, of any floating dtype. A scalar has a stride of 0.
FL_INLINE float read_parameter(const TensorView& tensor, int64_t index = 0) {
  return read_elements<float>(tensor, index * tensor.stride[0]);
}

FL_INLINE TensorView view_matrix(const float* data, int64_t size) {
  return {const_cast<float*>(data), kFloat32, {size, 1, 0}};
}

// One vector of a matrix's row, with zeros from column `size` on.
template <class V>
FL_INLINE V read_columns(const TensorView& matrix, int64_t row, int64_t column, int64_t size) {
  const int64_t offset = row * matrix.stride[0] + column * matrix.stride[1];
  if constexpr (kWidth<V> > 1) {
    if (matrix.stride[1] != 1 || column + kWidth<V> > size) {
      V values{};
      for (int lane = 0; lane < kWidth<V> && column + lane < size; ++lane) {
        values[lane] = read_elements<float>(matrix, offset + lane * matrix.stride[1]);
      }
      return values;
    }
  }
  return read_elements<V>(matrix, offset);
}

// Writes one vector of a contiguous matrix's row, up to column `size`.
template <class V>
FL_INLINE void write_columns(const TensorView& matrix, int64_t row, int64_t column, int64_t size, V values) {
  write_elements(matrix, row * size + column, values, size - column);
}

// The number of samples that may update running state: the valid ones, or 0 if one of their cosines is not finite.
template <class Group>
FL_INLINE int count_usable_samples(const Group& group, int64_t batch_size, const int64_t* labels,
                                   const float* target_cosine, const float* nearest_cosine) {
  int valid_count = 0, non_finite_count = 0;
  FL_FOR_SAMPLES(i, 0, batch_size) {
    if (labels[i] < 0) continue;
    valid_count += 1;
    non_finite_count += !is_finite(nearest_cosine ? nearest_cosine[i] - target_cosine[i] : target_cosine[i]);
  }
  valid_count = group.sum(valid_count);
  return group.sum(non_finite_count) ? 0 : valid_count;
}

// The classes that this rank holds.
struct Centers {
  TensorView weight;
  int64_t embedding_size, sub_centers, class_start, num_local_classes;

  struct Match {
    float cosine;
    int64_t center;  // a row of `weight`
  };

  // Returns the cosine of row `sample` of `x_normalized` with its best sub-center; {0, -1} for another rank's class.
  template <class Group>
  FL_INLINE Match find_cosine(const Group& group, const float* x_normalized, int64_t sample, int64_t label) const {
    using V = typename Group::V;
    const int64_t local_class = label - class_start;
    Match best{0, -1};
    if (local_class < 0 || local_class >= num_local_classes) return best;
    for (int64_t center = local_class * sub_centers; center < (local_class + 1) * sub_centers; ++center) {
      V dot{}, squares{};
      FL_FOR_COLUMNS(d, embedding_size) {
        const V w = read_columns<V>(weight, center, d, embedding_size);
        dot += w * read_columns<V>(view_matrix(x_normalized, embedding_size), sample, d, embedding_size);
        squares += w * w;
      }
      const float total = group.sum(reduce_sum(dot));
      const float cosine = total * compute_inverse_norm(sqrtf(group.sum(reduce_sum(squares))));
      if (best.center < 0 || cosine > best.cosine || cosine != cosine) best = {cosine, center};
    }
    return best;
  }
};

// As `RngState` in fastloss/ops/rng.py.
struct RngState {
  const int64_t *seed, *calls;

  enum Purpose : uint64_t { kAuxiliaryClasses = 0, kClassSampling = 2 };

  FL_INLINE int64_t draw_integer(Purpose purpose, uint64_t index) const {
    const auto shift_xor = [](uint64_t z, int bits) { return z ^ uint64_t(int64_t(z) >> bits); };
    uint64_t z = uint64_t(*seed) + uint64_t(*calls) * 0x2545F4914F6CDD1Du;
    z += (index | uint64_t(purpose) << 40) * 0x9E3779B97F4A7C15u;
    z = shift_xor(z, 30) * 0xBF58476D1CE4E5B9u;
    z = shift_xor(z, 27) * 0x94D049BB133111EBu;
    return shift_xor(z, 31) & 0x7FFFFFFFFFFFFFFFu;
  }
};

}  // namespace fastloss::per_sample
