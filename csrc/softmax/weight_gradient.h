// The weight gradient, computed tile by tile. With x a normalized embedding, w a center, and G as in cosine_gradient.h:
//
//   u = center_sum_grad + the sum over the rows of G x
//   dL/dw = (u - w (w . u) / |w|^2) / |w|
//
// Each center is processed by one thread, so results do not depend on the number of threads.
#pragma once

#include <atomic>
#include <optional>

#include "cosine_gradient.h"
#include "update.h"

namespace fastloss {

// Returns the coordinates of x_normalized's rows in an orthonormal basis of their span, by modified Gram-Schmidt. The
// result is [B, B] and lower triangular.
inline float* compute_coordinates(Arena& arena, const Tiling& tiling) {
  const int64_t num_rows = tiling.batch_size, padded_size = tiling.padded_size;
  float *residuals = arena.allocate_filled<float>(num_rows * padded_size, 0),
        *out = arena.allocate_filled<float>(num_rows * num_rows, 0);
  for (int64_t i = 0; i < num_rows; ++i) {
    std::copy_n(tiling.x_normalized + i * tiling.embedding_size, tiling.embedding_size, residuals + i * padded_size);
  }
  for (int64_t i = 0; i < num_rows; ++i) {
    float* basis_vector = residuals + i * padded_size;
    out[i * num_rows + i] = compute_norm(basis_vector, padded_size);
    multiply_row(basis_vector, compute_inverse_norm(out[i * num_rows + i]), padded_size, basis_vector);
    for (int64_t j = i + 1; j < num_rows; ++j) {
      out[j * num_rows + i] = compute_dot(residuals + j * padded_size, basis_vector, padded_size);
      add_row(basis_vector, -out[j * num_rows + i], padded_size, residuals + j * padded_size);
    }
  }
  return out;
}

template <class Formats>
class WeightGradientKernel {
 public:
  WeightGradientKernel(const ForwardArgs& args, const GradientRecord& record, const GradientDestination& destination)
      : tiling_(args, kTileCenters),
        destination_(destination),
        class_range_{destination.start, destination.stop - destination.start},
        cosine_gradient_(arena_, tiling_, record, class_range_),
        checksums_(arena_, record.checksums, args.embedding_size),
        x_packed_(arena_, args.x_normalized, args.batch_size, args.embedding_size) {
    if (record.center_sum_grad) {
      center_sum_grad_ =
          RowAccessor(arena_, make_contiguous_view(record.center_sum_grad, 0), tiling_.embedding_size).read_row(0);
    }
    const bool norm_only = !destination.out.data && !destination.optimizer_step.weight.data;
    const bool is_small_batch =
        tiling_.batch_blocks.count == 1 && 3 * tiling_.padded_batch_size <= 2 * tiling_.embedding_size;
    if (norm_only && is_small_batch && !center_sum_grad_ && class_range_.count >= 16 * args.batch_size) {
      coordinates_.emplace(arena_, compute_coordinates(arena_, tiling_), args.batch_size, args.batch_size);
    }
  }

  int64_t run() {
    constexpr int64_t kMaxSplits = 512;
    const int64_t classes_per_tile = tiling_.classes_per_tile;
    const Partition splits(
        class_range_, std::min<int64_t>(kMaxSplits, 4 * std::sqrt(double(class_range_.count) / classes_per_tile) + 1),
        classes_per_tile);
    double* sum_of_squares = arena_.allocate_filled<double>(splits.count, 0);
    WorkerPool<Worker> pool(tiling_.get_worker_limits(splits.count, class_range_.count), arena_,
                            [&] { return Worker(arena_, tiling_, destination_, coordinates_.has_value()); });
    pool.run_tasks(splits.count, [&](Worker& worker, int64_t split) {
      const Partition tiles = tiling_.split_into_tiles(splits[split]);
      for (int64_t index = 0; index < tiles.count; ++index) {
        std::optional<double> squared_norm =
            coordinates_ ? compute_squared_norm(worker, tiles[index], tiles[index + 1]) : std::nullopt;
        if (!squared_norm) compute_center_grads(worker, tiles[index], tiles[index + 1]);
        sum_of_squares[split] += squared_norm ? *squared_norm : apply_normalize_backward(worker, tiles[index]);
      }
    });
    for (int64_t split = 0; destination_.sum_of_squares && split < splits.count; ++split) {
      *destination_.sum_of_squares += sum_of_squares[split];
    }
    return has_modified_row_ ? kModifiedWeight : arena_.get_allocated_bytes();
  }

