// Storage formats of the GEMM inputs.
//
// A matrix consists of 32-bit words. A word holds one float32, or two 16-bit values that are adjacent along the
// reduction dimension. Each format defines:
//
//   get_max_error(embedding_size)       the error bound of the dot product of two normalized vectors
//   multiply_add(a, b, sum)             adds the dot product of each word of a and b to the accumulator
//   read_accumulator(sum)               converts the accumulator to float32
//   store_row(row, column, v)           stores to a matrix whose words pack adjacent columns
//   store_row_pair(row, stride, a, b)   stores two adjacent rows: packed into words, or `stride` apart in float32
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cmath>

#include "../simd.h"

namespace fastloss {

using FloatVec = Vector<float>;
using IntVec = Rebind<int32_t, FloatVec>;
using WordVec = Rebind<uint32_t, FloatVec>;
constexpr int kLanes = kWidth<FloatVec>;
constexpr float kRoundingBias = 0x1.8p23;  // adding it rounds to an integer, held in the low bits

template <class V = FloatVec>
FL_INLINE V load(const void* source) {
  V v;
  memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
FL_INLINE void store(void* destination, V v) {
  memcpy(destination, &v, sizeof v);
}

struct Float32 {
  static constexpr int kValuesPerWord = 1;
  static float get_max_error(int64_t embedding_size) { return (embedding_size + 8) * 0x1p-23f; }
  static FL_INLINE FloatVec broadcast(const float* word) { return splat<FloatVec>(*word); }
  static FL_INLINE FloatVec multiply_add(FloatVec a, FloatVec b, FloatVec sum) { return sum + a * b; }
  static FL_INLINE FloatVec read_accumulator(FloatVec sum) { return sum; }
  static FL_INLINE void store_row(float* row, int64_t column, FloatVec v) { store(row + column, v); }
  static FL_INLINE void store_row_pair(float* row, int64_t stride, FloatVec a, FloatVec b) {
    store(row, a);
    store(row + stride, b);
  }
};

// The base of the 16-bit formats. Each defines round_to_dtype(v), and round_to_low_bits(v), which returns the same
// values zero-extended to 32 bits.
template <class Format>
struct Packed16 {
  static constexpr int kValuesPerWord = 2;
  static FL_INLINE FloatVec broadcast(const float* word) {
    return bit_cast<FloatVec>(splat<WordVec>(load<uint32_t>(word)));
  }
  static FL_INLINE void store_row(float* row, int64_t column, FloatVec v) {
    store(row + column / 2, Format::round_to_dtype(v));
  }
  static FL_INLINE void store_row_pair(float* row, int64_t, FloatVec a, FloatVec b) {
    store(row, Format::round_to_low_bits(a) | Format::round_to_low_bits(b) << 16);
  }
};

// Fixed point, for cosines and the components of normalized vectors. It is more precise than bf16 for magnitudes above
// 0.01, and cannot represent NaN.
struct Fixed16 : Packed16<Fixed16> {
  using Int16Vec = Rebind<int16_t, FloatVec>;
  static constexpr float kScale = 31744;  // below 2^15, because a cosine computed in bf16 may exceed 1 by 1%

  static float get_max_error(int64_t embedding_size) {
    return 1.01f * std::sqrt(float(embedding_size)) / kScale + Float32::get_max_error(embedding_size);
  }
  static FL_INLINE FloatVec quantize_dequantize(FloatVec v) {
    return (v * kScale + kRoundingBias - kRoundingBias) * (1 / kScale);
  }
  static FL_INLINE WordVec round_to_low_bits(FloatVec v) {
    return bit_cast<WordVec>(v * kScale + kRoundingBias) & 0xffff;
  }
  static FL_INLINE Int16Vec round_to_dtype(FloatVec v) { return convert<Int16Vec>(round_to_low_bits(v)); }
  static FL_INLINE FloatVec convert_to_float(Int16Vec quantized) {
    return convert<FloatVec>(convert<IntVec>(quantized)) * (1 / kScale);
  }
  static FL_INLINE FloatVec read_accumulator(FloatVec sum) {
    return convert<FloatVec>(bit_cast<IntVec>(sum)) * (1 / kScale / kScale);
  }
  static FL_INLINE FloatVec multiply_add(FloatVec a, FloatVec b, FloatVec sum);
};

template <class CosineFormatType, class GradientFormatType>
struct Formats {
  using CosineFormat = CosineFormatType;      // for the cosine GEMM
  using GradientFormat = GradientFormatType;  // for the grad_x and weight gradient GEMMs
};

// For each requested precision, the fastest formats on this CPU that are about as precise or better.
#if defined(__AVX512BF16__)
struct BFloat16 : Packed16<BFloat16> {
  static float get_max_error(int64_t embedding_size) {
    return 1.01f * 0x1p-7f + Float32::get_max_error(embedding_size);
  }
  static FL_INLINE __m256i round_to_dtype(FloatVec v) { return bit_cast<__m256i>(_mm512_cvtneps_pbh(v)); }
  static FL_INLINE WordVec round_to_low_bits(FloatVec v) {
    return bit_cast<WordVec>(_mm512_cvtepu16_epi32(round_to_dtype(v)));
  }
  static FL_INLINE FloatVec read_accumulator(FloatVec sum) { return sum; }
  static FL_INLINE FloatVec multiply_add(FloatVec a, FloatVec b, FloatVec sum) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
};
using BFloat16Formats = Formats<BFloat16, BFloat16>;
using Float16Formats = Formats<Float32, Float32>;
#elif defined(__AVX2__) && !defined(__AVX512F__) && !defined(FL_VECTOR_BYTES)
FL_INLINE FloatVec Fixed16::multiply_add(FloatVec a, FloatVec b, FloatVec sum) {
  const __m256i pair_sums = _mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
  return bit_cast<FloatVec>(bit_cast<WordVec>(sum) + bit_cast<WordVec>(pair_sums));
}
using BFloat16Formats = Formats<Fixed16, Float32>;
using Float16Formats = BFloat16Formats;
#else
using BFloat16Formats = Formats<Float32, Float32>;
using Float16Formats = BFloat16Formats;
#endif
using Float32Formats = Formats<Float32, Float32>;

}  // namespace fastloss
