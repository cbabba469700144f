// Access to the rows of a tensor of any floating dtype and strides, as float32 zero-padded to a multiple of kLanes.
#pragma once

#include "gemm.h"
#include "interface.h"

namespace fastloss {

constexpr float kInfinity = __builtin_inff();
constexpr float kEpsilon = 1e-12f;  // the eps of F.normalize

// Returns 0 for a zero vector, so that its cosines and its gradient are 0.
inline float compute_inverse_norm(float norm) { return norm == 0 ? 0 : 1 / clamp_min(norm, kEpsilon); }

inline float compute_dot(const float* a, const float* b, int64_t padded_size) {
  constexpr int kAccumulators = 4;  // independent sums hide the latency of the additions
  FloatVec sums[kAccumulators] = {};
  int64_t d = 0;
  for (; d + kAccumulators * kLanes <= padded_size; d += kAccumulators * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kAccumulators; ++i) sums[i] += load(a + d + i * kLanes) * load(b + d + i * kLanes);
  }
  for (; d < padded_size; d += kLanes) sums[0] += load(a + d) * load(b + d);
  return reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

inline float compute_norm(const float* values, int64_t padded_size) {
  return std::sqrt(compute_dot(values, values, padded_size));
}

inline float compute_cosine(const float* x_normalized, const float* values, int64_t padded_size) {
  return compute_dot(x_normalized, values, padded_size) * compute_inverse_norm(compute_norm(values, padded_size));
}

inline void multiply_row(const float* values, float scale, int64_t padded_size, float* out) {
  for (int64_t d = 0; d < padded_size; d += kLanes) store(out + d, load(values + d) * scale);
}

inline void add_row(const float* values, float scale, int64_t padded_size, float* sum) {
  for (int64_t d = 0; d < padded_size; d += kLanes) store(sum + d, load(sum + d) + load(values + d) * scale);
}

inline TensorView make_contiguous_view(const float* data, int64_t embedding_size) {
  return {const_cast<float*>(data), kFloat32, {embedding_size, 1, 0}};
}

// Reads and writes one row at a time. Contiguous float32 rows whose size is a multiple of kLanes are accessed in place,
// and other rows through a buffer.
class RowAccessor {
 public:
  RowAccessor(Arena& arena, const TensorView& tensor, int64_t embedding_size)
      : tensor_(tensor),
        embedding_size_(embedding_size),
        buffer_(tensor.dtype == kFloat32 && tensor.stride[1] == 1 && embedding_size % kLanes == 0
                    ? nullptr
                    : arena.allocate_filled<float>(round_up(embedding_size, kLanes), 0)) {}

  // Returns the row, zero-padded to a multiple of kLanes. The pointer is valid until the next call.
  __attribute__((noinline)) float* read_row(int64_t row) const {
    if (!buffer_) return get_write_buffer(row);
    const TensorView tensor = tensor_;
    const int64_t offset = row * tensor.stride[0];
    int64_t d = 0;
    if (uint16_t* values = get_bfloat16_row(row)) {
      float* buffer = buffer_;
      d = embedding_size_;
#pragma omp simd
      for (int64_t i = 0; i < d; ++i) buffer[i] = bit_cast<float>(uint32_t(values[i]) << 16);
    }
    for (; d < get_vectorized_size(); d += kLanes) store(buffer_ + d, read_elements<FloatVec>(tensor, offset + d));
    for (; d < embedding_size_; ++d) buffer_[d] = read_elements<float>(tensor, offset + d * tensor.stride[1]);
    std::fill(buffer_ + embedding_size_, buffer_ + round_up(embedding_size_, kLanes), 0);
    return buffer_;
  }

  // Returns the memory to fill with the row's new values before write_row.
  float* get_write_buffer(int64_t row) const {
    return buffer_ ? buffer_ : static_cast<float*>(tensor_.data) + row * tensor_.stride[0];
  }

  // Stores the contents of the memory that read_row or get_write_buffer returned.
  __attribute__((noinline)) void write_row(int64_t row) const {
    if (!buffer_) return;
    const TensorView tensor = tensor_;
    const int64_t offset = row * tensor.stride[0];
    int64_t d = 0;
    for (; d < get_vectorized_size(); d += kLanes) write_elements(tensor, offset + d, load(buffer_ + d));
    for (; d < embedding_size_; ++d) write_elements(tensor, offset + d * tensor.stride[1], buffer_[d]);
  }

  // The row's memory if it is contiguous bfloat16, and otherwise null. That format has its own, faster loops.
  uint16_t* get_bfloat16_row(int64_t row) const {
    if (tensor_.dtype != kBFloat16 || tensor_.stride[1] != 1) return nullptr;
    return static_cast<uint16_t*>(tensor_.data) + row * tensor_.stride[0];
  }

  void prefetch(int64_t row, Prefetcher& prefetcher) const {
    if (!tensor_.data || tensor_.stride[1] != 1) return;
    const int64_t element_size = tensor_.dtype == kFloat32 ? 4 : 2;
    prefetcher.add_range(static_cast<const char*>(tensor_.data) + row * tensor_.stride[0] * element_size,
                         embedding_size_ * element_size);
  }

 private:
  int64_t get_vectorized_size() const { return tensor_.stride[1] == 1 ? embedding_size_ / kLanes * kLanes : 0; }

  TensorView tensor_;
  int64_t embedding_size_;
  float* buffer_;
};

// Stores and verifies the checksums of weight rows. `index` counts the centers of the sampled classes.
class RowChecksums {
 public:
  RowChecksums(Arena& arena, const Checksums& checksums, int64_t embedding_size)
      : values_(checksums.values),
        coefficients_(
            values_ ? RowAccessor(arena, make_contiguous_view(checksums.coefficients, 0), embedding_size).read_row(0)
                    : nullptr),
        tolerance_(checksums.tolerance),
        padded_size_(round_up(embedding_size, kLanes)) {}

  void store(int64_t index, const float* row) const {
    if (values_) values_[index] = compute_dot(row, coefficients_, padded_size_);
  }

  bool is_modified(int64_t index, const float* row, float norm) const {
    if (!values_) return false;
    const float expected = values_[index];
    return std::abs(compute_dot(row, coefficients_, padded_size_) - expected) >
           tolerance_ * (norm + std::abs(expected) + kEpsilon);
  }

 private:
  float* values_;
  const float* coefficients_;
  float tolerance_;
  int64_t padded_size_;
};

}  // namespace fastloss
