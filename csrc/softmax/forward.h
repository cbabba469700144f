// The forward pass. For each row, with logits z = s H(c) and n the nearest negative, it computes
//
//   lse         log sum exp(z_j), over the negatives j != n
//   logit sum   sum z_j, over the same negatives
//   grad_x      the gradient of each with respect to x_normalized: a weighted sum of the normalized centers
//   bias_grad   sum dH/db, over all negatives
//
// The classes are divided into splits, and a task is one split against one batch block. The splits depend only on the
// shape and are merged in order, so results do not depend on the number of threads.
#pragma once

#include "cache.h"
#include "negative_logits.h"

namespace fastloss {

// The online softmax state of a range of rows, after a subset of the classes.
struct PartialResult {
  float* nearest_cosine;        // of the nearest negative so far, which the sums exclude
  int32_t* nearest_center;      // -1 if there is none yet
  float* offset;                // an upper bound on the logits in the sums
  float* sums[kNumSumKinds];    // of exp(z - offset), and of z
  Matrix grad_x[kNumSumKinds];  // sums of center * dH/dc, with and without exp(z - offset); may be null
  float* bias_grad;
  float* center_sum;

  PartialResult(Arena& arena, const Tiling& tiling, const ForwardResult& result, int64_t rows)
      : nearest_cosine(arena.allocate<float>(rows)),
        nearest_center(arena.allocate<int32_t>(rows)),
        offset(arena.allocate<float>(rows)),
        sums{arena.allocate<float>(rows), arena.allocate<float>(rows)},
        grad_x{},
        bias_grad(arena.allocate<float>(rows)),
        center_sum(result.center_sum ? arena.allocate_filled<float>(tiling.padded_size, 0) : nullptr),
        padded_size_(tiling.padded_size) {
    for (int kind = 0; kind < kNumSumKinds; ++kind) {
      if (result.grad_x[kind]) grad_x[kind] = Matrix::allocate_row_major(arena, rows, padded_size_);
    }
  }

  void clear(Range rows) {
    std::fill_n(nearest_cosine + rows.start, rows.count, -kInfinity);
    std::fill_n(nearest_center + rows.start, rows.count, -1);
    std::fill_n(offset + rows.start, rows.count, -__FLT_MAX__);
    std::fill_n(bias_grad + rows.start, rows.count, 0);
    for (int kind = 0; kind < kNumSumKinds; ++kind) {
      std::fill_n(sums[kind] + rows.start, rows.count, 0);
      if (grad_x[kind].data) std::fill_n(grad_x[kind].get_row(rows.start), rows.count * grad_x[kind].stride, 0.f);
    }
  }

  // If `logit` exceeds the row's offset, raises the offset and rescales the row's sums.
  void raise_offset(int64_t row, float logit) {
    constexpr float kHeadroom = 4;  // makes later rescaling rare
    if (!(logit > offset[row])) return;
    const float scale = exp_nonpositive(offset[row] - (logit + kHeadroom));
    offset[row] = logit + kHeadroom;
    if (sums[kLse][row] == 0) return;
    sums[kLse][row] *= scale;
    if (grad_x[kLse].data) multiply_row(grad_x[kLse].get_row(row), scale, padded_size_, grad_x[kLse].get_row(row));
  }

  void add_to_grad_x(int kind, int64_t row, const float* values, float scale) {
    if (grad_x[kind].data) add_row(values, scale, padded_size_, grad_x[kind].get_row(row));
  }

 private:
  int64_t padded_size_;
};

template <class Formats>
class ForwardKernel {
 public:
  ForwardKernel(const ForwardArgs& args, const ForwardResult& result)
      : tiling_(args, kTileCenters),
        result_(result),
        scale_(args.scale),
        transform_negative_logits_(arena_, tiling_),
        cache_(tiling_, result.cache),
        checksums_(arena_, result.checksums, args.embedding_size),
        label_indices_(tiling_.find_label_indices(arena_)),
        x_packed_(pack_transposed_batch<typename Formats::CosineFormat>(arena_, tiling_)),
        // More splits allow more threads, and fewer splits cost less to merge.
        splits_({0, args.num_sampled_classes},
                4 * int64_t(std::sqrt(double(args.num_sampled_classes * args.num_sub_centers)) / 16)),
        merged_(arena_, tiling_, result, tiling_.padded_batch_size),
        sequencers_(tiling_.padded_batch_size / kLanes) {}

