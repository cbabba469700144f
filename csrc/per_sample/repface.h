// RepFace's three stages for a batch, as the functions of the same names in fastloss/ops/repface/rule.py.
//
// Of the samples that share an index, the last one's thread updates the memory bank, and likewise for a class and its
// rates. One more task decides all targets and updates the remaining state. So no two threads write the same state.
#pragma once

#include "repface_rule.h"

namespace fastloss::per_sample {

constexpr int kEmpty = -1;
constexpr float kScoreUpdateRate = 0.9f, kMinScore = 1e-6f;

enum LookupRow { kAboveThresholdRate, kClassTop1Rate, kRunningGap, kSoftProbabilities };
enum TargetRow { kSampleWeight, kRelabelFraction, kSoftFraction, kCategory };

struct RepFaceState {
  int64_t* calls;
  TensorView scale, margin;  // the latter is null unless the margin has a scalar m
  float *top1_rate, *correcting, *progress, *averages, *class_rates;
};

struct RepFaceInput {
  int64_t batch_size;
  const int64_t* labels;
  const float *target_cosine, *nearest_cosine;
  const bool* is_correcting;

  FL_INLINE int64_t count_sample_tasks() const { return (batch_size + kSamplesPerTask - 1) / kSamplesPerTask; }

  template <class Group>
  FL_INLINE int count_usable(const Group& group) const {
    return count_usable_samples(group, batch_size, labels, target_cosine, nearest_cosine);
  }

  // The number of valid samples from `start` to `stop` whose entry in `keys` is `key`.
  FL_INLINE int64_t count_matches(const int64_t* keys, int64_t key, int64_t start, int64_t stop) const {
    int64_t count = 0;
#ifndef __CUDACC__
#pragma omp simd reduction(+ : count)
#endif
    for (int64_t i = start; i < stop; ++i) count += (keys[i] == key) & (labels[i] >= 0);
    return count;
  }
};

// One task. It also checks the `indices` of the valid samples, before the call changes any state.
struct ComputeSchedule {
  RepFaceConfig config;
  RepFaceState state;
  int64_t starts_when_learned, start_call;  // the latter is negative unless `correction_start` is a count
  int64_t batch_size, num_samples;
  const int64_t *labels, *indices;
  bool* is_correcting;
  float *scale, *margin_strength;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t) const {
    FL_FOR_SAMPLES(i, 0, indices ? batch_size : 0) {
      if (labels[i] >= 0 && (indices[i] < 0 || indices[i] >= num_samples)) return false;
    }
    if (group.rank > 0) return true;
    *is_correcting = *state.correcting > 0 || (start_call >= 0 && *state.calls >= start_call) ||
                     (starts_when_learned && config.has_learned(*state.top1_rate, *state.progress));
    if (!config.adaptive) return true;
    const float remaining = 1 - *state.progress, full_scale = read_parameter(state.scale);
    *scale = full_scale - relu(full_scale - float(config.initial_scale)) * remaining;
    *margin_strength = 1 - (1 - kInitialMarginStrength) * remaining;
    return true;
  }
};

// The records of the samples that this rank holds, as in fastloss/ops/repface/bank.py.
struct Bank {
  int32_t* classes;
  float* scores;
  int32_t* labels;
  float* running_gaps;
  int64_t sample_start, num_samples, num_slots;

  FL_INLINE void record_sample(int64_t row, int64_t label, int64_t top_class, float score, float gap) const {
    int32_t* slot_classes = classes + row * num_slots;
    float* slot_scores = scores + row * num_slots;
    const bool has_record = labels[row] == label;
    for (int slot = 0; !has_record && slot < num_slots; ++slot) slot_classes[slot] = kEmpty, slot_scores[slot] = 0;
    const auto get_priority = [&](int slot) { return slot_classes[slot] == top_class ? -1 : slot_scores[slot]; };
    int best = 0;
    for (int slot = 1; slot < num_slots; ++slot) best = get_priority(slot) < get_priority(best) ? slot : best;
    const float averaged_score = kScoreUpdateRate * score + (1 - kScoreUpdateRate) * slot_scores[best];
    slot_scores[best] = slot_classes[best] == top_class ? averaged_score : score;
    slot_classes[best] = int32_t(top_class);
    running_gaps[row] = has_record ? (running_gaps[row] + gap) / 2 : gap;
    labels[row] = int32_t(label);
  }
};

