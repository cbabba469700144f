// Arithmetic that is generic over a scalar (a GPU thread) and a SIMD vector (a CPU register).
//
// V is float, double, or a GCC vector of either. Comparisons return masks, and `mask ? a : b` selects per lane. exp and
// log are implemented here as series, so that the CPU and the GPU run the same arithmetic.
#pragma once

#ifdef __CUDACC_RTC__
#include "nvrtc_std.h"
#else
#include <cassert>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#endif

#ifdef __CUDACC__
#define FL_INLINE __device__ __forceinline__
#else
#define FL_INLINE inline __attribute__((always_inline))
#endif

namespace fastloss {

template <class T, int W>
struct SimdTraits {
#ifndef __CUDACC__
  typedef T type __attribute__((vector_size(W * sizeof(T))));
#endif
};
template <class T>
struct SimdTraits<T, 1> {
  using type = T;
};
template <class T, int W>
using Simd = typename SimdTraits<T, W>::type;

#ifdef __CUDACC__
template <class V>
struct ScalarTraits {
  using type = V;
};
#else
template <class V, bool = std::is_arithmetic_v<V>>
struct ScalarTraits {
  using type = V;
};
template <class V>
struct ScalarTraits<V, false> {
  using type = std::decay_t<decltype(V{}[0])>;
};
#endif
template <class V>
using Scalar = typename ScalarTraits<V>::type;

template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Scalar<V>);
template <class V>
constexpr bool kIs32Bit = sizeof(Scalar<V>) == 4;
// A vector with V's lane count and element type T.
template <class T, class V>
using Rebind = Simd<T, kWidth<V>>;
template <class V>
using Bits = Rebind<std::conditional_t<kIs32Bit<V>, int32_t, int64_t>, V>;

template <class To, class From>
FL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, class From>
FL_INLINE To convert(From from) {
#ifndef __CUDACC__
  if constexpr (kWidth<To> > 1) {
    return __builtin_convertvector(from, To);
  } else
#endif
    return static_cast<To>(from);
}

template <class V>
FL_INLINE V splat(Scalar<V> x) {
  return x - V{};
}

// The sum of the lanes.
template <class V>
FL_INLINE Scalar<V> reduce_sum(V v) {
  if constexpr (kWidth<V> == 1) {
    return v;
  } else {
    Simd<Scalar<V>, kWidth<V> / 2> halves[2];
    memcpy(halves, &v, sizeof v);
    return reduce_sum(halves[0] + halves[1]);
  }
}

template <class Mask>
FL_INLINE bool any_of(Mask mask) {
  return reduce_sum(mask) != 0;
}

// clamp_min, relu and compute_abs propagate a NaN in x.
template <class V>
FL_INLINE V clamp_min(V x, V min_value) {
  return x < min_value ? min_value : x;
}
template <class V>
FL_INLINE V relu(V x) {
  return clamp_min(x, V{});
}
template <class V>
FL_INLINE V compute_abs(V x) {
  return clamp_min(x, -x);
}

// weight * x, but 0 where weight is 0, even if x is infinite or NaN.
template <class V>
FL_INLINE V multiply_no_nan(V weight, V x) {
  return weight == 0 ? V{} : weight * x;
}

constexpr int kSumBlockSize = 64;  // long reductions are blocked to limit rounding error

template <class V>
struct BlockedSum {
  V blocks_sum{}, current_block{};
  unsigned count = 0;
  FL_INLINE void operator+=(V x) {
    current_block += x;
    if (++count % kSumBlockSize) return;
    blocks_sum += current_block;
    current_block = V{};
  }
  FL_INLINE V value() const { return blocks_sum + current_block; }
};

template <class V>
constexpr int kMantissaBits = kIs32Bit<V> ? 23 : 52;
template <class V>
constexpr int kExponentBias = kIs32Bit<V> ? 127 : 1023;

// The sum of x^(n - N) / n! over n in N..Last, given 1 / N!.
template <int N, int Last, class V>
FL_INLINE V evaluate_exp_series(V x, double coefficient = 1) {
  if constexpr (N == Last) {
    return splat<V>(Scalar<V>(coefficient));
  } else {
    return Scalar<V>(coefficient) + x * evaluate_exp_series<N + 1, Last>(x, coefficient / (N + 1));
  }
}

// The sum of x^(n - N) * 2 / (2n + 1) over n in N..Last.
template <int N, int Last, class V>
FL_INLINE V evaluate_atanh_series(V x) {
  constexpr Scalar<V> coefficient = Scalar<V>(2.0 / (2 * N + 1));
  if constexpr (N == Last) {
    return splat<V>(coefficient);
  } else {
    return coefficient + x * evaluate_atanh_series<N + 1, Last>(x);
  }
}

