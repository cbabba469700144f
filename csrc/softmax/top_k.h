// Finds each row's top k classes by float32 cosine. Ties go to the lower class index.
//
// A faster format may screen the classes first. If its error is at most e, a class that is more than 2e below k others
// cannot be in the top k. Only the remaining classes get float32 cosines, so results depend on neither the screening
// nor the number of threads. Once the thresholds are high, prefilter.h replaces that screening where it is cheaper.
#pragma once

#include <functional>
#include <optional>

#include "prefilter.h"

namespace fastloss {

// Encodes a cosine and a class index as one integer sort key, which is larger for a nearer class. NaN ranks highest.
struct Candidate {
  static uint64_t encode(float cosine, int64_t class_index) {
    const uint32_t bits = cosine == cosine ? bit_cast<uint32_t>(cosine + 0.f) : 0x7fc00000u;
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(class_index);
  }
  static float get_cosine(uint64_t candidate) {
    const uint32_t bits = candidate >> 32;
    return bit_cast<float>(bits >> 31 ? bits ^ 1u << 31 : ~bits);
  }
  static int64_t get_class_index(uint64_t candidate) { return ~uint32_t(candidate); }
};

template <class Formats>
class TopKKernel {
 public:
  TopKKernel(const ForwardArgs& args, const TopKResult& out)
      : capacity_(2 * out.k + 16),
        tiling_(args, kTileCenters, std::clamp<int64_t>(kMaxCandidates / capacity_, 1, kMaxBlockSize)),
        out_(out),
        tolerance_(kScreening ? 2 * Formats::CosineFormat::get_max_error(args.embedding_size) : 0),
        x_packed_(pack_transposed_batch<typename Formats::CosineFormat>(arena_, tiling_)) {
    if (kHasPrefilter && kScreening && args.num_sub_centers == 1 && args.batch_size >= kMinPrefilterBatchSize &&
        args.num_sampled_classes > kMinPrefilterClassesPerResult * out.k)
      x_quantized_.emplace(arena_, tiling_);
  }

  int64_t run() {
    const int64_t num_classes = tiling_.num_sampled_classes;
    WorkerPool<Worker> pool(tiling_.get_worker_limits(split_classes({0, num_classes}).count, num_classes), arena_,
                            [&] { return Worker(arena_, tiling_, capacity_, x_quantized_); });
    for (int64_t index = 0; index < tiling_.batch_blocks.count; ++index) {
      const Range batch_block = tiling_.batch_blocks[index];
      for (Worker& worker : pool.workers) worker.reset_lists(batch_block);
      // The workers merge their lists after each round, which raises all their thresholds.
      int64_t start = 0, stop = x_quantized_ ? kMinPrefilterClassesPerResult * out_.k : num_classes;
      for (; start < num_classes; start = stop, stop += stop / 4) {
        const Partition splits = split_classes({start, std::min(stop, num_classes) - start});
        pool.run_tasks(splits.count, [&](Worker& worker, int64_t split) {
          if (tiling_.batch_size == 1) return search_split_for_one_row(worker, splits[split]);
          search_split(worker, splits[split], batch_block, start > 0);
        });
        pool.run_tasks(batch_block.count, [&](Worker& worker, int64_t row) {
          merge_lists(worker, pool.workers, row);
          if (stop >= num_classes) store_row_result(worker, pool.workers[0].lists[row]);
        });
      }
    }
    return arena_.get_allocated_bytes();
  }

 private:
  static constexpr int64_t kTileCenters = 48, kMaxCandidates = 1 << 17;
  static constexpr int64_t kMaxBlockSize = 1024;  // the centers are normalized and packed once for each batch block
  static constexpr int64_t kMinPrefilterBatchSize = 64, kMinPrefilterClassesPerResult = 512;
  static constexpr int64_t kMaxEntryDivisor = 32;  // the prefilter is faster if it keeps at most 1/32 of a tile
  static constexpr bool kScreening = Formats::CosineFormat::kValuesPerWord > 1;

  // A superset of a row's top k classes so far.
  struct CandidateList {
    int64_t row;  // the index in the batch
    uint64_t *begin, *end;
    float* threshold;  // a new candidate's cosine must exceed it
  };

  struct Worker {
    CenterTile<Formats> centers;
    Matrix cosines;
    RowAccessor weight, x_normalized;
    Prefetcher prefetcher;
    float* thresholds;
    CandidateList* lists;
    std::optional<Prefilter> prefilter;
    TileEntry* entries = nullptr;
    int64_t backoff = 0, tiles_to_skip = 0;  // of the prefilter, after it has kept too many entries

