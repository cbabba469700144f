// Bounds the cosines of a tile from above with 8-bit integers, at about half the cost of the 16-bit cosines. The top-k
// kernel then computes only the cosines whose bound exceeds their row's threshold. It needs AVX2.
//
// A normalized vector is v = step * q + r, with integer q. By Cauchy-Schwarz, the cosine of two vectors differs from
// the dot product of their quantized values by at most |r_a| + |r_b| + |r_a| |r_b|.
//
// The dot products accumulate in 16 bits, one sum for each half of a word and each segment of kSegmentSize dimensions.
// `step` limits the norm of each such part of q to 181, so the final sums fit. The multiplication needs one unsigned
// input, so the centers store q + 128. The first word of each segment cancels that offset, modulo 2^16.
#pragma once

#include "tile.h"

namespace fastloss {

struct TileEntry {
  int32_t center, row;  // relative to the tile and to the batch block
};

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(FL_VECTOR_BYTES)
constexpr bool kHasPrefilter = true;

struct Fixed8 {
  static constexpr int64_t kSegmentSize = 128, kSegmentWords = 1 + kSegmentSize / 4;
  static FL_INLINE FloatVec broadcast(const float* word) { return Fixed16::broadcast(word); }
  static FL_INLINE FloatVec multiply_add(FloatVec a, FloatVec b, FloatVec sum) {
    const __m256i pair_sums = _mm256_maddubs_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
    return bit_cast<FloatVec>(_mm256_add_epi16(bit_cast<__m256i>(sum), pair_sums));
  }
  static FL_INLINE FloatVec read_accumulator(FloatVec sum) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(bit_cast<__m256i>(sum), _mm256_set1_epi16(1)));
  }
  static int64_t count_words(int64_t padded_size) { return padded_size / 4 + ceil_div(padded_size, kSegmentSize); }
};

struct Quantization {
  float inverse_norm, step, error;  // the error is |r|, or NaN for a vector that is not finite
};

// Normalizes and quantizes a center, or a row of the batch, into Fixed8::count_words words.
template <bool IsCenter>
Quantization quantize_row(const float* values, int64_t padded_size, float* words) {
  constexpr float kMaxValue = IsCenter ? 127 : 64;                     // two products must not saturate 16 bits
  const float max_norm = 181 - std::sqrt(Fixed8::kSegmentSize / 8.f);  // rounding may add the rest
  const float norm = compute_norm(values, padded_size), inverse_norm = compute_inverse_norm(norm) + 0 * norm;
  float max_square = 0, max_sum = 1e-6f;
  FloatVec max_squares = {};
  for (int64_t start = 0; start < padded_size; start += Fixed8::kSegmentSize) {
    FloatVec sums = {};
    for (int64_t d = start; d < std::min(start + Fixed8::kSegmentSize, padded_size); d += kLanes) {
      const FloatVec v = load(values + d) * inverse_norm;
      sums += v * v;
      max_squares = _mm256_max_ps(max_squares, v * v);
    }
    max_sum = std::max({max_sum, sums[0] + sums[1] + sums[4] + sums[5], sums[2] + sums[3] + sums[6] + sums[7]});
  }
  for (int lane = 0; lane < kLanes; ++lane) max_square = std::max(max_square, max_squares[lane]);
  const float step = std::max(std::sqrt(max_sum) / max_norm, std::sqrt(max_square) / kMaxValue);

  const float scale = inverse_norm / step;
  FloatVec squared_errors = {};
  for (int64_t start = 0; start < padded_size; start += Fixed8::kSegmentSize) {
    float* first_word = words++;
    WordVec sums = {};
    for (int64_t d = start; d < std::min(start + Fixed8::kSegmentSize, padded_size); d += kLanes, words += 2) {
      const FloatVec v = load(values + d) * scale;
      const __m256i q = _mm256_cvtps_epi32(v);
      const FloatVec error = v - _mm256_cvtepi32_ps(q);
      squared_errors += error * error;
      sums += bit_cast<WordVec>(q);
      const __m128i q16 = _mm_packs_epi32(_mm256_castsi256_si128(q), _mm256_extracti128_si256(q, 1));
      store(words, _mm_cvtsi128_si64(_mm_packs_epi16(q16, q16) ^ _mm_set1_epi8(IsCenter ? -128 : 0)));
    }
    uint8_t bytes[] = {192, 128, 192, 128};
    for (int i = 0; !IsCenter && i < 4; i += 2) {  // solves 192 x + 128 y = -128 sum for two signed bytes
      const int target = int16_t(-128u * (sums[i] + sums[i + 1] + sums[i + 4] + sums[i + 5])) / 128;
      bytes[i] = 2 * (target / 5);
      bytes[i + 1] = target - 3 * (target / 5);
    }
    memcpy(first_word, bytes, sizeof bytes);
  }
  return {inverse_norm, step, std::sqrt(reduce_sum(squared_errors)) * step + Float32::get_max_error(padded_size)};
}

