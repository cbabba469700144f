// A negative's logit is scale * H(cosine). This is transform_negative_logits of fastloss/ops/margin_softmax/args.py.
#pragma once

#include "tile.h"

namespace fastloss {

template <class V>
struct Logit {
  V value, derivative, bias_derivative{};  // H, dH/dc and dH/db
};

// H propagates NaN. It also propagates -inf, except for SphereFace2, whose logits are only summed.
class NegativeLogitTransform {
 public:
  NegativeLogitTransform(Arena& arena, const Tiling& tiling)
      : transform_(tiling.transform),
        mining_thresholds_(
            tiling.mining_threshold
                ? tiling.make_row_values(arena, kInfinity, [&](int64_t row) { return tiling.mining_threshold[row]; })
                : nullptr),
        interclass_threshold_(tiling.interclass_threshold) {
    const int count = transform_ == kIdentity ? 0 : transform_ == kSphereFace2 ? 3 : 1;
    std::copy_n(tiling.transform_parameters, count, parameters_);
  }

  // For a term of the log-sum-exp, which SphereFace2 does not have. That keeps its code out of those loops.
  template <class V>
  FL_INLINE Logit<V> apply_for_softmax(V cosine, int64_t row) const {
    Logit<V> logit{cosine, splat<V>(1)};
    if (mining_thresholds_) {
      const float t = parameters_[0], quadratic = transform_ == kCurricularFace;
      const auto is_hard = cosine > load<V>(mining_thresholds_ + row);
      const V multiplier = quadratic * cosine + t;
      logit = {is_hard ? multiplier * cosine + (1 - quadratic) * (t - 1) : cosine,
               is_hard ? multiplier + quadratic * cosine : logit.derivative};
    } else if (transform_ == kCircle) {
      const float m = parameters_[0];
      const V slope = cosine < -m ? V{} : cosine + m;
      logit = {cosine == -kInfinity ? cosine : slope * (cosine - m), slope};
    }
    if (interclass_threshold_ < kInfinity) {
      logit = {cosine > interclass_threshold_ ? V{} : logit.value,
               cosine > interclass_threshold_ ? V{} : logit.derivative};
    }
    return logit;
  }

  template <class V>
  FL_INLINE Logit<V> operator()(V cosine, int64_t row) const {
    if (transform_ != kSphereFace2) return apply_for_softmax(cosine, row);
    const float a = parameters_[0], b = parameters_[1], t = parameters_[2];
    const V half_sum = 0.5f * cosine + 0.5f, base = half_sum < kMinPowerBase ? splat<V>(kMinPowerBase) : half_sum;
    const V factor = a * raise_to_power(base, t - 1), z = factor * base + b;
    const V e = exp_nonpositive(-compute_abs(z));
    V loss = e - 0.5f * e * e, probability = e - e * e;  // the series, which serves nearly all negatives
    if (exceeds_series_range(z)) loss = softplus(z), probability = sigmoid(z, compute_min_probability(z));
    return {loss, probability * factor * (0.5f * t), probability};
  }

 private:
  static constexpr float kMinPowerBase = 1e-30f, kMaxMultiplications = 8;
  static constexpr float kMaxSeriesLogit = -8.5f;  // up to which the series has the accuracy of float32

  static FL_INLINE bool exceeds_series_range(float z) { return z > kMaxSeriesLogit; }
  static FL_INLINE bool exceeds_series_range(FloatVec z) { return any_of(z > kMaxSeriesLogit); }

  // For a positive `base` that exceeds 1 at most by a rounding error, and an `exponent` of at least 0.
  template <class V>
  static FL_INLINE V raise_to_power(V base, float exponent) {
    if (exponent == 2) return base * base;  // the default t
    const int count = std::min(exponent, kMaxMultiplications);
    if (count != exponent) return exp_nonpositive(exponent * compute_log(base));
    V power = splat<V>(1);
    for (int i = 0; i < count; ++i) power *= base;
    return power;
  }

  Transform transform_;
  const float* mining_thresholds_;
  float parameters_[3] = {}, interclass_threshold_;
};

}  // namespace fastloss