    Worker(Arena& arena, const Tiling& tiling, int64_t capacity, const std::optional<QuantizedBatch>& x_quantized)
        : centers(arena, tiling),
          cosines(Matrix::allocate_row_major(arena, tiling.get_tile_height(), tiling.get_block_width())),
          weight(arena, tiling.weight, tiling.embedding_size),
          x_normalized(arena, make_contiguous_view(tiling.x_normalized, tiling.embedding_size), tiling.embedding_size),
          prefetcher(arena, tiling.get_tile_height() * (tiling.padded_size + 16) * sizeof(float)),
          thresholds(arena.allocate_filled(tiling.get_block_width(), kInfinity)),
          lists(arena.allocate<CandidateList>(tiling.get_block_width())) {
      const int64_t num_rows = std::min(tiling.get_block_width(), tiling.batch_size);
      uint64_t* candidates = arena.allocate<uint64_t>(num_rows * capacity);
      for (int64_t row = 0; row < num_rows; ++row) {
        lists[row] = {0, candidates + row * capacity, nullptr, thresholds + row};
      }
      if (!x_quantized) return;
      prefilter.emplace(arena, tiling, *x_quantized);
      entries = arena.allocate<TileEntry>(tiling.get_tile_height() * num_rows / kMaxEntryDivisor);
    }

    void reset_lists(Range batch_block) {
      backoff = tiles_to_skip = 0;
      for (int64_t row = 0; row < batch_block.count; ++row) {
        lists[row].row = batch_block.start + row;
        lists[row].end = lists[row].begin;
        thresholds[row] = -kInfinity;
      }
    }
  };

  Partition split_classes(Range classes) const { return {classes, 8 * tiling_.num_threads, tiling_.classes_per_tile}; }

  void search_split(Worker& worker, Range split, Range batch_block, bool use_prefilter) const {
    const int64_t num_sub_centers = tiling_.num_sub_centers;
    const Partition tiles = tiling_.split_into_tiles(split);
    for (int64_t index = 0; index < tiles.count; ++index) {
      const Range tile = tiles[index];
      worker.prefetcher.clear();
      worker.centers.prefetch(tiles[index + 1], worker.prefetcher);
      if (use_prefilter && try_prefilter(worker, tile, batch_block)) continue;
      worker.centers.load_centers(tile);
      worker.centers.compute_cosines(x_packed_, batch_block, worker.cosines, worker.prefetcher);
      for (int64_t row = 0; row < batch_block.count; row += kLanes) {
        const int64_t num_lanes = std::min<int64_t>(kLanes, batch_block.count - row);
        if (num_sub_centers == 1 && !has_candidates(worker, row, tile.count)) continue;
        for (int64_t i = 0; i < tile.count; ++i) {
          const float* class_ptr = worker.cosines.get_row(i * num_sub_centers) + row;
          const FloatVec cosine = compute_class_cosine(class_ptr, worker.cosines.stride, num_sub_centers);
          const IntVec exceeds_threshold = ~(cosine <= load(worker.thresholds + row));
          for (uint32_t remaining = to_bitmask(exceeds_threshold) & ((1u << num_lanes) - 1); remaining;
               remaining &= remaining - 1) {
            const int lane = __builtin_ctz(remaining);
            add_candidate(worker, worker.lists[row + lane], Candidate::encode(cosine[lane], tile.start + i));
          }
        }
      }
    }
  }

  // Returns whether the prefilter has searched the tile.
  bool try_prefilter(Worker& worker, Range tile, Range batch_block) const {
    if (worker.tiles_to_skip-- > 0) return false;
    const TileEntry* end =
        worker.prefilter->find_entries(tile, batch_block, worker.thresholds, worker.prefetcher, worker.entries,
                                       worker.entries + tile.count * batch_block.count / kMaxEntryDivisor);
    worker.tiles_to_skip = worker.backoff = end ? 0 : 2 * worker.backoff + 1;
    for (const TileEntry* entry = worker.entries; end && entry < end; ++entry) {
      CandidateList& list = worker.lists[entry->row];
      const int64_t class_index = tile.start + entry->center;
      const float* center = worker.weight.read_row(tiling_.get_weight_row(class_index));
      const float cosine = compute_dot(worker.x_normalized.read_row(list.row), center, tiling_.padded_size) *
                           worker.prefilter->get_inverse_norm(entry->center);
      if (!(cosine <= *list.threshold)) add_candidate(worker, list, Candidate::encode(cosine, class_index));
    }
    return end;
  }

  // Whether any of the kLanes rows from `row` has a cosine above its threshold. After the first tiles, few do.
  static FL_INLINE bool has_candidates(const Worker& worker, int64_t row, int64_t num_centers) {
    const FloatVec threshold = load(worker.thresholds + row);
    IntVec is_below = ~IntVec{};
#pragma GCC unroll 4
    for (int64_t i = 0; i < num_centers; ++i) is_below &= load(worker.cosines.get_row(i) + row) <= threshold;
    return to_bitmask(~is_below);
  }