// The quantized x_normalized, as the right-hand side of the GEMM.
struct QuantizedBatch {
  Matrix words;
  float *steps, *errors;

  QuantizedBatch(Arena& arena, const Tiling& tiling)
      : words(Matrix::allocate_panel_major(arena, Fixed8::count_words(tiling.padded_size), tiling.batch_size)),
        steps(arena.allocate<float>(tiling.padded_batch_size)),
        errors(arena.allocate<float>(tiling.padded_batch_size)) {
    const int64_t num_words = Fixed8::count_words(tiling.padded_size);
    const RowAccessor x(arena, make_contiguous_view(tiling.x_normalized, tiling.embedding_size), tiling.embedding_size);
    float* buffer = arena.allocate<float>(num_words);
    for (int64_t row = 0; row < tiling.padded_batch_size; ++row) {
      const float* values = x.read_row(std::min(row, tiling.batch_size - 1));
      const Quantization quantization = quantize_row<false>(values, tiling.padded_size, buffer);
      steps[row] = quantization.step;
      errors[row] = quantization.error;
      for (int64_t i = 0; i < num_words; ++i) memcpy(words.get_address(i, row), buffer + i, sizeof(float));
    }
  }
};

// One thread's state. Classes must have one center each.
class Prefilter {
 public:
  Prefilter(Arena& arena, const Tiling& tiling, const QuantizedBatch& batch)
      : tiling_(tiling),
        batch_(batch),
        weight_(arena, tiling.weight, tiling.embedding_size),
        num_words_(Fixed8::count_words(tiling.padded_size)),
        centers_(Matrix::allocate_row_major(arena, tiling.get_tile_height(), num_words_)),
        dot_products_(Matrix::allocate_row_major(arena, tiling.get_tile_height(), kPanelWidth)),
        quantizations_(arena.allocate<Quantization>(tiling.get_tile_height())) {}

  // Appends the entries whose cosine may exceed thresholds[row]. Returns null if they do not fit before `out_end`.
  TileEntry* find_entries(Range tile, Range batch_block, const float* thresholds, Prefetcher& prefetcher,
                          TileEntry* out, TileEntry* out_end) const {
    const int64_t height = tiling_.get_padded_height(tile.count);
    for (int64_t i = 0; i < height; ++i) {
      const float* center = weight_.read_row(tiling_.get_weight_row(tile.start + std::min(i, tile.count - 1)));
      quantizations_[i] = quantize_row<true>(center, tiling_.padded_size, centers_.get_row(i));
    }
    for (int64_t panel = 0; panel < batch_block.count; panel += kPanelWidth) {
      const int64_t width = std::min<int64_t>(kPanelWidth, round_up(batch_block.count - panel, kLanes));
      for (int64_t word = 0; word < num_words_; word += Fixed8::kSegmentWords) {
        const Matrix lhs{centers_.data + word, centers_.stride, kPanelWidth};
        const Matrix rhs = batch_.words.get_submatrix(word, batch_block.start + panel);
        const int64_t depth = std::min(Fixed8::kSegmentWords, num_words_ - word);
        run_gemm<Fixed8>({lhs, rhs, dot_products_, height, width, depth, word > 0}, prefetcher);
      }
      for (int32_t row = panel; row < panel + width; row += kLanes) {
        const FloatVec step = load(batch_.steps + batch_block.start + row),
                       error = load(batch_.errors + batch_block.start + row);
        const FloatVec threshold = load(thresholds + row) - error, error_scale = 1 + error;
        const uint32_t valid_lanes = (1u << std::min<int64_t>(kLanes, batch_block.count - row)) - 1;
        for (int32_t i = 0; i < tile.count; ++i) {
          const FloatVec bound = load(dot_products_.get_row(i) + row - panel) * (step * quantizations_[i].step) +
                                 error_scale * quantizations_[i].error;
          uint32_t lanes = _mm256_movemask_ps(_mm256_cmp_ps(bound, threshold, _CMP_NLE_UQ)) & valid_lanes;
          for (; lanes; lanes &= lanes - 1) {
            if (out == out_end) return nullptr;
            *out++ = {i, row + __builtin_ctz(lanes)};
          }
        }
      }
    }
    return out;
  }

  // Of a center of the last tile; NaN if its norm is not finite.
  float get_inverse_norm(int64_t center) const { return quantizations_[center].inverse_norm; }

 private:
  const Tiling& tiling_;
  const QuantizedBatch& batch_;
  RowAccessor weight_;
  int64_t num_words_;
  Matrix centers_, dot_products_;
  Quantization* quantizations_;
};
#else
constexpr bool kHasPrefilter = false;

struct QuantizedBatch {
  QuantizedBatch(Arena&, const Tiling&) {}
};

struct Prefilter {
  Prefilter(Arena&, const Tiling&, const QuantizedBatch&) {}
  TileEntry* find_entries(Range, Range, const float*, Prefetcher&, TileEntry*, TileEntry*) const { return nullptr; }
  float get_inverse_norm(int64_t) const { return 0; }
};
#endif

}  // namespace fastloss
