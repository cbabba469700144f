// The built-in margins T(c) and their derivatives, as in fastloss/nn/margins.py.
#pragma once

#include "common.h"

namespace fastloss::per_sample {

constexpr float kPi = 3.14159265358979f;
constexpr float kRunningAverageMomentum = 0.01f, kAdafaceEpsilon = 0.001f, kAdafaceMaxNorm = 100.f;
constexpr float kMagfaceMinNorm = 10.f, kMagfaceMaxNorm = 110.f;

// A function of the cosine and of the embedding's norm, with its derivatives.
struct Dual {
  float value, by_cosine = 0, by_norm = 0;

  FL_INLINE Dual interpolate(Dual end, float fraction) const {
    return {value + fraction * (end.value - value), by_cosine + fraction * (end.by_cosine - by_cosine),
            by_norm + fraction * (end.by_norm - by_norm)};
  }
};

// sin(theta), whose derivative counts as 0 at cosines of 1 and -1.
FL_INLINE Dual compute_sine(float c) {
  const float square = (1 - c) * (1 + c);
  if (square <= 0) return {0};
  return {sqrtf(square), -c / sqrtf(square)};
}

FL_INLINE Dual compute_angle(float c) {
  const float sine = compute_sine(c).value;
  return {atan2f(sine, c), sine == 0 ? 0 : -1 / sine};
}

// cos(theta + m), continued as c - m sin(m) beyond theta = pi - m. `m_by_norm` is the derivative of m.
FL_INLINE Dual add_angle(float c, float m, float m_by_norm = 0) {
  const float cos_m = cosf(m), sin_m = sinf(m);
  if (c < -cos_m && m > 0) return {c - m * sin_m, 1, -(sin_m + m * cos_m) * m_by_norm};
  const Dual sine = compute_sine(c);
  return {c * cos_m - sine.value * sin_m, cos_m - sine.by_cosine * sin_m,
          -(c * sin_m + sine.value * cos_m) * m_by_norm};
}

// `KernelMargin` in fastloss/ops/margin_softmax/context.py, and the strength with which the call applies it.
struct Margin {
  enum Kind : int64_t { kAdditive, kAdaFace, kElasticFace, kSphereFace, kMagFace } kind;
  TensorView angle, cosine;   // each a scalar, [C] or null
  const float* batch_values;  // [B]
  const float* strength;

  FL_INLINE Dual apply(float c, int64_t sample, int64_t label, float norm) const {
    const Dual full = apply_fully(c, sample, label < 0 ? 0 : label, norm);
    return strength ? Dual{c, 1}.interpolate(full, *strength) : full;
  }

  // The term that is added to the loss.
  FL_INLINE Dual compute_penalty(float norm) const {
    if (kind != kMagFace) return {0};
    const float a = clamp(norm, kMagfaceMinNorm, kMagfaceMaxNorm), slope = 1 / (kMagfaceMaxNorm * kMagfaceMaxNorm);
    return {35 * (1 / a + a * slope), 0, a == norm ? 35 * (slope - 1 / (a * a)) : 0};
  }

  FL_INLINE Dual apply_fully(float c, int64_t sample, int64_t label, float norm) const {
    if (kind == kElasticFace) return add_angle(c, batch_values[sample]);
    if (kind == kMagFace) {
      const float a = clamp(norm, kMagfaceMinNorm, kMagfaceMaxNorm),
                  slope = 0.35f / (kMagfaceMaxNorm - kMagfaceMinNorm);
      return c > 0 ? add_angle(c, 0.45f + slope * (a - kMagfaceMinNorm), a == norm ? slope : 0) : Dual{c, 1};
    }
    const float m = angle.data ? read_parameter(angle, label) : 0;
    if (kind == kSphereFace) {
      const Dual theta = compute_angle(c);
      const float k = floorf(m * theta.value / kPi), remainder = m * theta.value - k * kPi;
      return {cosf(remainder) - 2 * k, -sinf(remainder) * m * theta.by_cosine};
    }
    if (kind == kAdaFace) {
      const Dual theta = compute_angle(c);
      const float shifted = theta.value - m * batch_values[sample];
      const float clipped = clamp(shifted, kAdafaceEpsilon, kPi - kAdafaceEpsilon);
      return {cosf(clipped) - m * (1 + batch_values[sample]),
              clipped == shifted ? -sinf(clipped) * theta.by_cosine : 0};
    }
    Dual result = angle.data ? add_angle(c, m) : Dual{c, 1};
    if (cosine.data) result.value -= read_parameter(cosine, label);
    return result;
  }
};

// `AdaFace.observe_batch` in a training call. One task.
struct ObserveAdaface {
  int64_t batch_size;
  const int64_t* labels;
  const float *norms, *target_cosine;
  TensorView h;
  float *running_mean, *running_std, *quality;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t) const {
    const auto read_norm = [&](int64_t i) { return clamp(norms[i], kAdafaceEpsilon, kAdafaceMaxNorm); };
    float mean = *running_mean, std = *running_std, total = 0, squares = 0;
    const int count = count_usable_samples(group, batch_size, labels, target_cosine, nullptr);
    FL_FOR_SAMPLES(i, 0, batch_size) total += labels[i] < 0 ? 0 : read_norm(i);
    const float batch_mean = group.sum(total) / (count > 0 ? count : 1);
    FL_FOR_SAMPLES(i, 0, batch_size)
      squares += labels[i] < 0 ? 0 : (read_norm(i) - batch_mean) * (read_norm(i) - batch_mean);
    squares = group.sum(squares);
    if (count >= 1) mean += kRunningAverageMomentum * (batch_mean - mean);
    if (count >= 2) std += kRunningAverageMomentum * (sqrtf(squares / (count - 1)) - std);
    if (group.rank == 0) *running_mean = mean, *running_std = std;
    const float factor = read_parameter(h) / (std + kAdafaceEpsilon);
    FL_FOR_SAMPLES(i, 0, batch_size) quality[i] = clamp((read_norm(i) - mean) * factor, -1, 1);
    return true;
  }
};

}  // namespace fastloss::per_sample
