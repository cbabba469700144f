// The C interface of the LCP and ordinal losses, as packed by fastloss/native/calls.py, and tensor loads and stores.
#pragma once

#include "simd.h"

namespace fastloss {

enum DType : int64_t { kFloat32, kFloat64, kFloat16, kBFloat16, kInt64, kInt32, kInt16, kInt8, kUInt8 };
enum Reduction : int64_t { kNone, kSum, kMean };
constexpr int kInvalidTarget = -1;  // a status code of the CPU driver; 0 is success

struct TensorView {
  void* data;  // null for an omitted optional tensor
  DType dtype;
  int64_t stride[3];  // in elements; 0 past the last dimension
};

struct LossArgs {
  int64_t num_rows, num_columns, ndim;  // of the logits
  Reduction reduction;
  int64_t num_threads;   // on the CPU
  int64_t scratch_size;  // per row, in elements
  int64_t int_options[2];
  double float_options[4];
  TensorView loss;         // the output of the forward pass; grad_output in the backward pass
  TensorView workspace;    // float64: the scale of a reduced loss, then the CUDA blocks' partial sums
  TensorView grad_logits;  // contiguous, with the shape of `logits`; null in the forward pass
  TensorView logits, targets;
  TensorView extra_inputs[4];
};

// The result of the forward pass for one row.
template <class V>
struct RowResult {
  V loss;
  int64_t mean_count;  // the row's contribution to the denominator of the mean
  bool is_valid;       // whether its targets are in range
};

template <class F, class U>
FL_INLINE F from_float16(U half_bits) {
  const U abs_bits = (half_bits & 0x7fffu) << 13;
  const U finite = bit_cast<U>(bit_cast<F>(abs_bits) * 0x1p112f);
  return bit_cast<F>((abs_bits >= 0x0f800000u ? abs_bits | 0x7f800000u : finite) | (half_bits & 0x8000u) << 16);
}

// to_float16 and to_bfloat16 round to nearest, ties to even.
template <class U>
FL_INLINE U to_float16(U bits) {
  const U abs_bits = bits & 0x7fffffffu;
  const U subnormal = bit_cast<U>(bit_cast<Rebind<float, U>>(abs_bits) + 0.5f) - 0x3f000000u;
  const U normal = (abs_bits - 0x38000000u + 0xfffu + (abs_bits >> 13 & 1u)) >> 13;
  const U inf_or_nan = abs_bits > 0x7f800000u ? splat<U>(0x7e00u) : splat<U>(0x7c00u);
  return (abs_bits >= 0x47800000u ? inf_or_nan : abs_bits < 0x38800000u ? subnormal : normal) | (bits >> 16 & 0x8000u);
}
template <class U>
FL_INLINE U to_bfloat16(U bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? splat<U>(0x7fc0u) : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

template <class T, class V>
FL_INLINE V read_as(const TensorView& tensor, int64_t offset) {
  const T* source = static_cast<const T*>(tensor.data) + offset;
  if constexpr (kWidth<V> == 1) {
    return convert<V>(*source);
  } else {
    Rebind<T, V> raw;
    memcpy(&raw, source, sizeof raw);
    return convert<V>(raw);
  }
}

template <class V>
FL_INLINE V read_integer(const TensorView& tensor, int64_t offset) {
  if (tensor.dtype == kInt64) return read_as<int64_t, V>(tensor, offset);
  if (tensor.dtype == kInt32) return read_as<int32_t, V>(tensor, offset);
  if (tensor.dtype == kInt16) return read_as<int16_t, V>(tensor, offset);
  if (tensor.dtype == kInt8) return convert<V>(read_as<int8_t, Rebind<int16_t, V>>(tensor, offset));
  return convert<V>(convert<Rebind<int32_t, V>>(read_as<uint8_t, Rebind<int16_t, V>>(tensor, offset)));
}

// Reads contiguous elements of any dtype, one per lane.
template <class V>
FL_INLINE V read_elements(const TensorView& tensor, int64_t offset) {
  using F = Rebind<float, V>;
  using U = Rebind<uint32_t, V>;
  if (tensor.dtype == kFloat32) return read_as<float, V>(tensor, offset);
  if (tensor.dtype == kBFloat16) return convert<V>(bit_cast<F>(read_as<uint16_t, U>(tensor, offset) << 16));
  if (tensor.dtype == kFloat16) return convert<V>(from_float16<F>(read_as<uint16_t, U>(tensor, offset)));
  if (tensor.dtype == kFloat64) return read_as<double, V>(tensor, offset);
  return read_integer<V>(tensor, offset);
}

template <class T, class V>
FL_INLINE void write_as(const TensorView& tensor, int64_t offset, V v, int64_t count) {
  T* destination = static_cast<T*>(tensor.data) + offset;
  const Rebind<T, V> raw = convert<Rebind<T, V>>(v);
  if constexpr (kWidth<V> == 1) {
    *destination = raw;
  } else if (count >= kWidth<V>) {
    memcpy(destination, &raw, sizeof raw);
  } else {
    memcpy(destination, &raw, count * sizeof(T));
  }
}

// Writes the first `count` lanes to contiguous elements. V is double only for float64 tensors.
template <class V>
FL_INLINE void write_elements(const TensorView& tensor, int64_t offset, V v, int64_t count = kWidth<V>) {
  if constexpr (kIs32Bit<V>) {
    const auto bits = bit_cast<Rebind<uint32_t, V>>(v);
    if (tensor.dtype == kBFloat16) return write_as<uint16_t>(tensor, offset, to_bfloat16(bits), count);
    if (tensor.dtype == kFloat16) return write_as<uint16_t>(tensor, offset, to_float16(bits), count);
  }
  write_as<Scalar<V>>(tensor, offset, v, count);
}

// Stores the sum or mean of the row losses, and saves its scale for the backward pass.
template <class Real>
FL_INLINE void store_reduced_loss(const LossArgs& args, double sum, double mean_count) {
  const double mean_scale = args.reduction == kMean && mean_count > 0 ? 1 / mean_count : 1;
  *static_cast<double*>(args.workspace.data) = mean_scale;
  *static_cast<Real*>(args.loss.data) = Real(sum * mean_scale);
}

// The gradient with respect to one row's loss.
template <class Real>
FL_INLINE Real get_grad_output(const LossArgs& args, int64_t row) {
  const Real grad_output = read_as<Real, Real>(args.loss, row * args.loss.stride[0]);
  return args.reduction == kMean ? grad_output * read_as<double, Real>(args.workspace, 0) : grad_output;
}

#ifndef __CUDACC__
// Calls kernel(Real{}, std::bool_constant<Backward>{}) with the precision and the pass that `args` selects.
template <class Kernel>
int dispatch(const LossArgs& args, Kernel kernel) {
  auto dispatch_pass = [&](auto real) {
    return args.grad_logits.data ? kernel(real, std::true_type{}) : kernel(real, std::false_type{});
  };
  return args.logits.dtype == kFloat64 ? dispatch_pass(double{}) : dispatch_pass(float{});
}
#endif

}  // namespace fastloss