  int64_t run() {
    const int64_t num_blocks = tiling_.batch_blocks.count, num_tasks = splits_.count * num_blocks;
    WorkerPool<Worker> pool(tiling_.get_worker_limits(num_tasks, tiling_.num_sampled_classes), arena_,
                            [&] { return Worker(arena_, tiling_, result_); });
    pool.run_tasks(num_tasks, [&](Worker& worker, int64_t task) {
      process_split(worker, splits_[task / num_blocks], tiling_.batch_blocks[task % num_blocks]);
      merge_split(worker, task / num_blocks, tiling_.batch_blocks[task % num_blocks]);
    });
    if (result_.center_sum) std::copy_n(merged_.center_sum, tiling_.embedding_size, result_.center_sum);
    return arena_.get_allocated_bytes();
  }

 private:
  static constexpr int64_t kTileCenters = 96;  // the reduction length of the grad_x GEMM

  struct Worker {
    CenterTile<Formats> centers;
    Matrix cosines;
    Matrix coefficients[kNumSumKinds];  // of the centers in each grad_x; [kLse] aliases `cosines`
    FloatVec* class_cosines;            // [classes_per_tile], for kLanes rows
    PartialResult partial;
    RowAccessor weight, x_normalized, grad_x[kNumSumKinds];
    Prefetcher prefetcher;

    Worker(Arena& arena, const Tiling& tiling, const ForwardResult& result)
        : centers(arena, tiling, result.grad_x[kLse] || result.grad_x[kLogitSum]),
          cosines(Matrix::allocate_row_major(arena, tiling.get_tile_height(), tiling.get_block_width())),
          coefficients{cosines, result.grad_x[kLogitSum] ? Matrix::allocate_row_major(arena, tiling.get_tile_height(),
                                                                                      tiling.get_block_width())
                                                         : Matrix{}},
          class_cosines(arena.allocate<FloatVec>(tiling.classes_per_tile)),
          partial(arena, tiling, result, tiling.get_block_width()),
          weight(arena, tiling.weight, tiling.embedding_size),
          x_normalized(arena, make_contiguous_view(tiling.x_normalized, tiling.embedding_size), tiling.embedding_size),
          grad_x{{arena, make_contiguous_view(result.grad_x[0], tiling.embedding_size), tiling.embedding_size},
                 {arena, make_contiguous_view(result.grad_x[1], tiling.embedding_size), tiling.embedding_size}},
          prefetcher(arena,
                     tiling.get_tile_height() * (tiling.padded_size + tiling.get_block_width() + 32) * sizeof(float)) {}
  };

  void process_split(Worker& worker, Range split, Range batch_block) const {
    PartialResult& partial = worker.partial;
    partial.clear({0, round_up(batch_block.count, kLanes)});
    float* center_sum = batch_block.start == 0 ? partial.center_sum : nullptr;
    if (center_sum) std::fill_n(center_sum, tiling_.padded_size, 0);
    const Partition tiles = tiling_.split_into_tiles(split);
    for (int64_t index = 0; index < tiles.count; ++index) {
      const Range tile = tiles[index];
      worker.centers.load_centers(tile, center_sum, batch_block.start == 0 ? &checksums_ : nullptr);
      worker.prefetcher.clear();
      cache_.prefetch(tile, batch_block, worker.prefetcher);
      worker.centers.prefetch(tiles[index + 1], worker.prefetcher);
      worker.centers.compute_cosines(x_packed_, batch_block, worker.cosines, worker.prefetcher);
      cache_.round_and_store(tile, batch_block, worker.cosines);
      for (int64_t row = 0; row < batch_block.count; row += kLanes) {
        mask_label_and_nearest(worker, tile, row, batch_block.start + row);
        if (result_.sums[kLogitSum]) accumulate_logits(worker, tile, row, batch_block.start + row);
        if (result_.sums[kLse]) accumulate_exponentials(worker, tile, row, batch_block.start + row);
      }
      for (int kind = 0; kind < kNumSumKinds; ++kind) {
        if (!result_.grad_x[kind]) continue;
        const Matrix& coefficients = worker.coefficients[kind];
        if (tile.count * tiling_.num_sub_centers % 2) {
          std::fill_n(coefficients.get_row(tile.count * tiling_.num_sub_centers), tiling_.get_block_width(), 0);
        }
        worker.centers.accumulate_grad_x(coefficients, batch_block.count, partial.grad_x[kind], worker.prefetcher);
      }
    }
  }

  // The next three functions process kLanes rows, starting at `row` of the block, which is `batch_row` of the batch.

