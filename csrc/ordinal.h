// The ordinal loss of one row, or its gradient.
//
//   loss = sample_weights[i] * class_weights[y] * sum_t task_weights[t] * w_t * BCEWithLogits(z_t, y > t)
//
// with w_t = |cost[y, t] - cost[y, t + 1]|. CORN keeps only the tasks t <= y.
//
// The threads of a group stride over the tasks. On the CPU a group is one thread, and each lane of V is a different
// task or, if a row has too few tasks to fill the lanes, a different row.
#pragma once

#include "loss_args.h"

namespace fastloss {

// One task's weighted loss, or its derivative with respect to z. `target` is the task's binary label, y > t.
//
// Construction and `evaluate` are each a long chain of dependent operations. A CPU overlaps more tasks if it runs the
// two in separate loops.
template <bool Backward, class V>
struct TaskTerm {
  V error_logit;  // the logit of the incorrect class
  V min_odds;     // exp(-|z|)
  V weight;

  template <class Mask>
  static FL_INLINE TaskTerm create(V z, Mask target, V weight) {
    return {target ? -z : z, exp_nonpositive(-compute_abs(z)), Backward ? (target ? -weight : weight) : weight};
  }
  FL_INLINE V evaluate() const {
    return multiply_no_nan(weight, Backward ? sigmoid(error_logit, min_odds / (1 + min_odds))
                                            : relu(error_logit) + compute_log1p(min_odds));
  }
};

struct OrdinalLoss {
  static FL_INLINE int64_t get_scratch_size(const LossArgs&) { return 0; }

  template <bool Backward, class ThreadGroup, class V = typename ThreadGroup::V>
  static FL_INLINE RowResult<V> compute_row(const LossArgs& args, const ThreadGroup& group) {
    using Real = Scalar<V>;
    const TensorView &logits = args.logits, &task_weights = args.extra_inputs[0],
                     &sample_weights = args.extra_inputs[1];
    const TensorView &class_weights = args.extra_inputs[2], &cost = args.extra_inputs[3];
    const int64_t i = group.row, num_tasks = args.num_columns, ignore_index = args.int_options[0];
    const bool conditional = args.int_options[1], has_logit_pairs = args.ndim == 3;

    const int64_t y = read_integer<int64_t>(args.targets, i * args.targets.stride[0]);
    const bool is_ignored = y == ignore_index, in_range = y >= 0 && y <= num_tasks;
    const int64_t num_active_tasks = is_ignored || !in_range ? 0 : conditional && y < num_tasks ? y + 1 : num_tasks;
    Real scale = 0;
    if (num_active_tasks) {
      scale = Backward ? get_grad_output<Real>(args, i) : 1;
      if (sample_weights.data) scale *= read_elements<Real>(sample_weights, i * sample_weights.stride[0]);
      if (class_weights.data) scale *= read_elements<Real>(class_weights, y * class_weights.stride[0]);
    }

    constexpr int kTileSize = kWidth<V> == 1 ? 1 : 16;  // in steps; a GPU hides latency with other threads instead
    const int64_t step = group.size * kWidth<V>, end = Backward ? num_tasks : num_active_tasks;
    BlockedSum<V> loss;
    for (int64_t start = group.rank * kWidth<V>; start < end; start += kTileSize * step) {
      TaskTerm<Backward, V> terms[kTileSize];
      int num_terms = 0;
      V offsets = group.get_lane_indices();  // relative to `start`, so that they are exact in float32
      for (int64_t t = start; num_terms < kTileSize && t < num_active_tasks; t += step, offsets += Real(step)) {
        V z = group.load_strided(logits, i * logits.stride[0], logits.stride[1], t);
        if (has_logit_pairs) {
          z = group.load_strided(logits, i * logits.stride[0] + logits.stride[2], logits.stride[1], t) - z;
        }
        V weight = splat<V>(scale);
        if (task_weights.data) weight *= group.load_strided(task_weights, 0, task_weights.stride[0], t);
        if (cost.data) {
          const int64_t cost_offset = y * cost.stride[0], cost_stride = cost.stride[1];
          weight *= compute_abs(group.load_strided(cost, cost_offset, cost_stride, t) -
                                group.load_strided(cost, cost_offset + cost_stride, cost_stride, t));
        }
        weight = offsets < Real(num_active_tasks - start) ? weight : V{};
        terms[num_terms++] = TaskTerm<Backward, V>::create(z, offsets < Real(y - start), weight);
      }
      for (int64_t k = 0, t = start; k < kTileSize && t < end; ++k, t += step) {
        const V result = k < num_terms ? terms[k].evaluate() : V{};
        if (!Backward) loss += result;
        if (Backward && has_logit_pairs) group.store_column_pairs(args.grad_logits, t, -result, result);
        if (Backward && !has_logit_pairs) group.store_column(args.grad_logits, t, result);
      }
    }
    return {loss.value(), conditional ? num_active_tasks : num_active_tasks > 0, is_ignored || in_range};
  }
};

#ifndef __CUDACC__
// OrdinalLoss for a CPU thread with a different row in each lane.
struct OrdinalLossFewTasks {
  static bool is_preferred(const LossArgs& args) {
    return args.num_columns < 16 && args.ndim == 2 && !args.extra_inputs[3].data;
  }
  static int64_t get_scratch_size(const LossArgs& args) { return args.num_columns; }

  template <class V>
  struct RowResults {
    V loss, mean_count;
    bool is_valid;
  };

  template <bool Backward, class ThreadGroup, class V = typename ThreadGroup::V>
  static inline RowResults<V> compute_row(const LossArgs& args, const ThreadGroup& group) {
    using Real = Scalar<V>;
    const TensorView &task_weights = args.extra_inputs[0], &sample_weights = args.extra_inputs[1],
                     &class_weights = args.extra_inputs[2];
    const int64_t num_tasks = args.num_columns, ignore_index = args.int_options[0];
    const bool conditional = args.int_options[1];

    const V y = group.load_row_values(args.targets);
    const auto label_mask = (y >= 0) & (y <= Real(num_tasks)) & (y != Real(ignore_index));
    bool is_valid = true;
    if (any_of(~label_mask)) {  // converting to V may have rounded these labels, so read them as integers
      for (int i = 0; i < group.num_rows; ++i) {
        const int64_t label = read_integer<int64_t>(args.targets, (group.row + i) * args.targets.stride[0]);
        is_valid &= label_mask[i] || label == ignore_index;
      }
    }
    const V num_active_tasks =
        label_mask ? (conditional ? (y < Real(num_tasks) ? y + 1 : y) : splat<V>(Real(num_tasks))) : V{};
    V scale = Backward ? group.get_grad_output() : splat<V>(1);
    if (sample_weights.data) scale *= group.load_row_values(sample_weights);
    for (int i = 0; class_weights.data && i < group.num_rows; ++i) {
      if (label_mask[i]) scale[i] *= read_elements<Real>(class_weights, int64_t(y[i]) * class_weights.stride[0]);
    }

    V* z = group.scratch;
    group.load_row(args.logits, z);
    V loss{};
    for (int t = 0; t < num_tasks; ++t) {
      const V weight =
          task_weights.data ? scale * read_elements<Real>(task_weights, t * task_weights.stride[0]) : scale;
      z[t] = TaskTerm<Backward, V>::create(z[t], y > Real(t), num_active_tasks > Real(t) ? weight : V{}).evaluate();
      loss += z[t];
    }
    if (Backward) group.store_row(args.grad_logits, z);
    return {loss, conditional ? num_active_tasks : (label_mask ? splat<V>(1) : V{}), is_valid};
  }
};
#endif

}  // namespace fastloss
