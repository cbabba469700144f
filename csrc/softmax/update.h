// The optimizer step for rows of the weight, as in fastloss/ops/margin_softmax/update.py.
#pragma once

#include <cmath>

#include "rows.h"

namespace fastloss {

template <class Word>
FL_INLINE Word hash_counter(Word counter) {
  const Word bits = (counter ^ counter >> 16) * 0x7FEB352Du;
  return (bits ^ bits >> 15) * 0x846CA68Bu;
}

// Unbiased stochastic rounding to a 16-bit dtype. The random bits of values[d] are a hash of seed + d.
inline void round_stochastically(float* values, int64_t padded_size, DType dtype, uint32_t seed) {
  const int extra_bits = dtype == kFloat16 ? 13 : 16;  // the mantissa bits that float32 has beyond `dtype`
  const float min_normal = dtype == kFloat16 ? 0x1p-14f : 0x1p-100f;  // the ULP is constant below this value
  const float random_scale = 1.f / (1 << extra_bits), relative_ulp = (1 << extra_bits) * 0x1p-23f;
  WordVec counters = seed + bit_cast<WordVec>(make_lane_indices<IntVec>(LaneSequence<IntVec>{}));
  for (int64_t d = 0; d < padded_size; d += kLanes, counters += kLanes) {
    const WordVec bits = hash_counter(counters);
    const FloatVec value = load(values + d), power = bit_cast<FloatVec>(bit_cast<WordVec>(value) & 0x7F800000u);
    const FloatVec ulp = clamp_min(power, splat<FloatVec>(min_normal)) * relative_ulp;
    const FloatVec ulps = convert<FloatVec>(bit_cast<IntVec>(bits >> (32 - extra_bits))) * random_scale + value / ulp;
    const FloatVec nearest = ulps + kRoundingBias - kRoundingBias;
    store(values + d, (nearest > ulps ? nearest - 1 : nearest) * ulp);
  }
}

// The same rounding in integer arithmetic, which bfloat16 allows because it is the upper half of float32.
inline void round_to_bfloat16(const float* values, int64_t size, uint32_t seed, uint16_t* out) {
#pragma omp simd
  for (int32_t d = 0; d < int32_t(size); ++d) {
    const uint32_t bits = bit_cast<uint32_t>(values[d]), sign_mask = int32_t(bits) >> 31;
    const uint32_t rounded = bits + ((hash_counter(seed + d) ^ sign_mask) >> 16);
    out[d] = (values[d] == values[d] ? rounded : 0x7FC00000u) >> 16;
  }
}

class RowOptimizer {
 public:
  RowOptimizer(Arena& arena, const OptimizerStep& optimizer_step, int64_t embedding_size)
      : weight(arena, optimizer_step.weight, embedding_size),
        exp_avg_(arena, optimizer_step.exp_avg, embedding_size),
        exp_avg_sq_(arena, optimizer_step.exp_avg_sq, embedding_size),
        step_(optimizer_step),
        embedding_size_(embedding_size),
        padded_size_(round_up(embedding_size, kLanes)) {}

  void prefetch_state(int64_t row, Prefetcher& prefetcher) const {
    exp_avg_.prefetch(row, prefetcher);
    exp_avg_sq_.prefetch(row, prefetcher);
  }

  // `values` must come from weight.read_row(row). get_gradient(d, w) returns the gradient of the vector w at offset d.
  template <class GetGradient>
  void update_row(int64_t row, float* values, GetGradient get_gradient) const {
    if (step_.mean_square) {
      apply_riemannian_rmsprop(values, step_.mean_square[row], get_gradient);
    } else if (step_.exp_avg_sq.data) {
      apply_adamw(values, exp_avg_.read_row(row), exp_avg_sq_.read_row(row), get_gradient);
      round_and_write(exp_avg_sq_, step_.exp_avg_sq.dtype, 2, row);
    } else {
      apply_sgd(values, step_.exp_avg.data ? exp_avg_.read_row(row) : nullptr, get_gradient);
    }
    if (step_.exp_avg.data) round_and_write(exp_avg_, step_.exp_avg.dtype, 1, row);
    round_and_write(weight, step_.weight.dtype, 0, row);
  }

  const RowAccessor weight;

 private:
  void round_and_write(const RowAccessor& accessor, DType dtype, uint32_t tensor_index, int64_t row) const {
    constexpr uint32_t kTensorStride = 0x68E31DA5;
    if (step_.stochastic_rounding && dtype != kFloat32) {
      const uint32_t seed =
          uint64_t(step_.rounding_key) + tensor_index * kTensorStride + uint64_t(row * embedding_size_);
      if (uint16_t* out = accessor.get_bfloat16_row(row)) {
        return round_to_bfloat16(accessor.get_write_buffer(row), embedding_size_, seed, out);
      }
      round_stochastically(accessor.get_write_buffer(row), padded_size_, dtype, seed);
    }
    accessor.write_row(row);
  }