  // Fills class_cosines, with -inf for the label and for the nearest negative so far.
  void mask_label_and_nearest(Worker& worker, Range tile, int64_t row, int64_t batch_row) const {
    const int64_t num_sub_centers = tiling_.num_sub_centers, stride = worker.cosines.stride;
    const float* cosines = worker.cosines.data + row;
    FloatVec* class_cosines = worker.class_cosines;
    const IntVec label = load<IntVec>(label_indices_ + batch_row) - int32_t(tile.start);
    FloatVec max_cosine = load(worker.partial.nearest_cosine + row);
    IntVec nearest = splat<IntVec>(-1), index{};
    for (int64_t i = 0; i < tile.count; ++i, index += 1) {
      FloatVec cosine = compute_class_cosine(cosines + i * num_sub_centers * stride, stride, num_sub_centers);
      class_cosines[i] = cosine = index == label ? splat<FloatVec>(-kInfinity) : cosine;
      nearest = cosine > max_cosine ? index : nearest;
      max_cosine = cosine > max_cosine ? cosine : max_cosine;
    }
    if (!any_of(nearest >= 0)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (nearest[lane] < 0) continue;
      class_cosines[nearest[lane]][lane] = -kInfinity;
      int64_t center = nearest[lane] * num_sub_centers;
      while (cosines[center * stride + lane] != max_cosine[lane]) ++center;
      update_nearest(worker, worker.partial, row + lane, batch_row + lane, max_cosine[lane],
                     tile.start * num_sub_centers + center);
    }
  }

  void accumulate_logits(Worker& worker, Range tile, int64_t row, int64_t batch_row) const {
    const int64_t num_sub_centers = tiling_.num_sub_centers, stride = worker.cosines.stride;
    const NegativeLogitTransform transform_negative_logits = transform_negative_logits_;
    FloatVec sum{}, bias_grad{};
    for (int64_t i = 0; i < tile.count; ++i) {
      const FloatVec cosine = worker.class_cosines[i];
      const Logit<FloatVec> logit = transform_negative_logits(cosine, batch_row);
      const auto is_masked = cosine == -kInfinity;
      sum += is_masked ? FloatVec{} : logit.value;
      bias_grad += is_masked ? FloatVec{} : logit.bias_derivative;
      if (!result_.grad_x[kLogitSum]) continue;
      const int64_t offset = i * num_sub_centers * stride + row;
      scatter_to_argmax(worker.cosines.data + offset, worker.coefficients[kLogitSum].data + offset, stride,
                        num_sub_centers, cosine, is_masked ? FloatVec{} : logit.derivative);
    }
    float* sums = worker.partial.sums[kLogitSum] + row;
    store(sums, load(sums) + sum * scale_);
    store(worker.partial.bias_grad + row, load(worker.partial.bias_grad + row) + bias_grad);
  }

  void accumulate_exponentials(Worker& worker, Range tile, int64_t row, int64_t batch_row) const {
    const int64_t num_sub_centers = tiling_.num_sub_centers, stride = worker.cosines.stride;
    const NegativeLogitTransform transform = transform_negative_logits_;
    const FloatVec* class_cosines = worker.class_cosines;
    const float scale = scale_;
    PartialResult& partial = worker.partial;
    FloatVec max_logit = splat<FloatVec>(-kInfinity);
    for (int64_t i = 0; i < tile.count; ++i) {
      max_logit = clamp_min(max_logit, transform.apply_for_softmax(class_cosines[i], batch_row).value);
    }
    for (int lane = 0; lane < kLanes; ++lane) partial.raise_offset(row + lane, max_logit[lane] * scale);

    const FloatVec offset = load(partial.offset + row);
    float* cosines = result_.grad_x[kLse] ? worker.cosines.data + row : nullptr;
    FloatVec sum{};
    for (int64_t i = 0; i < tile.count; ++i) {
      const Logit<FloatVec> logit = transform.apply_for_softmax(class_cosines[i], batch_row);
      const FloatVec exp_logit = exp_nonpositive(logit.value * scale - offset);
      sum += exp_logit;
      if (!cosines) continue;
      float* class_ptr = cosines + i * num_sub_centers * stride;
      scatter_to_argmax(class_ptr, class_ptr, stride, num_sub_centers, class_cosines[i], exp_logit * logit.derivative);
    }
    float* sums = partial.sums[kLse] + row;
    store(sums, load(sums) + sum);
  }

