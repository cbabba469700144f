// The cosines that the forward pass saves, so that the weight gradient needs one GEMM instead of two.
//
// In half precision, cosines are cached in 16-bit fixed point. The forward pass continues with the rounded values, so
// both passes use the same cosines whether they are cached or recomputed.
#pragma once

#include "tile.h"

namespace fastloss {

class CosineCache {
 public:
  CosineCache(const Tiling& tiling, CacheBuffer cache)
      : tiling_(tiling),
        data_(cache.data),
        element_size_(tiling.precision == kFloat32 ? 4 : 2),
        num_cached_classes_(cache.bytes / (element_size_ * tiling.batch_size * tiling.num_sub_centers)) {}

  bool contains(Range tile) const { return tile.get_stop() <= num_cached_classes_; }

  // Rounds a tile's cosines in place, and stores those that fit in the cache.
  void round_and_store(Range tile, Range batch_block, const Matrix& cosines) const {
    for (int64_t i = 0; i < tile.count * tiling_.num_sub_centers; ++i) {
      float* row = cosines.get_row(i);
      char* destination = i < (num_cached_classes_ - tile.start) * tiling_.num_sub_centers
                              ? get_address(tile, i, batch_block)
                              : nullptr;
      if (element_size_ == 4) {
        if (destination) memcpy(destination, row, batch_block.count * element_size_);
        continue;
      }
      for (int64_t j = 0; j < batch_block.count; j += kLanes) {
        const Fixed16::Int16Vec quantized = Fixed16::round_to_dtype(load(row + j));
        store(row + j, Fixed16::quantize_dequantize(load(row + j)));
        if (!destination) continue;
        if (j + kLanes <= batch_block.count) {
          store(destination + j * 2, quantized);
        } else {
          memcpy(destination + j * 2, &quantized, (batch_block.count - j) * 2);
        }
      }
    }
  }

  void read_cosines(Range tile, Range batch_block, const Matrix& cosines) const {
    const int64_t vectorized_count = batch_block.count / kLanes * kLanes;
    for (int64_t i = 0; i < tile.count * tiling_.num_sub_centers; ++i) {
      float* row = cosines.get_row(i);
      const char* source = get_address(tile, i, batch_block);
      if (vectorized_count < batch_block.count) store(row + vectorized_count, FloatVec{});
      if (element_size_ == 4) {
        memcpy(row, source, batch_block.count * element_size_);
        continue;
      }
      for (int64_t j = 0; j < vectorized_count; j += kLanes) {
        store(row + j, Fixed16::convert_to_float(load<Fixed16::Int16Vec>(source + j * 2)));
      }
      for (int64_t j = vectorized_count; j < batch_block.count; ++j) {
        row[j] = load<int16_t>(source + j * 2) * (1 / Fixed16::kScale);
      }
    }
  }

  void prefetch(Range tile, Range batch_block, Prefetcher& prefetcher) const {
    if (!contains(tile)) return;
    for (int64_t i = 0; i < tile.count * tiling_.num_sub_centers; ++i) {
      prefetcher.add_range(get_address(tile, i, batch_block), batch_block.count * element_size_);
    }
  }

 private:
  char* get_address(Range tile, int64_t center, Range batch_block) const {
    return data_ +
           ((tile.start * tiling_.num_sub_centers + center) * tiling_.batch_size + batch_block.start) * element_size_;
  }

  const Tiling& tiling_;
  char* data_;
  int64_t element_size_, num_cached_classes_;
};

}  // namespace fastloss
