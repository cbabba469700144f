// RepFace's rule for one sample, as in fastloss/ops/repface/rule.py. args.py beside it explains the terms and the
// constants, and a test holds the two sets of constants equal. repface.h applies the rule to a batch.
#pragma once

#include "common.h"

namespace fastloss::per_sample {

constexpr float kTop1RateMomentum = 0.01f, kClassRateDecay = 0.9f, kMinClassRate = 0.15f;
constexpr float kFixedStartRate = 0.2f, kSigmoidSlope = 10.f;
constexpr float kAdaptiveStartRate = 0.04f, kInitialMarginStrength = 0.4f;
constexpr float kMinAttainedGap = 0.2f, kMaxAttainedGap = 0.7f, kMaxMargin = 0.5f;
constexpr float kMinAgreement = 0.5f, kMaxAgreement = 0.8f, kMinProgressStep = 1e-4f;
constexpr float kMinRelativeTop1Rate = 0.5f, kTauIntercept = 0.2f, kTauSlope = 0.16f, kMinTau = 0.27f;
constexpr float kRampWidth = 0.3f, kMinTop1Gap = 0.12f, kMaxTop1Gap = 0.5f;
constexpr float kMinSimilarOdds = 0.2f, kMaxSimilarOdds = 0.9f, kMinNegativeCosine = 0.6f, kNegativeDiscount = 0.4f;
constexpr float kMinTrustRate = 0.1f, kMaxTrustRate = 0.25f, kTrustFlipWeight = 2.f;
constexpr float kOutlierThreshold = 0.5f, kOutlierDownweight = 0.85f, kRelabelThreshold = 1.1f, kRelabelSlope = 0.4f;
constexpr float kFastMomentum = 0.1f, kSlowMomentum = 0.02f, kFullBatchSize = 128.f;
constexpr float kNearClassThreshold = 0.98f, kMinFlipGap = 0.15f, kInitialTop1Cosine = 0.5f, kMinTop1Cosine = 0.05f;
constexpr float kSimilarOddsWeight = 8.f, kMinNoiseOdds = 0.005f, kMaxNoiseRate = 0.8f, kMinDenominator = 1e-12f;
constexpr int kMedianSampleSize = 32;

enum Estimate {
  kUniformNoiseRate,
  kSimilarNoiseRate,
  kFlipRate,
  kTop1Cosine,
  kNegativeCosine,
  kChanceCosine,
  kAgreement,
  kFlaggedRate,
  kNumEstimates
};
enum Speed { kFast, kSlow };

// 0 up to `start`, 1 from `stop` on, and linear in between.
FL_INLINE float compute_ramp(float value, float start, float stop) {
  return clamp((value - start) / (stop - start), 0, 1);
}

struct RepFaceConfig {
  int64_t adaptive, protect_classes, has_tau, num_auxiliary;
  double alpha, tau, beta, chance_top1_rate, initial_scale;

  FL_INLINE bool has_learned(float top1_rate, float progress) const {
    const float start_rate = kAdaptiveStartRate + (kFixedStartRate - kAdaptiveStartRate) * progress;
    return top1_rate > float(chance_top1_rate) + (adaptive ? start_rate : kFixedStartRate);
  }
};

// A sample's cosines, and its running state before the call.
struct Sample {
  float c_y, c_n, above_threshold_rate, class_top1_rate, running_gap;
};

struct Decision {
  float weight, kept_weight, noise_probability, trust;  // `kept_weight` is the weight in the agreement
  bool is_noisy, is_ambiguous;
};

// The numerator and the denominator of each estimate, summed over samples.
struct Observations {
  float sums[2][kNumEstimates] = {};

  FL_INLINE void add(Estimate estimate, float numerator, float denominator) {
    sums[0][estimate] += numerator;
    sums[1][estimate] += denominator;
  }
};

// The rule with the values that all samples of a call share.
struct Rule {
  RepFaceConfig config;
  bool is_correcting;
  float mu, median, top1_rate, progress;
  float u, noise_odds, uniform_fraction, gap_scale, adaptive_tau, relabel_threshold, trust, mean_top1_gap;

  FL_INLINE Rule(const RepFaceConfig& config, bool is_correcting, float mu, float median, float top1_rate,
                 float progress, const float* averages)
      : config(config), is_correcting(is_correcting), mu(mu), median(median), top1_rate(top1_rate), progress(progress) {
    const auto get_ratio = [&](Speed speed, Estimate estimate) {
      const float* fraction = averages + 2 * kNumEstimates * speed + estimate;
      return fraction[0] / clamp_min(fraction[kNumEstimates], kMinDenominator);
    };
    const auto extrapolate_rate = [&](Estimate estimate) {
      const float fast = get_ratio(kFast, estimate);
      return clamp(fast + clamp_max(fast - get_ratio(kSlow, estimate), 0), 0, kMaxNoiseRate);
    };
    const float confidence =
        clamp_min(compute_ramp(get_ratio(kSlow, kAgreement), kMinAgreement, kMaxAgreement), progress);
    const float uniform_rate = extrapolate_rate(kUniformNoiseRate);
    const float uniform_odds = uniform_rate / (1 - uniform_rate) + kMinNoiseOdds;
    const float similar_odds = extrapolate_rate(kSimilarNoiseRate) * confidence * kSimilarOddsWeight;
    u = get_ratio(kFast, kTop1Cosine);
    u = u == 0 ? kInitialTop1Cosine : clamp_min(u, kMinTop1Cosine);
    noise_odds = uniform_odds + similar_odds;
    uniform_fraction = uniform_odds / noise_odds;
    const float crowding = 1 - clamp(1 - get_ratio(kFast, kNegativeCosine) / u, kMinTop1Gap, kMaxTop1Gap) / kMaxTop1Gap;
    gap_scale = 1 - crowding * compute_ramp(similar_odds, kMinSimilarOdds, kMaxSimilarOdds);
    adaptive_tau = clamp_min(kTauIntercept - kTauSlope * logf(noise_odds), kMinTau);
    relabel_threshold = kRelabelThreshold + 1 - (confidence + kRelabelSlope * get_ratio(kSlow, kFlipRate));
    const float noise_rate = clamp_min(get_ratio(kFast, kUniformNoiseRate), get_ratio(kFast, kFlaggedRate)) +
                             kTrustFlipWeight * get_ratio(kFast, kFlipRate);
    trust = config.has_tau ? 0 : 1 - compute_ramp(noise_rate, kMinTrustRate, kMaxTrustRate);
    mean_top1_gap = get_ratio(kSlow, kTop1Cosine) - get_ratio(kSlow, kNegativeCosine);
  }