// One thread for each sample, and then one task for each auxiliary cosine.
struct LookUpState {
  RepFaceInput input;
  const int64_t *nearest_class, *indices;
  const float* x_normalized;
  Centers centers;
  RngState rng;
  int64_t num_classes, num_auxiliary;
  const float* class_rates;
  Bank bank;  // all null without `indices`
  float *auxiliary_cosines, *values;
  int64_t* soft_classes;

  template <class Group>
  FL_INLINE void draw_auxiliary_cosine(const Group& group, int64_t index) const {
    const int64_t batch_size = input.batch_size;
    int valid_count = 0;
    FL_FOR_SAMPLES(i, 0, batch_size) valid_count += input.labels[i] >= 0;
    valid_count = group.sum(valid_count);
    int64_t sample = rng.draw_integer(RngState::kAuxiliaryClasses, index) % (valid_count > 0 ? valid_count : 1);
    if (valid_count < batch_size) {  // `sample` counts the valid samples only
      int64_t remaining = sample;
      for (sample = 0; sample < batch_size - 1 && (input.labels[sample] < 0 || remaining-- > 0);) ++sample;
    }
    const int64_t offset = 1 + rng.draw_integer(RngState::kAuxiliaryClasses, num_auxiliary + index) % (num_classes - 1);
    const float cosine =
        centers.find_cosine(group, x_normalized, sample, (input.labels[sample] + offset) % num_classes).cosine;
    if (group.rank == 0) auxiliary_cosines[index] = cosine;
  }

  // Writes the bank's record at `row`, or an empty one if `row` is negative, to the outputs of sample `i`.
  FL_INLINE void write_record(int64_t i, int64_t row) const {
    const int64_t batch_size = input.batch_size, num_slots = bank.num_slots;
    float total = 0;
    for (int slot = 0; row >= 0 && slot < num_slots; ++slot) total += bank.scores[row * num_slots + slot];
    values[kRunningGap * batch_size + i] = row < 0 ? 0 : bank.running_gaps[row];
    for (int slot = 0; slot < num_slots; ++slot) {
      const int64_t soft_class = row < 0 ? kEmpty : bank.classes[row * num_slots + slot];
      const bool is_negative = row >= 0 && soft_class != input.labels[i];
      soft_classes[slot * batch_size + i] = soft_class;
      values[(kSoftProbabilities + slot) * batch_size + i] =
          is_negative ? bank.scores[row * num_slots + slot] / total : 0;
    }
  }

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t task) const {
    if (task >= input.count_sample_tasks())
      return draw_auxiliary_cosine(group, task - input.count_sample_tasks()), true;
    const int64_t batch_size = input.batch_size;
    const bool is_recording = input.count_usable(group) > 0 && indices && *input.is_correcting;
    FL_FOR_SAMPLES(i, task * kSamplesPerTask, get_task_stop(task, batch_size)) {
      const int64_t label = input.labels[i], local_class = label - centers.class_start;
      const bool is_local = local_class >= 0 && local_class < centers.num_local_classes;
      for (int rate = 0; rate < 2; ++rate)
        values[rate * batch_size + i] = is_local ? class_rates[2 * local_class + rate] : 0;

      const int64_t row = is_recording && label >= 0 ? indices[i] - bank.sample_start : -1;
      if (row < 0 || row >= bank.num_samples) {
        write_record(i, -1);
      } else if (!input.count_matches(indices, indices[i], i + 1, batch_size)) {
        const float c_y = input.target_cosine[i], c_n = input.nearest_cosine[i];
        const float score = clamp_min(clamp_min(c_y, c_n), kMinScore);
        bank.record_sample(row, label, c_n > c_y ? nearest_class[i] : label, score, c_n - c_y);
        for (int64_t j = input.count_matches(indices, indices[i], 0, i) ? 0 : i; j <= i; ++j) {
          if (indices[j] == indices[i] && input.labels[j] >= 0) write_record(j, row);
        }
      }
    }
    return true;
  }
};

// One thread for each sample, and then one task for the batch.
struct ApplyRule {
  RepFaceConfig config;
  RepFaceState state;
  RepFaceInput input;
  int64_t class_start, num_local_classes;
  const float *scale, *auxiliary_cosines, *values;
  float *targets, *threshold, *averages_copy;

