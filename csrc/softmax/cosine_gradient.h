// The gradient of the loss with respect to a tile's cosines, from the GradientRecord of a backward pass:
//
//   G = dL/dc = s H'(c) (grad_lse exp(s H(c) - lse) + grad_logit_sum)
//
// This excludes the label and the nearest negative. The record's grad_cosines are then added at its center_indices.
#pragma once

#include "cache.h"
#include "negative_logits.h"

namespace fastloss {

template <class Formats>
class CosineGradient {
 public:
  // All tiles must be within `class_range`.
  CosineGradient(Arena& arena, const Tiling& tiling, const GradientRecord& record, Range class_range)
      : tiling_(tiling),
        record_(record),
        transform_negative_logits_(arena, tiling),
        cache_(tiling, record.cache),
        label_indices_(tiling.find_label_indices(arena)),
        indexed_centers_(find_indexed_centers(arena)),
        nearest_indices_(tiling.make_row_values(arena, -1, [&](int64_t row) { return get_nearest_index(row); })),
        lse_(tiling.make_row_values(arena, kInfinity, [&](int64_t row) { return get_safe_lse(row); })),
        grad_sums_{scale_gradient(arena, record.grad_sums[kLse]), scale_gradient(arena, record.grad_sums[kLogitSum])},
        x_packed_(cache_.contains(class_range) ? Matrix{}
                                               : pack_transposed_batch<typename Formats::CosineFormat>(arena, tiling)) {
  }

  // Reads the forward pass's cosines from the cache, or recomputes them. A tile's batch blocks must be requested in
  // order.
  void get_cosines(CenterTile<Formats>& centers, Range tile, Range batch_block, const Matrix& out,
                   Prefetcher& prefetcher) const {
    if (cache_.contains(tile)) return cache_.read_cosines(tile, batch_block, out);
    if (batch_block.start == 0) centers.load_centers(tile);
    centers.compute_cosines(x_packed_, batch_block, out, prefetcher);
    CosineCache(tiling_, {}).round_and_store(tile, batch_block, out);
  }

  void prefetch(const CenterTile<Formats>& centers, Range tile, Range batch_block, Prefetcher& prefetcher) const {
    cache_.prefetch(tile, batch_block, prefetcher);
    if (!cache_.contains(tile) && batch_block.start == 0) centers.prefetch(tile, prefetcher);
  }

  // Replaces the cosines in `matrix` with G.
  void compute_gradient(const Matrix matrix, Range tile, Range batch_block) const {
    const int64_t num_sub_centers = tiling_.num_sub_centers, count = tile.count * num_sub_centers;
    const NegativeLogitTransform transform_negative_logits = transform_negative_logits_;
    const float scale = tiling_.scale;
    const bool has_lse = record_.grad_sums[kLse];
    for (int64_t j = 0; j < batch_block.count; j += kLanes) {
      const int64_t row = batch_block.start + j;
      const IntVec label = load<IntVec>(label_indices_ + row), nearest = load<IntVec>(nearest_indices_ + row);
      const FloatVec lse = load(lse_ + row), grad_lse = load(grad_sums_[kLse] + row);
      const FloatVec grad_logit_sum = load(grad_sums_[kLogitSum] + row);
      IntVec class_index = splat<IntVec>(tile.start);
      for (int64_t i = 0; i < count; i += num_sub_centers, class_index += 1) {
        float* class_ptr = matrix.get_row(i) + j;
        const FloatVec cosine = compute_class_cosine(class_ptr, matrix.stride, num_sub_centers);
        FloatVec grad;
        if (has_lse) {
          const Logit<FloatVec> logit = transform_negative_logits.apply_for_softmax(cosine, row);
          grad = (exp_nonpositive(logit.value * scale - lse) * grad_lse + grad_logit_sum) * logit.derivative;
        } else {
          grad = grad_logit_sum * transform_negative_logits(cosine, row).derivative;
        }
        const auto is_masked = (class_index == label) | (class_index == nearest);
        scatter_to_argmax(class_ptr, class_ptr, matrix.stride, num_sub_centers, cosine, is_masked ? FloatVec{} : grad);
      }
      if (count % 2) store(matrix.get_row(count) + j, FloatVec{});
    }
    for (int64_t slot = 0; slot < record_.num_indexed_centers; ++slot) {
      const int64_t offset = slot * tiling_.batch_size + batch_block.start;
      for (int64_t j = 0; j < batch_block.count; ++j) {
        const int64_t i = indexed_centers_[offset + j] - tile.start * num_sub_centers;
        if (uint64_t(i) < uint64_t(count)) matrix.get_row(i)[j] += record_.grad_cosines[offset + j];
      }
    }
  }