  FL_INLINE bool is_near_any_class(const Sample& sample) const {
    return clamp_min(sample.c_y, sample.c_n) - mu > kNearClassThreshold * u;
  }

  FL_INLINE float compute_noise_probability(const Sample& sample) const {
    const float gap = sample.c_n - sample.c_y;
    if (!config.adaptive) return gap > float(config.tau) ? 1 / (1 + expf(-kSigmoidSlope * gap)) : 0;
    if (config.has_tau) return gap > float(config.tau);
    const float surplus = (sample.c_n - mu) / u - kMinNegativeCosine;
    const float max_gap = clamp_min(gap / u - clamp_max(surplus, 0), sample.running_gap / u);
    const float score = (max_gap - kNegativeDiscount * uniform_fraction * relu(surplus)) / gap_scale - adaptive_tau;
    return max_gap > 0 ? clamp(score / kRampWidth + 0.5f, 0, 1) : 0;
  }

  FL_INLINE Decision decide_target(const Sample& sample) const {
    const float gap = sample.c_n - sample.c_y, probability = compute_noise_probability(sample);
    bool is_cleaned = !(sample.c_y > mu + float(config.alpha)), is_corrected = is_correcting;
    if (config.protect_classes) {
      const float relative_rate = kMinRelativeTop1Rate * top1_rate * sample.above_threshold_rate;
      is_cleaned &= sample.above_threshold_rate > kMinClassRate;
      is_corrected &= sample.class_top1_rate > (config.adaptive ? relative_rate : kMinClassRate);
    }
    bool is_noisy = is_corrected && probability > 0;
    float weight = is_correcting || !is_cleaned;
    if (config.adaptive) {
      is_noisy &= gap > 0 && (sample.c_n - mu) / u > relabel_threshold;
      const float outlier_drop = sample.c_y - mu < kOutlierThreshold * u ? kOutlierDownweight * probability : 0;
      const float uncorrected_drop = (is_cleaned ? 1 : outlier_drop) * clamp_max(noise_odds, 1);
      weight = 1 - (!is_corrected ? uncorrected_drop : is_noisy ? 0 : probability);
    }
    const float kept_weight = weight * (is_correcting ? 1 : 1 - probability);
    const float sample_trust = is_near_any_class(sample) ? 0 : trust;
    weight = clamp_min(weight, sample_trust);
    const bool is_ambiguous = is_corrected && gap > 0 && !is_noisy && weight > 0;
    return {weight, kept_weight, probability, sample_trust, is_noisy, is_ambiguous};
  }

  FL_INLINE void observe_sample(const Sample& sample, const Decision& decision, Observations& observations) const {
    const float gap = sample.c_n - sample.c_y, is_uniform = sample.c_y < median ? 2 : 0;
    const bool is_top1 = gap <= 0, is_near_class = is_near_any_class(sample);
    const bool is_flipped = is_near_class && gap > kMinFlipGap * u;
    observations.add(kUniformNoiseRate, is_uniform, 1);
    observations.add(kSimilarNoiseRate, is_flipped * (1 - is_uniform), is_near_class);
    observations.add(kFlipRate, is_flipped, is_near_class);
    observations.add(kTop1Cosine, is_top1 * (sample.c_y - mu), is_top1);
    observations.add(kNegativeCosine, is_top1 * (sample.c_n - mu), is_top1);
    observations.add(kChanceCosine, mu, 1);
    observations.add(kAgreement, decision.kept_weight * (is_top1 || decision.is_noisy), decision.kept_weight);
    observations.add(kFlaggedRate, decision.noise_probability > 0, 1);
  }

  FL_INLINE float compute_next_progress(float margin) const {
    if (!config.adaptive) return 1;
    const bool has_learned = config.has_learned(top1_rate, progress);
    const float attained_gap = mean_top1_gap / clamp(margin, kMinDenominator, kMaxMargin);
    const float target =
        has_learned || is_correcting ? compute_ramp(attained_gap, kMinAttainedGap, kMaxAttainedGap) : 0;
    return clamp_max(clamp_min(progress + has_learned * kMinProgressStep, target), 1);
  }
};

}  // namespace fastloss::per_sample