  template <class GetGradient>
  void apply_sgd(float* values, float* momentum, GetGradient get_gradient) const {
    const float grad_scale = step_.grad_scale, lr = step_.lr, weight_decay = step_.weight_decay, beta = step_.beta1;
    const bool nesterov = step_.nesterov;
    for (int64_t d = 0, padded_size = padded_size_; d < padded_size; d += kLanes) {
      const FloatVec w = load(values + d);
      FloatVec direction = get_gradient(d, w) * grad_scale + w * weight_decay;
      if (momentum) {
        const FloatVec m = direction + load(momentum + d) * beta;
        store(momentum + d, m);
        direction = nesterov ? direction + m * beta : m;
      }
      store(values + d, w - direction * lr);
    }
  }

  template <class GetGradient>
  void apply_adamw(float* values, float* exp_avg, float* exp_avg_sq, GetGradient get_gradient) const {
    const float grad_scale = step_.grad_scale, decay_factor = 1 - step_.lr * step_.weight_decay, eps = step_.eps;
    const float one_minus_beta1 = 1 - step_.beta1, beta2 = step_.beta2, one_minus_beta2 = 1 - step_.beta2;
    const float lr = step_.lr / step_.bias_corrections[0], inverse_bias_correction2 = 1 / step_.bias_corrections[1];
    for (int64_t d = 0, padded_size = padded_size_; d < padded_size; d += kLanes) {
      const FloatVec w = load(values + d), grad = get_gradient(d, w) * grad_scale, previous_m = load(exp_avg + d);
      const FloatVec m = previous_m + (grad - previous_m) * one_minus_beta1,
                     v = load(exp_avg_sq + d) * beta2 + grad * grad * one_minus_beta2;
      store(exp_avg + d, m);
      store(exp_avg_sq + d, v);
      store(values + d, w * decay_factor - m / (compute_sqrt(v * inverse_bias_correction2) + eps) * lr);
    }
  }

  template <class GetGradient>
  void apply_riemannian_rmsprop(float* values, float& mean_square, GetGradient get_gradient) const {
    const float grad_scale = step_.grad_scale;
    const int64_t padded_size = padded_size_;
    FloatVec weight_squares{}, grad_squares{}, products{};
    for (int64_t d = 0; d < padded_size; d += kLanes) {
      const FloatVec w = load(values + d), grad = get_gradient(d, w) * grad_scale;
      weight_squares += w * w;
      grad_squares += grad * grad;
      products += w * grad;
    }
    const float weight_square = reduce_sum(weight_squares), grad_square = reduce_sum(grad_squares);
    const float inverse_size = 1.f / embedding_size_, inverse_correction = 1 / step_.bias_corrections[1];
    mean_square = mean_square * float(step_.beta2) + grad_square * (inverse_size * float(1 - step_.beta2));
    const float step_size = float(step_.lr) * std::sqrt(weight_square * inverse_size) /
                            (std::sqrt(mean_square * inverse_correction) + float(step_.eps));
    const float new_square = weight_square + step_size * (step_size * grad_square - 2 * reduce_sum(products));
    const float weight_factor = new_square <= 0 ? 1 : std::sqrt(weight_square / new_square);
    const float grad_factor = step_size * weight_factor;
    for (int64_t d = 0; d < padded_size; d += kLanes) {
      const FloatVec w = load(values + d);
      store(values + d, w * weight_factor - get_gradient(d, w) * grad_scale * grad_factor);
    }
  }

  static FL_INLINE FloatVec compute_sqrt(FloatVec v) {
    float lanes[kLanes];  // compilers vectorize the loop into one instruction
    store(lanes, v);
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) lanes[i] = __builtin_sqrtf(lanes[i]);
    return load(lanes);
  }

  const RowAccessor exp_avg_, exp_avg_sq_;
  const OptimizerStep& step_;
  const int64_t embedding_size_, padded_size_;
};

inline int64_t apply_update(const OptimizerStep& optimizer_step, const RowUpdateArgs& rows) {
  struct Worker {
    RowOptimizer optimizer;
    RowAccessor gradient;
  };
  constexpr int64_t kTaskElements = 1 << 17, kWorkPerElement = 16;  // in multiplications
  Arena arena;
  const Range row_range{0, rows.stop - rows.start};
  const Partition tasks = Partition::split_by_max_length(ceil_div(kTaskElements, rows.embedding_size), row_range);
  const WorkerLimits limits{rows.num_threads, tasks.count,
                            double(row_range.count) * rows.embedding_size * kWorkPerElement, INT64_MAX};
  WorkerPool<Worker> pool(limits, arena, [&] {
    return Worker{{arena, optimizer_step, rows.embedding_size}, {arena, rows.gradient, rows.embedding_size}};
  });
  pool.run_tasks(tasks.count, [&](Worker& worker, int64_t task) {
    for (int64_t i = tasks[task].start; i < tasks[task].get_stop(); ++i) {
      if (rows.mask && !rows.mask[i]) continue;
      const float* gradient = rows.gradient.data ? worker.gradient.read_row(i) : nullptr;
      worker.optimizer.update_row(rows.start + i, worker.optimizer.weight.read_row(rows.start + i),
                                  [=](int64_t d, FloatVec) { return gradient ? load(gradient + d) : FloatVec{}; });
    }
  });
  return arena.get_allocated_bytes();
}

}  // namespace fastloss