 private:
  // Maps center_indices from weight rows to indices among the sampled centers. Unsampled centers map to -1.
  int64_t* find_indexed_centers(Arena& arena) const {
    const int64_t count = record_.num_indexed_centers * tiling_.batch_size, num_sub_centers = tiling_.num_sub_centers;
    int64_t* centers = arena.allocate<int64_t>(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t weight_row = record_.center_indices[i],
                    class_index = weight_row < 0 ? -1 : tiling_.find_class_index(weight_row / num_sub_centers);
      centers[i] = class_index < 0 ? -1 : class_index * num_sub_centers + weight_row % num_sub_centers;
    }
    return centers;
  }

  int64_t get_nearest_index(int64_t row) const {
    const int64_t center = indexed_centers_[tiling_.batch_size + row];
    return center < 0 ? -1 : center / tiling_.num_sub_centers;
  }

  // Replaces the -inf of an empty sum with +inf, so that exp(z - lse) is 0.
  float get_safe_lse(int64_t row) const { return record_.lse[row] == -kInfinity ? kInfinity : record_.lse[row]; }

  float* scale_gradient(Arena& arena, const float* values) const {
    return tiling_.make_row_values(arena, 0.f, [&](int64_t row) { return values ? values[row] * tiling_.scale : 0; });
  }

  const Tiling& tiling_;
  const GradientRecord& record_;
  const NegativeLogitTransform transform_negative_logits_;
  const CosineCache cache_;
  const int32_t* label_indices_;
  const int64_t* indexed_centers_;
  const int32_t* nearest_indices_;
  const float *lse_, *grad_sums_[kNumSumKinds];
  const Matrix x_packed_;
};

// One vector per row of the batch, packed as the right-hand side of a GEMM whose left-hand side is G.
template <class Format>
class PackedBatch {
 public:
  PackedBatch(Arena& arena, const float* vectors, int64_t num_rows, int64_t embedding_size)
      : padded_size(round_up(embedding_size, kLanes)),
        packed_(Matrix::allocate_panel_major(arena, round_up(num_rows, 2) / Format::kValuesPerWord, padded_size)) {
    const RowAccessor accessor_a(arena, make_contiguous_view(vectors, embedding_size), embedding_size),
        accessor_b(arena, make_contiguous_view(vectors, embedding_size), embedding_size);
    for (int64_t row = 0; row < num_rows; row += 2) {
      const float *row_a = accessor_a.read_row(row),
                  *row_b = row + 1 < num_rows ? accessor_b.read_row(row + 1) : nullptr;
      for (int64_t d = 0; d < padded_size; d += kLanes) {
        const FloatVec a = load(row_a + d), b = row_b ? load(row_b + d) : FloatVec{};
        Format::store_row_pair(packed_.get_address(row / Format::kValuesPerWord, d), packed_.stride, a, b);
      }
    }
  }

  // out[center] = the sum over the block's rows of G[center, row] * vector[row]. Blocks after the first add to `out`.
  // Overwrites `grad_cosines`.
  void accumulate_center_grads(const Matrix& grad_cosines, int64_t height, Range batch_block, const Matrix& out,
                               Prefetcher& prefetcher) const {
    for (int64_t i = 0; Format::kValuesPerWord > 1 && i < height; ++i) {
      for (int64_t j = 0; j < batch_block.count; j += kLanes) {
        Format::store_row(grad_cosines.get_row(i), j, load(grad_cosines.get_row(i) + j));
      }
    }
    const Matrix rhs = packed_.get_submatrix(batch_block.start / Format::kValuesPerWord, 0);
    run_gemm<Format>({grad_cosines, rhs, out, height, padded_size, ceil_div(batch_block.count, Format::kValuesPerWord),
                      batch_block.start > 0},
                     prefetcher);
  }

  const int64_t padded_size;

 private:
  const Matrix packed_;
};

}  // namespace fastloss