  // Compares a candidate with the row's nearest negative so far. The nearer one is kept, and the other is added to the
  // sums. On a tie the earlier class is kept.
  __attribute__((noinline)) void update_nearest(Worker& worker, PartialResult& partial, int64_t row, int64_t batch_row,
                                                float cosine, int32_t center) const {
    if (cosine > partial.nearest_cosine[row]) {
      std::swap(cosine, partial.nearest_cosine[row]);
      std::swap(center, partial.nearest_center[row]);
    }
    if (center < 0) return;
    const Logit<float> logit = transform_negative_logits_(cosine, batch_row);
    partial.raise_offset(row, logit.value * scale_);
    const float exp_logit = exp_nonpositive(logit.value * scale_ - partial.offset[row]);
    partial.sums[kLse][row] += exp_logit;
    partial.sums[kLogitSum][row] += logit.value * scale_;
    partial.bias_grad[row] += logit.bias_derivative;
    if (!result_.grad_x[kLse] && !result_.grad_x[kLogitSum]) return;
    const float* values = worker.weight.read_row(tiling_.get_weight_row(center));
    const float center_scale = logit.derivative * compute_inverse_norm(compute_norm(values, tiling_.padded_size));
    partial.add_to_grad_x(kLse, row, values, center_scale * exp_logit);
    partial.add_to_grad_x(kLogitSum, row, values, center_scale);
  }

  // Every kLanes rows have their own sequencer, so that the merges of consecutive splits are pipelined.
  void merge_split(Worker& worker, int64_t split, Range batch_block) {
    const PartialResult& partial = worker.partial;
    for (int64_t row_start = batch_block.start; row_start < batch_block.get_stop(); row_start += kLanes) {
      Sequencer& sequencer = sequencers_[row_start / kLanes];
      sequencer.wait_for_ticket(split);
      if (split == 0) merged_.clear({row_start, kLanes});
      if (row_start == 0 && partial.center_sum) add_row(partial.center_sum, 1, tiling_.padded_size, merged_.center_sum);
      for (int64_t row = row_start; row < std::min(row_start + kLanes, batch_block.get_stop()); ++row) {
        const int64_t block_row = row - batch_block.start;
        merged_.raise_offset(row, partial.offset[block_row]);
        const float scales[kNumSumKinds] = {exp_nonpositive(partial.offset[block_row] - merged_.offset[row]), 1};
        for (int kind = 0; kind < kNumSumKinds; ++kind) {
          merged_.sums[kind][row] += partial.sums[kind][block_row] * scales[kind];
          if (result_.grad_x[kind]) {
            merged_.add_to_grad_x(kind, row, partial.grad_x[kind].get_row(block_row), scales[kind]);
          }
        }
        merged_.bias_grad[row] += partial.bias_grad[block_row];
        update_nearest(worker, merged_, row, row, partial.nearest_cosine[block_row], partial.nearest_center[block_row]);
        if (split == splits_.count - 1) store_row_result(worker, row);
      }
      sequencer.advance_ticket();
    }
  }

  void store_row_result(Worker& worker, int64_t row) const {
    const float exp_sum = merged_.sums[kLse][row], logit_sum = merged_.sums[kLogitSum][row];
    const float sums[kNumSumKinds] = {float(std::log(double(exp_sum)) + merged_.offset[row]), logit_sum};
    const float scales[kNumSumKinds] = {exp_sum == 0 ? 0 : scale_ / exp_sum, scale_};
    for (int kind = 0; kind < kNumSumKinds; ++kind) {
      if (result_.sums[kind]) result_.sums[kind][row] = sums[kind];
      if (!result_.grad_x[kind]) continue;
      multiply_row(merged_.grad_x[kind].get_row(row), scales[kind], tiling_.padded_size,
                   worker.grad_x[kind].get_write_buffer(row));
      worker.grad_x[kind].write_row(row);
    }
    // Recompute the nearest negative's cosine in float32, and propagate a NaN from any class to it.
    result_.nearest_center[row] =
        merged_.nearest_center[row] < 0 ? -1 : tiling_.get_weight_row(merged_.nearest_center[row]);
    float cosine = -kInfinity;
    if (result_.nearest_center[row] >= 0) {
      cosine = compute_cosine(worker.x_normalized.read_row(row), worker.weight.read_row(result_.nearest_center[row]),
                              tiling_.padded_size);
    }
    result_.nearest_cosine[row] = cosine + 0 * (exp_sum + logit_sum);
    if (!result_.bias_grad) return;
    const float nearest_term = cosine == -kInfinity ? 0 : transform_negative_logits_(cosine, row).bias_derivative;
    result_.bias_grad[row] = merged_.bias_grad[row] + nearest_term;
  }

  Arena arena_;
  const Tiling tiling_;
  const ForwardResult& result_;
  const float scale_;
  const NegativeLogitTransform transform_negative_logits_;
  const CosineCache cache_;
  const RowChecksums checksums_;
  const int32_t* label_indices_;
  const Matrix x_packed_;
  const Partition splits_;
  PartialResult merged_;
  std::vector<Sequencer> sequencers_;
};

}  // namespace fastloss
