// Computes one tile of classes against one block of the batch: its centers, cosines and logits all fit in the CPU
// cache.
//
// A tile's matrices have one row per center, and the vector lanes run along the batch, so reductions over classes need
// no shuffles.
#pragma once

#include "rows.h"

namespace fastloss {

constexpr int64_t kBatchBlockSize = 256;  // keeps a thread's block of grad_x in its cache

// The forward arguments, with their division into class tiles and batch blocks.
struct Tiling : ForwardArgs {
  int64_t padded_size;        // D, rounded up to a multiple of kLanes
  int64_t padded_batch_size;  // B, rounded up to a multiple of kLanes
  Partition batch_blocks;     // each block starts at a panel boundary
  int64_t classes_per_tile;

  Tiling(const ForwardArgs& args, int64_t tile_centers, int64_t max_block_size = kBatchBlockSize)
      : ForwardArgs(args),
        padded_size(round_up(embedding_size, kLanes)),
        padded_batch_size(round_up(batch_size, kLanes)),
        batch_blocks(Partition::split_by_max_length(max_block_size, {0, batch_size}, kPanelWidth)),
        classes_per_tile(std::clamp<int64_t>(tile_centers / num_sub_centers, 1, num_sampled_classes)) {}

  int64_t get_block_width() const { return std::min(batch_blocks.length, padded_batch_size); }
  int64_t get_padded_height(int64_t count) const { return round_up(count * num_sub_centers, 2); }
  int64_t get_tile_height() const { return get_padded_height(classes_per_tile); }

  WorkerLimits get_worker_limits(int64_t num_tasks, int64_t count) const {
    return {num_threads, num_tasks, double(count) * num_sub_centers * padded_batch_size * padded_size, available_bytes};
  }

  Partition split_into_tiles(Range class_range) const {
    return Partition::split_by_max_length(classes_per_tile, class_range,
                                          classes_per_tile % kMicroKernelRows ? 1 : kMicroKernelRows);
  }

  int64_t get_local_class(int64_t class_index) const {
    return sampled_classes ? sampled_classes[class_index] : class_index;
  }

  // Maps `center`, which is class_index * num_sub_centers + sub_center, to its row of `weight`.
  int64_t get_weight_row(int64_t center) const {
    return sampled_classes ? sampled_classes[center / num_sub_centers] * num_sub_centers + center % num_sub_centers
                           : center;
  }

  // Maps a rank-local class to its class index. Unsampled classes and those of other ranks map to -1.
  int64_t find_class_index(int64_t local_class) const {
    if (!sampled_classes) return local_class >= 0 && local_class < num_sampled_classes ? local_class : -1;
    const int64_t* match = std::lower_bound(sampled_classes, sampled_classes + num_sampled_classes, local_class);
    return match != sampled_classes + num_sampled_classes && *match == local_class ? match - sampled_classes : -1;
  }

  // Allocates an array of get_value(row) for each row of the batch, with `padding` up to padded_batch_size.
  template <class T, class GetValue>
  T* make_row_values(Arena& arena, T padding, GetValue get_value) const {
    T* values = arena.allocate_filled<T>(padded_batch_size, padding);
    for (int64_t row = 0; row < batch_size; ++row) values[row] = get_value(row);
    return values;
  }

  int32_t* find_label_indices(Arena& arena) const {
    return make_row_values<int32_t>(arena, -1,
                                    [&](int64_t row) { return find_class_index(labels[row] - class_start); });
  }
};

// Returns the maximum cosine over a class's sub-centers, which are `stride` apart. Propagates NaN.
FL_INLINE FloatVec compute_class_cosine(const float* cosines, int64_t stride, int64_t num_sub_centers) {
  FloatVec max_cosine = load(cosines);
  for (int64_t k = 1; k < num_sub_centers; ++k) {
    const FloatVec cosine = load(cosines + k * stride);
    max_cosine = ((cosine > max_cosine) | (cosine != cosine)) ? cosine : max_cosine;
  }
  return max_cosine;
}

// Writes `value` for the first sub-center whose cosine is `max_cosine`, and 0 for the others. `out` may alias
// `cosines`.
FL_INLINE void scatter_to_argmax(const float* cosines, float* out, int64_t stride, int64_t num_sub_centers,
                                 FloatVec max_cosine, FloatVec value) {
  for (int64_t k = 0; k < num_sub_centers - 1; ++k) {
    const auto is_argmax = load(cosines + k * stride) == max_cosine;
    store(out + k * stride, is_argmax ? value : FloatVec{});
    value = is_argmax ? FloatVec{} : value;
  }
  store(out + (num_sub_centers - 1) * stride, value);
}

// Packs x_normalized as the [D, B] right-hand side of the cosine GEMM.
template <class Format>
Matrix pack_transposed_batch(Arena& arena, const Tiling& tiling) {
  const Matrix out = Matrix::allocate_panel_major(arena, round_up(tiling.embedding_size, 2) / Format::kValuesPerWord,
                                                  tiling.batch_size);
  for (int64_t row = 0; row < tiling.batch_size; row += kLanes) {
    for (int64_t d = 0; d < tiling.embedding_size; d += kLanes) {
      FloatVec block[kLanes] = {};
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, tiling.batch_size - row); ++i) {
        const float* source = tiling.x_normalized + (row + i) * tiling.embedding_size + d;
        if (d + kLanes <= tiling.embedding_size) {
          block[i] = load(source);
        } else {
          memcpy(&block[i], source, (tiling.embedding_size - d) * sizeof(float));
        }
      }
      transpose(block);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, tiling.embedding_size - d); i += 2) {
        Format::store_row_pair(out.get_address((d + i) / Format::kValuesPerWord, row), out.stride, block[i],
                               block[i + 1]);
      }
    }
  }
  return out;
}

