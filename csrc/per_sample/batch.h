// Normalization, cosines with selected centers, the gradient of the embeddings, and the random class sample. The
// functions of the same names in fastloss/ops/margin_softmax/{per_sample,sampling}.py document the arguments.
#pragma once

#include "common.h"

namespace fastloss::per_sample {

// One task for each sample.
struct PrepareBatch {
  TensorView embeddings, input_labels;
  Centers centers;
  int64_t batch_size, num_classes, ignore_index, num_stats;
  float* x_normalized;
  TensorView x_compute;  // null if it is `x_normalized`
  int64_t* labels;
  float* row_stats;
  int64_t* center_indices;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t sample) const {
    using V = typename Group::V;
    const int64_t size = centers.embedding_size;
    const int64_t input_label = read_as<int64_t, int64_t>(input_labels, sample * input_labels.stride[0]);
    const bool is_valid = input_label != ignore_index;
    if (is_valid && (input_label < 0 || input_label >= num_classes)) return false;
    const int64_t label = is_valid ? input_label : -1;

    V squares{};
    FL_FOR_COLUMNS(d, is_valid ? size : 0) {
      const V x = read_columns<V>(embeddings, sample, d, size);
      squares += x * x;
    }
    const float norm = sqrtf(group.sum(reduce_sum(squares))), inverse_norm = compute_inverse_norm(norm);
    FL_FOR_COLUMNS(d, size) {
      const V x = is_valid ? read_columns<V>(embeddings, sample, d, size) * inverse_norm : V{};
      write_columns(view_matrix(x_normalized, size), sample, d, size, x);
      if (x_compute.data) write_columns(x_compute, sample, d, size, x);
    }
    const Centers::Match target = centers.find_cosine(group, x_normalized, sample, label);
    if (group.rank > 0) return true;
    labels[sample] = label;
    for (int64_t stat = 0; stat < num_stats; ++stat) {
      row_stats[stat * batch_size + sample] = stat == kNorm ? norm : stat == kTarget ? target.cosine : 0;
      if (stat >= kTarget)
        center_indices[(stat - kTarget) * batch_size + sample] = stat == kTarget ? target.center : -1;
    }
    return true;
  }
};

// One task for each element of `classes` [n, B].
struct FillExtraStats {
  Centers centers;
  int64_t batch_size;
  const float* x_normalized;
  const int64_t* classes;
  float* row_stats;
  int64_t* center_indices;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t task) const {
    const Centers::Match match = centers.find_cosine(group, x_normalized, task % batch_size, classes[task]);
    if (group.rank > 0) return true;
    row_stats[kExtra * batch_size + task] = match.cosine;
    center_indices[(kExtra - kTarget) * batch_size + task] = match.center;
    return true;
  }
};

// One task for each sample. With x the normalized embedding, and g its gradient:
//
//   g = stat_grads[kLse] grad_x + extra_grad + the sum over the sample's centers w of their stat_grads times w / |w|
//   out = (g - x (g . x)) / norm + stat_grads[kNorm] x
struct ComputeEmbeddingGradient {
  TensorView weight;
  int64_t batch_size, embedding_size, num_centers;
  const float* x_normalized;
  const int64_t* labels;
  const float* row_stats;
  const int64_t* center_indices;  // [num_centers, B]
  const float *grad_x, *stat_grads, *extra_grad;
  float* scratch;  // [B, D], for g; it may be the data of `out`
  TensorView out;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t sample) const {
    using V = typename Group::V;
    const int64_t size = embedding_size;
    if (labels[sample] < 0) {
      FL_FOR_COLUMNS(d, size) write_columns(out, sample, d, size, V{});
      return true;
    }
    const TensorView gradient = view_matrix(scratch, size), x = view_matrix(x_normalized, size);
    const auto read = [&](const TensorView& matrix, int64_t d) { return read_columns<V>(matrix, sample, d, size); };
    const float lse_grad = stat_grads[kLse * batch_size + sample];
    FL_FOR_COLUMNS(d, size) {
      const V extra = extra_grad ? read(view_matrix(extra_grad, size), d) : V{};
      write_columns(gradient, sample, d, size, read(view_matrix(grad_x, size), d) * lse_grad + extra);
    }
    for (int64_t i = 0; i < num_centers; ++i) {
      const int64_t center = center_indices[i * batch_size + sample];
      const float coefficient = stat_grads[(kTarget + i) * batch_size + sample];
      if (center < 0 || coefficient == 0) continue;
      V squares{};
      FL_FOR_COLUMNS(d, size) {
        const V w = read_columns<V>(weight, center, d, size);
        squares += w * w;
      }
      const float factor = coefficient * compute_inverse_norm(sqrtf(group.sum(reduce_sum(squares))));
      FL_FOR_COLUMNS(d, size) {
        write_columns(gradient, sample, d, size, read(gradient, d) + read_columns<V>(weight, center, d, size) * factor);
      }
    }
    V dot{};
    FL_FOR_COLUMNS(d, size) dot += read(gradient, d) * read(x, d);
    const float total = group.sum(reduce_sum(dot)), norm = row_stats[kNorm * batch_size + sample];
    const float inverse_norm = compute_inverse_norm(norm);
    const float radial = stat_grads[kNorm * batch_size + sample] - (norm < kNormEpsilon ? 0 : total) * inverse_norm;
    FL_FOR_COLUMNS(d, size) write_columns(out, sample, d, size, read(gradient, d) * inverse_norm + read(x, d) * radial);
    return true;
  }
};

// One task.
struct IncrementCalls {
  int64_t batch_size;
  const int64_t* labels;
  const float* target_cosine;
  int64_t* calls;

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t) const {
    if (count_usable_samples(group, batch_size, labels, target_cosine, nullptr) && group.rank == 0) *calls += 1;
    return true;
  }
};

// One thread for each stratum.
struct DrawOptionalMask {
  RngState rng;
  int64_t num_classes, sample_size;
  const int64_t* optional_counts;
  bool* mask;  // [num_classes + 1], initially false

  template <class Group>
  FL_INLINE bool run(const Group& group, int64_t task) const {
    const int64_t num_optional = optional_counts[num_classes - 1],
                  num_strata = num_optional + sample_size - num_classes;
    FL_FOR_SAMPLES(stratum, task * kSamplesPerTask, get_task_stop(task, num_strata)) {
      const int64_t start = stratum * num_optional / num_strata, stop = (stratum + 1) * num_optional / num_strata;
      const int64_t rotation = rng.draw_integer(RngState::kClassSampling, 0) % num_optional;
      const int64_t offset = rng.draw_integer(RngState::kClassSampling, stratum + 1) % (stop - start);
      mask[(start + offset + rotation) % num_optional + 1] = true;
    }
    return true;
  }
};

}  // namespace fastloss::per_sample