  // For a batch of one row, packing the centers would cost more than their float32 dot products.
  void search_split_for_one_row(Worker& worker, Range split) const {
    const float* x_normalized = worker.x_normalized.read_row(0);
    CandidateList& list = worker.lists[0];
    for (int64_t class_index = split.start; class_index < split.get_stop(); ++class_index) {
      worker.prefetcher.clear();
      worker.centers.prefetch({class_index + 1, class_index + 1 < split.get_stop()}, worker.prefetcher);
      std::for_each(worker.prefetcher.next, worker.prefetcher.end, [](const char* line) { __builtin_prefetch(line); });
      const float cosine = compute_exact_cosine(worker, x_normalized, class_index);
      if (!(cosine <= *list.threshold)) add_candidate(worker, list, Candidate::encode(cosine, class_index));
    }
  }

  // Returns NaN if the norm of a center is not finite, as the tiles do.
  float compute_exact_cosine(Worker& worker, const float* x_normalized, int64_t class_index) const {
    float max_cosine = -kInfinity;
    for (int64_t center = class_index * tiling_.num_sub_centers; center < (class_index + 1) * tiling_.num_sub_centers;
         ++center) {
      const float* values = worker.weight.read_row(tiling_.get_weight_row(center));
      const float norm = compute_norm(values, tiling_.padded_size);
      const float cosine =
          compute_dot(x_normalized, values, tiling_.padded_size) * compute_inverse_norm(norm) + 0 * norm;
      if (cosine > max_cosine || cosine != cosine) max_cosine = cosine;
    }
    return max_cosine;
  }

  static FL_INLINE uint32_t to_bitmask(IntVec mask) {
    return reduce_sum(mask & (1 << make_lane_indices<IntVec>(LaneSequence<IntVec>{})));
  }

  void add_candidate(Worker& worker, CandidateList& list, uint64_t candidate) const {
    *list.end++ = candidate;
    if (list.end - list.begin < capacity_) return;
    prune_candidates(list, tolerance_);
    if (list.end - list.begin > (out_.k + capacity_) / 2)
      select_exact_top_k(worker, list);  // too many candidates are within the tolerance
  }

  // Drops the candidates that are more than `tolerance` below the k-th.
  void prune_candidates(CandidateList& list, float tolerance) const {
    uint64_t* kth = list.begin + out_.k - 1;
    std::nth_element(list.begin, kth, list.end, std::greater<>());
    const float cosine = Candidate::get_cosine(*kth);
    const uint64_t min_candidate = tolerance ? Candidate::encode(cosine - tolerance, UINT32_MAX) : *kth;
    list.end = std::partition(kth + 1, list.end, [&](uint64_t candidate) { return candidate >= min_candidate; });
    *list.threshold = cosine - tolerance_;
  }

  // Reduces the list to exactly the top k, with their float32 cosines.
  void select_exact_top_k(Worker& worker, CandidateList& list) const {
    const float* x_normalized = worker.x_normalized.read_row(list.row);
    for (uint64_t* candidate = list.begin; kScreening && candidate < list.end; ++candidate) {
      const int64_t class_index = Candidate::get_class_index(*candidate);
      *candidate = Candidate::encode(compute_exact_cosine(worker, x_normalized, class_index), class_index);
    }
    prune_candidates(list, 0);
  }

  // Moves every worker's candidates to the first worker, and gives all of them the resulting threshold.
  void merge_lists(Worker& worker, std::vector<Worker>& workers, int64_t row) const {
    CandidateList& list = workers[0].lists[row];
    for (size_t other = 1; other < workers.size(); ++other) {
      CandidateList& other_list = workers[other].lists[row];
      std::for_each(other_list.begin, other_list.end,
                    [&](uint64_t candidate) { add_candidate(worker, list, candidate); });
      other_list.end = other_list.begin;
    }
    prune_candidates(list, tolerance_);
    for (Worker& other : workers) other.thresholds[row] = *list.threshold;
  }

  void store_row_result(Worker& worker, CandidateList& list) const {
    select_exact_top_k(worker, list);
    std::sort(list.begin, list.end, std::greater<>());
    for (int64_t i = 0; i < out_.k; ++i) {
      out_.cosines[list.row * out_.k + i] = Candidate::get_cosine(list.begin[i]);
      out_.classes[list.row * out_.k + i] =
          tiling_.get_local_class(Candidate::get_class_index(list.begin[i])) + tiling_.class_start;
    }
  }

  Arena arena_;
  const int64_t capacity_;  // of a CandidateList
  const Tiling tiling_;
  const TopKResult& out_;
  const float tolerance_;
  const Matrix x_packed_;
  std::optional<QuantizedBatch> x_quantized_;
};

}  // namespace fastloss