 private:
  static constexpr int64_t kTileCenters = 48;  // a tile's gradients, weights and optimizer state fit in the cache

  struct Worker {
    CenterTile<Formats> centers;
    Matrix grad_cosines;  // the cosines, and then G
    Matrix cosines;       // a copy, for compute_squared_norm
    Matrix center_grads;  // u
    RowAccessor weight, out;
    RowOptimizer optimizer;
    Prefetcher prefetcher;

    Worker(Arena& arena, const Tiling& tiling, const GradientDestination& destination, bool uses_coordinates)
        : centers(arena, tiling),
          grad_cosines(Matrix::allocate_row_major(arena, tiling.get_tile_height(), tiling.get_block_width())),
          cosines(uses_coordinates
                      ? Matrix::allocate_row_major(arena, tiling.get_tile_height(), tiling.get_block_width())
                      : Matrix{}),
          center_grads(Matrix::allocate_row_major(arena, tiling.get_tile_height(), tiling.padded_size)),
          weight(arena, tiling.weight, tiling.embedding_size),
          out(arena, destination.out, tiling.embedding_size),
          optimizer(arena, destination.optimizer_step, tiling.embedding_size),
          prefetcher(arena, tiling.get_tile_height() * (4 * tiling.padded_size + tiling.get_block_width() + 64) *
                                sizeof(float)) {}
  };

  int64_t get_out_row(int64_t center) const {
    return destination_.out_start < 0 ? tiling_.get_weight_row(center)
                                      : center - destination_.out_start * tiling_.num_sub_centers;
  }

  // Gets the cosines of `tile` and one batch block, and queues prefetches for the data that is needed next.
  void read_cosines(Worker& worker, Range tile, int64_t block_index, Range next_tile) const {
    const bool is_last_block = block_index + 1 == tiling_.batch_blocks.count;
    worker.prefetcher.clear();
    for (int64_t i = tile.start * tiling_.num_sub_centers;
         is_last_block && i < tile.get_stop() * tiling_.num_sub_centers; ++i) {
      worker.weight.prefetch(tiling_.get_weight_row(i), worker.prefetcher);
      worker.optimizer.prefetch_state(tiling_.get_weight_row(i), worker.prefetcher);
      worker.out.prefetch(get_out_row(i), worker.prefetcher);
    }
    cosine_gradient_.prefetch(worker.centers, is_last_block ? next_tile : tile,
                              tiling_.batch_blocks[is_last_block ? 0 : block_index + 1], worker.prefetcher);
    cosine_gradient_.get_cosines(worker.centers, tile, tiling_.batch_blocks[block_index], worker.grad_cosines,
                                 worker.prefetcher);
  }

  // Computes u, without center_sum_grad.
  void compute_center_grads(Worker& worker, Range tile, Range next_tile) const {
    for (int64_t block_index = 0; block_index < tiling_.batch_blocks.count; ++block_index) {
      read_cosines(worker, tile, block_index, next_tile);
      cosine_gradient_.compute_gradient(worker.grad_cosines, tile, tiling_.batch_blocks[block_index]);
      x_packed_.accumulate_center_grads(worker.grad_cosines, tiling_.get_padded_height(tile.count),
                                        tiling_.batch_blocks[block_index], worker.center_grads, worker.prefetcher);
    }
  }