  FL_INLINE void update_class_rates(int64_t i, float above_threshold) const {
    const int64_t label = input.labels[i], local_class = label - class_start;
    if (local_class < 0 || local_class >= num_local_classes) return;
    if (input.count_matches(input.labels, label, i + 1, input.batch_size)) return;
    float count = 0, counts[2] = {};
    for (int64_t j = input.count_matches(input.labels, label, 0, i) ? 0 : i; j <= i; ++j) {
      if (input.labels[j] != label) continue;
      count += 1;
      counts[kAboveThresholdRate] += input.target_cosine[j] > above_threshold;
      counts[kClassTop1Rate] += input.nearest_cosine[j] - input.target_cosine[j] <= 0;
    }
    float* rates = state.class_rates + 2 * local_class;
    const float momentum = 1 - powf(kClassRateDecay, count);
    for (int rate = 0; rate < 2; ++rate) rates[rate] += momentum * (counts[rate] / count - rates[rate]);
  }

  // The lower median, as in torch.median.
  FL_INLINE float compute_auxiliary_median() const {
    const int count = config.num_auxiliary < kMedianSampleSize ? int(config.num_auxiliary) : kMedianSampleSize;
    float median = -get_infinity();
    for (int i = 0; i < count; ++i) {
      int smaller_count = 0;
      for (int j = 0; j < count; ++j) smaller_count += auxiliary_cosines[j] < auxiliary_cosines[i];
      if (smaller_count <= (count - 1) / 2) median = clamp_min(median, auxiliary_cosines[i]);
    }
    return median;
  }

  FL_INLINE void update_state(const Rule& rule, const Observations& observations, int count) const {
    const float batch_factor = sqrtf(clamp_max(count / kFullBatchSize, 1));
    for (int index = 0; index < 4 * kNumEstimates; ++index) {
      const float momentum = (index < 2 * kNumEstimates ? kFastMomentum : kSlowMomentum) * batch_factor;
      const float sum = observations.sums[index / kNumEstimates % 2][index % kNumEstimates];
      if (count > 0) state.averages[index] += momentum * (sum / count - state.averages[index]);
      averages_copy[index] = state.averages[index];
    }
    if (count == 0) return;
    *state.progress = rule.compute_next_progress(state.margin.data ? read_parameter(state.margin) : kMaxMargin);
    *state.top1_rate += kTop1RateMomentum * (observations.sums[1][kTop1Cosine] / count - rule.top1_rate);
    *state.correcting = *state.correcting != 0 || rule.is_correcting;
    *state.calls += 1;
  }

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t task) const {
    const int64_t batch_size = input.batch_size;
    const int count = input.count_usable(group);
    float total = 0;
    FL_FOR_SAMPLES(i, 0, config.num_auxiliary) total += auxiliary_cosines[i];
    const float mu = group.sum(total) / config.num_auxiliary;
    if (task < input.count_sample_tasks()) {
      FL_FOR_SAMPLES(i, task * kSamplesPerTask, count > 0 ? get_task_stop(task, batch_size) : 0) {
        update_class_rates(i, mu + float(config.alpha));
      }
      return true;
    }

    const Rule rule(config, *input.is_correcting, mu, compute_auxiliary_median(), *state.top1_rate, *state.progress,
                    state.averages);
    const float weight_factor = scale ? read_parameter(state.scale) / *scale : 1;  // keeps the gradient's magnitude
    Observations observations;
    FL_FOR_SAMPLES(i, 0, batch_size) {
      Decision decision{1, 1, 0, 0, false, false};
      if (count > 0 && input.labels[i] >= 0) {
        const Sample sample{input.target_cosine[i], input.nearest_cosine[i],
                            values[kAboveThresholdRate * batch_size + i], values[kClassTop1Rate * batch_size + i],
                            values[kRunningGap * batch_size + i]};
        decision = rule.decide_target(sample);
        rule.observe_sample(sample, decision, observations);
      }
      targets[kSampleWeight * batch_size + i] = decision.weight * weight_factor;
      targets[kRelabelFraction * batch_size + i] = decision.is_noisy ? decision.noise_probability : 0;
      targets[kSoftFraction * batch_size + i] =
          decision.is_ambiguous ? float(1 - config.beta) * (1 - decision.trust) : 0;
      targets[kCategory * batch_size + i] = decision.is_ambiguous + 2 * decision.is_noisy;
    }
    for (auto& sums : observations.sums) {
      for (float& sum : sums) sum = group.sum(sum);
    }
    if (group.rank > 0) return true;
    *threshold = mu + float(config.alpha);
    update_state(rule, observations, count);
    return true;
  }
};

}  // namespace fastloss::per_sample