// The normalized centers of one tile, packed for the GEMMs.
template <class Formats>
class CenterTile {
  using CosineFormat = typename Formats::CosineFormat;
  using GradientFormat = typename Formats::GradientFormat;

 public:
  // `computes_grad_x` must be true to call accumulate_grad_x.
  CenterTile(Arena& arena, const Tiling& tiling, bool computes_grad_x = false)
      : tiling_(tiling),
        accessors_{{arena, tiling.weight, tiling.embedding_size}, {arena, tiling.weight, tiling.embedding_size}},
        cosine_input_(Matrix::allocate_row_major(arena, tiling.get_tile_height(),
                                                 tiling.padded_size / CosineFormat::kValuesPerWord)),
        gradient_input_(computes_grad_x && CosineFormat::kValuesPerWord > 1
                            ? Matrix::allocate_row_major(
                                  arena, tiling.get_tile_height() / GradientFormat::kValuesPerWord, tiling.padded_size)
                            : cosine_input_),
        inverse_norms_(arena.allocate<float>(tiling.get_tile_height())) {}

  // Loads and normalizes the tile's centers. Adds them to `center_sum` and stores their `checksums`, if those are
  // given.
  void load_centers(Range tile, float* center_sum = nullptr, const RowChecksums* checksums = nullptr) {
    const int64_t center_start = tile.start * tiling_.num_sub_centers, count = tile.count * tiling_.num_sub_centers;
    const int64_t padded_size = tiling_.padded_size, stride = gradient_input_.stride;
    height_ = tiling_.get_padded_height(tile.count);
    for (int64_t i = 0; i < count; i += 2) {
      const bool is_unpaired = i + 1 == count;  // the padding row is zero
      const float* center_a = accessors_[0].read_row(tiling_.get_weight_row(center_start + i));
      const float* center_b =
          is_unpaired ? center_a : accessors_[1].read_row(tiling_.get_weight_row(center_start + i + 1));
      const float norms[] = {compute_norm(center_a, padded_size),
                             is_unpaired ? 0 : compute_norm(center_b, padded_size)};
      if (checksums) checksums->store(center_start + i, center_a);
      if (checksums && !is_unpaired) checksums->store(center_start + i + 1, center_b);
      const float inverse_norms[] = {compute_inverse_norm(norms[0]) + 0 * norms[0],
                                     compute_inverse_norm(norms[1]) + 0 * norms[1]};
      std::copy_n(inverse_norms, 2, inverse_norms_ + i);
      float *row_a = cosine_input_.get_row(i), *row_b = cosine_input_.get_row(i + 1);
      float* row_pair = gradient_input_.data == cosine_input_.data
                            ? nullptr
                            : gradient_input_.get_row(i / GradientFormat::kValuesPerWord);
      for (int64_t d = 0; d < padded_size; d += kLanes) {
        const FloatVec a = load(center_a + d) * inverse_norms[0], b = load(center_b + d) * inverse_norms[1];
        CosineFormat::store_row(row_a, d, a);
        CosineFormat::store_row(row_b, d, b);
        if (row_pair) GradientFormat::store_row_pair(row_pair + d, stride, a, b);
        if (center_sum) store(center_sum + d, load(center_sum + d) + (a + b));
      }
    }
  }

  void prefetch(Range tile, Prefetcher& prefetcher) const {
    for (int64_t center = tile.start * tiling_.num_sub_centers; center < tile.get_stop() * tiling_.num_sub_centers;
         ++center) {
      accessors_[0].prefetch(tiling_.get_weight_row(center), prefetcher);
    }
  }

  // Computes out[center, row] for the rows of `batch_block`. `x_packed` comes from pack_transposed_batch.
  void compute_cosines(const Matrix& x_packed, Range batch_block, const Matrix& out, Prefetcher& prefetcher) const {
    const int64_t depth = ceil_div(tiling_.embedding_size, CosineFormat::kValuesPerWord),
                  num_rows = round_up(batch_block.count, kLanes);
    run_gemm<CosineFormat>(
        {cosine_input_, x_packed.get_submatrix(0, batch_block.start), out, height_, num_rows, depth, false},
        prefetcher);
    for (int64_t i = 0; i < height_; ++i) {
      if (inverse_norms_[i] != inverse_norms_[i])
        std::fill_n(out.get_row(i), num_rows, inverse_norms_[i]);  // fixed point cannot propagate NaN
    }
  }

  // out[row] += the sum over the centers of coefficients[center, row] * center. Overwrites `coefficients`.
  void accumulate_grad_x(const Matrix& coefficients, int64_t num_rows, const Matrix& out,
                         Prefetcher& prefetcher) const {
    if constexpr (GradientFormat::kValuesPerWord > 1) {
      for (int64_t i = 0; i < height_; i += 2) {
        for (int64_t j = 0; j < num_rows; j += kLanes) {
          const FloatVec a = load(coefficients.get_row(i) + j), b = load(coefficients.get_row(i + 1) + j);
          GradientFormat::store_row_pair(coefficients.get_row(i / 2) + j, 0, a, b);
        }
      }
    }
    const int64_t depth = height_ / GradientFormat::kValuesPerWord;
    run_gemm<GradientFormat, true>(
        {coefficients, gradient_input_, out, round_up(num_rows, 2), tiling_.padded_size, depth, true}, prefetcher);
  }

 private:
  const Tiling& tiling_;
  RowAccessor accessors_[2];
  Matrix cosine_input_, gradient_input_;  // words pack along D, and across centers; aliased in float32
  float* inverse_norms_;                  // NaN for a center that is not finite
  int64_t height_ = 0;
};

}  // namespace fastloss