// exp(x) for x <= 0; 0 where it would be subnormal.
template <class V>
FL_INLINE V exp_nonpositive(V x) {
  using Real = Scalar<V>;
  constexpr Real min_input = kIs32Bit<V> ? -87 : -708;
  // Adding rounding_bias rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr Real rounding_bias = Real(3) * Real(int64_t{1} << (kMantissaBits<V> - 1)) + kExponentBias<V>;
  const V rounded = x * Real(1.4426950408889634) + rounding_bias;
  const V n = rounded - rounding_bias;
  const V remainder = x - n * Real(0.693359375) + n * Real(2.1219444005469058277e-4);  // x - n log 2, in two parts
  using Unsigned = Rebind<std::conditional_t<kIs32Bit<V>, uint32_t, uint64_t>, V>;
  const V power = bit_cast<V>(bit_cast<Unsigned>(rounded) << kMantissaBits<V>);
  return x < min_input ? V{} : power * evaluate_exp_series<0, kIs32Bit<V> ? 7 : 13>(remainder);
}

// log(1 + x) for x in [-1/2, 1].
template <class V>
FL_INLINE V compute_log1p(V x) {
  const V s = x / (2 + x);
  return s * evaluate_atanh_series<0, kIs32Bit<V> ? 6 : 15>(s * s);
}

// log(x) for a finite, normal x > 0. Propagates NaN.
template <class V>
FL_INLINE V compute_log(V x) {
  const Bits<V> bits = bit_cast<Bits<V>>(x);
  const Bits<V> exponent = (bits >> kMantissaBits<V>)-kExponentBias<V>;
  const V mantissa = bit_cast<V>(bits - exponent * (Scalar<Bits<V>>{1} << kMantissaBits<V>));
  return x == x ? convert<V>(exponent) * Scalar<V>(0.6931471805599453) + compute_log1p(mantissa - 1) : x;
}

// min(p, 1 - p) = sigmoid(-|z|). The larger probability is 1 minus this value, without cancellation.
template <class V>
FL_INLINE V compute_min_probability(V z) {
  const V e = exp_nonpositive(-compute_abs(z));
  return e / (1 + e);
}

template <class V>
FL_INLINE V sigmoid(V z, V min_probability) {
  return z > 0 ? 1 - min_probability : min_probability;
}

// log(1 + exp(z))
template <class V>
FL_INLINE V softplus(V z) {
  return relu(z) + compute_log1p(exp_nonpositive(-compute_abs(z)));
}

#ifndef __CUDACC__
// The CPU's vector type, and lane shuffles.

#if defined(FL_VECTOR_BYTES)  // lets tests use a vector width that the CPU lacks
constexpr int kVectorBytes = FL_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Real>
using Vector = Simd<Real, kVectorBytes / sizeof(Real)>;
template <class V>
using LaneSequence = std::make_integer_sequence<int, kWidth<V>>;

#ifdef __clang__
#define FL_SHUFFLE(V, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FL_SHUFFLE(V, a, b, ...) __builtin_shuffle(a, b, Bits<V>{__VA_ARGS__})
#endif

// The first (Half = 0) or second half of a0, b0, a1, b1, ...
template <int Half, class V, int... I>
FL_INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
  return FL_SHUFFLE(V, a, b, (Half * kWidth<V> / 2 + I / 2 + I % 2 * kWidth<V>)...);
}

template <class V, int... I>
FL_INLINE V extract_even_lanes(V a, V b, std::integer_sequence<int, I...>) {
  return FL_SHUFFLE(V, a, b, (2 * I)...);
}

template <class V, int... I>
FL_INLINE V make_lane_indices(std::integer_sequence<int, I...>) {
  return V{Scalar<V>(I)...};
}

template <class V>
FL_INLINE void transpose(V (&tile)[kWidth<V>]) {
  constexpr int W = kWidth<V>;
#pragma GCC unroll 4
  for (int stage = 1; stage < W; stage *= 2) {
    V shuffled[W];
#pragma GCC unroll 8
    for (int i = 0; i < W / 2; ++i) {
      shuffled[2 * i] = interleave<0>(tile[i], tile[i + W / 2], LaneSequence<V>{});
      shuffled[2 * i + 1] = interleave<1>(tile[i], tile[i + W / 2], LaneSequence<V>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < W; ++i) tile[i] = shuffled[i];
  }
}
#endif

}  // namespace fastloss