  // Backpropagates u through the normalization, and applies or writes the gradient. Returns its sum of squares if the
  // destination requests it, else 0.
  double apply_normalize_backward(Worker& worker, Range tile) const {
    const int64_t center_start = tile.start * tiling_.num_sub_centers, padded_size = tiling_.padded_size;
    const bool applies_update = destination_.optimizer_step.weight.data;
    double sum_of_squares = 0;
    for (int64_t i = 0; i < tile.count * tiling_.num_sub_centers; ++i) {
      const int64_t weight_row = tiling_.get_weight_row(center_start + i);
      float *u = worker.center_grads.get_row(i),
            *values = (applies_update ? worker.optimizer.weight : worker.weight).read_row(weight_row);
      if (center_sum_grad_) add_row(center_sum_grad_, 1, padded_size, u);
      const float norm = compute_norm(values, padded_size), inverse_norm = compute_inverse_norm(norm);
      if (checksums_.is_modified(center_start + i, values, norm)) {
        has_modified_row_ = true;
        continue;
      }
      const float radial = norm < kEpsilon ? 0 : compute_dot(u, values, padded_size) * inverse_norm * inverse_norm;
      const auto gradient = [=](int64_t d, FloatVec w) { return (load(u + d) - w * radial) * inverse_norm; };
      if (applies_update) {
        worker.optimizer.update_row(weight_row, values, gradient);
        continue;
      }
      float* out = destination_.out.data ? worker.out.get_write_buffer(get_out_row(center_start + i)) : u;
      for (int64_t d = 0; d < padded_size; d += kLanes) store(out + d, gradient(d, load(values + d)));
      if (destination_.out.data) worker.out.write_row(get_out_row(center_start + i));
      if (destination_.sum_of_squares) sum_of_squares += compute_dot(out, out, padded_size);
    }
    return sum_of_squares;
  }

  // Computes the gradient's sum of squares with a GEMM of width B instead of D, from
  //
  //   |dL/dw|^2 = (|u|^2 - (sum G c)^2) / |w|^2
  //
  // where |u| is the same in the basis of compute_coordinates. Returns nullopt if cancellation loses too many digits.
  std::optional<double> compute_squared_norm(Worker& worker, Range tile, Range next_tile) const {
    constexpr float kMinTangentFraction = 1.f / 16;
    const Range batch_block = tiling_.batch_blocks[0];
    const int64_t center_start = tile.start * tiling_.num_sub_centers, count = tile.count * tiling_.num_sub_centers;
    read_cosines(worker, tile, 0, next_tile);
    std::copy_n(worker.grad_cosines.data, count * worker.grad_cosines.stride, worker.cosines.data);
    cosine_gradient_.compute_gradient(worker.grad_cosines, tile, batch_block);
    for (int64_t i = 0; i < count; ++i) {
      worker.cosines.get_row(i)[0] =
          compute_dot(worker.grad_cosines.get_row(i), worker.cosines.get_row(i), tiling_.padded_batch_size);
    }
    coordinates_->accumulate_center_grads(worker.grad_cosines, tiling_.get_padded_height(tile.count), batch_block,
                                          worker.center_grads, worker.prefetcher);
    double sum_of_squares = 0;
    for (int64_t i = 0; i < count; ++i) {
      const double total_squared =
          compute_dot(worker.center_grads.get_row(i), worker.center_grads.get_row(i), coordinates_->padded_size);
      const double radial = worker.cosines.get_row(i)[0], tangent_squared = total_squared - radial * radial;
      const float *values = worker.weight.read_row(tiling_.get_weight_row(center_start + i)),
                  norm = compute_norm(values, tiling_.padded_size);
      if (checksums_.is_modified(center_start + i, values, norm)) has_modified_row_ = true;
      if (norm < kEpsilon || (total_squared > 0 && tangent_squared < kMinTangentFraction * total_squared)) {
        return std::nullopt;
      }
      sum_of_squares += clamp_min(tangent_squared, 0.) / norm / norm;
    }
    return sum_of_squares;
  }

  using Format = typename Formats::GradientFormat;
  Arena arena_;
  const Tiling tiling_;
  const GradientDestination& destination_;
  const Range class_range_;
  const CosineGradient<Formats> cosine_gradient_;
  const RowChecksums checksums_;
  mutable std::atomic<bool> has_modified_row_ = false;
  const PackedBatch<Format> x_packed_;
  std::optional<PackedBatch<Format>> coordinates_;
  const float* center_sum_grad_ = nullptr;
};

}  // namespace fastloss
