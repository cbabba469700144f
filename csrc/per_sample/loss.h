// The loss and its Jacobian by `row_stats`, as in fastloss/ops/margin_softmax/loss.py:
//
//   loss = log(exp(lse) + exp(z_y) + exp(z_n)) - sum_j q_j z_j
//
// z are the logits, q is the target distribution, y the label and n the nearest negative.
#pragma once

#include "margins.h"

namespace fastloss::per_sample {

FL_INLINE float log_add_exp(float a, float b) {
  if (a != a || b != b) return a + b;
  const float high = a > b ? a : b, low = a > b ? b : a;
  return low == -get_infinity() ? high : high + log1pf(expf(low - high));
}

// Each label's cosine with its margin, or +inf while mining is off. One thread for each sample.
struct ComputeMiningThreshold {
  Margin margin;
  int64_t batch_size;
  const int64_t* labels;
  const float* row_stats;
  const bool* is_mining;
  float* threshold;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t task) const {
    FL_FOR_SAMPLES(i, task * kSamplesPerTask, get_task_stop(task, batch_size)) {
      const float c_y = row_stats[kTarget * batch_size + i], norm = row_stats[kNorm * batch_size + i];
      threshold[i] = is_mining && !*is_mining ? get_infinity() : margin.apply(c_y, i, labels[i], norm).value;
    }
    return true;
  }
};

// One task.
struct ComputeLossAndJacobian {
  Margin margin;
  const float *scale, *mining_threshold, *mining_t;
  int64_t is_curricular;
  double interclass_threshold;  // infinite without the filter
  int64_t batch_size, num_stats;
  Reduction reduction;
  const int64_t *labels, *nearest_class;
  const float* row_stats;
  const float *sample_weights, *relabel_fraction, *soft_fraction, *soft_probabilities;  // see `LabelCorrection`
  float *loss, *jacobian;

  // H(c), as `transform_negative_logits` in args.py.
  FL_INLINE Dual transform_negative(float c, int64_t sample) const {
    if (c > float(interclass_threshold)) return {0};
    if (!mining_threshold || !(c > mining_threshold[sample])) return {c, 1};
    const float t = *mining_t;
    return is_curricular ? Dual{c * (t + c), t + 2 * c} : Dual{t * c + (t - 1), t};
  }

  // Returns one sample's loss, and writes its column of the Jacobian times `factor`.
  FL_INLINE float compute_sample_loss(int64_t i, float factor) const {
    const auto read_stat = [&](int64_t stat) { return row_stats[stat * batch_size + i]; };
    const auto write_derivative = [&](int64_t stat, float value) { jacobian[stat * batch_size + i] = value * factor; };
    const float s = *scale, lse = read_stat(kLse), norm = read_stat(kNorm);
    const float c_y = read_stat(kTarget), c_n = read_stat(kNearest);
    const float k = relabel_fraction ? relabel_fraction[i] : 0, soft = soft_fraction ? soft_fraction[i] : 0;

    Dual target = margin.apply(c_y, i, labels[i], norm), nearest = transform_negative(c_n, i);
    if (k != 0) {  // a fraction k of the margin moves to the nearest negative
      target = target.interpolate(transform_negative(c_y, i), k);
      nearest = nearest.interpolate(margin.apply(c_n, i, nearest_class[i], norm), k);
    }
    const float z_y = s * target.value, z_n = s * nearest.value;
    const float cross_entropy = log_add_exp(0, log_add_exp(lse, z_n) - z_y);  // with q = e_y; exact when small
    const float p_others = expf(lse - z_y - cross_entropy), p_n = expf(z_n - z_y - cross_entropy);
    const Dual penalty = margin.compute_penalty(norm);
    const float q_n = soft_probabilities ? k : k + soft;
    float total = cross_entropy + penalty.value + multiply_no_nan(q_n, z_y - z_n), q_negatives = q_n;
    for (int64_t stat = kExtra; stat < num_stats; ++stat) {
      const float q = soft * soft_probabilities[(stat - kExtra) * batch_size + i];
      const Dual negative = transform_negative(read_stat(stat), i);
      total += q * (z_y - s * negative.value);
      q_negatives += q;
      write_derivative(stat, -q * s * negative.by_cosine);
    }
    const float by_target = (q_negatives - p_others - p_n) * s, by_nearest = (p_n - q_n) * s;
    write_derivative(kLse, p_others);
    write_derivative(kNorm, by_target * target.by_norm + by_nearest * nearest.by_norm + penalty.by_norm);
    write_derivative(kTarget, by_target * target.by_cosine);
    write_derivative(kNearest, by_nearest * nearest.by_cosine);
    return total;
  }

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t) const {
    int valid_count = 0;
    FL_FOR_SAMPLES(i, 0, batch_size) valid_count += labels[i] >= 0;
    valid_count = group.sum(valid_count);
    const float mean_factor = reduction == kMean && valid_count > 0 ? 1.f / valid_count : 1;
    double total = 0;
    FL_FOR_SAMPLES(i, 0, batch_size) {
      const float weight = labels[i] < 0 ? 0 : sample_weights ? sample_weights[i] : 1;
      const float value = weight == 0 ? 0 : weight * compute_sample_loss(i, weight * mean_factor);
      for (int64_t stat = 0; weight == 0 && stat < num_stats; ++stat) jacobian[stat * batch_size + i] = 0;
      if (reduction == kNone) loss[i] = value;
      total += value;
    }
    total = group.sum(total);
    if (reduction != kNone && group.rank == 0) *loss = float(total * mean_factor);
    return true;
  }
};

}  // namespace fastloss::per_sample
