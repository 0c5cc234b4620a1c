// Quantises rotated rows to 8 bits for AVX2, which sums their products in 16 bits.
//
// vpmaddubsw multiplies unsigned by signed bytes, and adds adjacent products with saturation. Every 32 values
// are summed in two 16-bit lanes of 16 products each, which are then widened. The sums are exact:
// - Adjacent values of a column add up to at most 128 in magnitude, so 255 times them cannot saturate.
// - A lane's values have a Euclidean length of at most 204 in a row and 160 in a column, so by
//   Cauchy-Schwarz their sum fits int16.
// - Rows are stored 128 too high. Each lane starts from the value that cancels this modulo 2^16.
#pragma once

#include "hadamard.h"

namespace vabs::integer {
namespace {

class Int8Rounder {
 public:
  static constexpr int kBits = 8;
  explicit Int8Rounder(int64_t depth) : rotation_(depth), initial_sums_(2 * rotation_.padded) {}

  VABS_INLINE float store_row(const float* x, int16_t* tile, int row) {
    const float step = rotate<false>(x);
    const __m256 scale = _mm256_set1_ps(1.0f / step);
    const float *values = rotation_.result.data, *end = values + rotation_.padded;
    for (tile += row * kRun; values < end; values += 2 * kRun, tile += kRows * kRun)
      for (int half = 0; half < 2; ++half)
        store_shorts(tile + 16 * half, round_bytes(values + 32 * half, scale) ^ _mm256_set1_epi8(-128));
    return step;
  }

  VABS_INLINE std::pair<float, float> store_column(const float* x, int16_t* panel, int column) {
    const float step = rotate<true>(x);
    const __m256 scale = _mm256_set1_ps(1.0f / step);
    for (int64_t k = 0; k < rotation_.padded; k += 2 * kRun, panel += kRun * kColumns) {
      int16_t run[kRun];
      for (int half = 0; half < 2; ++half)
        store_shorts(run + 16 * half, round_bytes(rotation_.result.data + k + 32 * half, scale));
      scatter_run(run, panel, column);
    }
    // Each operand's rotation scales it by sqrt(block).
    return {step / rotation_.block, 0.0f};
  }

  // Computes the lanes' initial values, which are -128 times the sums of their columns' values.
  VABS_INLINE void prepare_panel(const int16_t* panel) {
    const __m256i* columns = reinterpret_cast<const __m256i*>(panel);
    for (int64_t k = 0; k < rotation_.padded; k += 32) {
      __m256i sums[4] = {};
      for (int pair = 0; pair < 8; ++pair)
        for (__m256i& sum : sums)
          sum = _mm256_sub_epi16(sum, _mm256_maddubs_epi16(_mm256_set1_epi8(-128), _mm256_loadu_si256(columns++)));
      for (int i = 0; i < 4; ++i) store_shorts(initial_sums_.data + 2 * k + 16 * i, sums[i]);
    }
  }

  // Multiplies by the panel that was prepared last.
  template <class... Arguments>
  VABS_INLINE void multiply(Arguments... arguments) const {
    integer::multiply<8>(arguments..., initial_sums_.data);
  }

 private:
  // Leaves the rotated row in rotation_, and returns the smallest step that meets the bounds above.
  template <bool kIsColumn>
  VABS_INLINE float rotate(const float* x) {
    const float* row = rotation_.apply(x);
    __m256 peak{}, max_squares{};
    for (const float* end = row + rotation_.padded; row < end; row += 32) {
      __m256 squares{}, run_peak{};
      for (int i = 0; i < 32; i += 16) {
        const Floats v = load(row + i), magnitudes = abs(v);
        squares += _mm256_fmadd_ps(v.a, v.a, v.b * v.b);
        run_peak = max_magnitude(run_peak, max_magnitude(magnitudes.a, magnitudes.b));
        if constexpr (kIsColumn) {
          const __m256 pairs = _mm256_hadd_ps(v.a, v.b);
          run_peak = max_magnitude(run_peak, abs({pairs, pairs}).a);
        }
      }
      // Of every four values, the first two go to one lane and the last two to the other.
      squares += _mm256_permute2f128_ps(squares, squares, 1);
      max_squares = max_magnitude(max_squares, squares + _mm256_permute_ps(squares, 0xb1));
      peak = max_magnitude(peak, run_peak);
    }
    peak = max_magnitude(peak, _mm256_permute2f128_ps(peak, peak, 1));
    peak = max_magnitude(peak, _mm256_permute_ps(peak, 0x4e));
    peak = max_magnitude(peak, _mm256_permute_ps(peak, 0xb1));
    const float length = std::sqrt(std::max(max_squares[0], max_squares[2]));
    // Rounding adds up to 2 to a lane's length, and up to 1 to a pair's sum.
    return std::max(std::max(peak[0] / 127, length / (kIsColumn ? 158 : 202)), 1e-22f);
  }

  // As integers, magnitudes keep their order and NaN is the largest, so it stays in the step.
  VABS_INLINE static __m256 max_magnitude(__m256 x, __m256 y) {
    return __m256(_mm256_max_epu32(__m256i(x), __m256i(y)));
  }

  // Packing shuffles the 32 values in groups of four, but alike for both operands.
  VABS_INLINE static __m256i round_bytes(const float* x, __m256 scale) {
    __m256i v[4];
    for (int i = 0; i < 4; ++i) v[i] = _mm256_cvtps_epi32(_mm256_load_ps(x + 8 * i) * scale);
    return _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
  }

  Rotation rotation_;
  Scratch<int16_t> initial_sums_;  // [padded / 32][kColumns][2]
};

}  // namespace
}  // namespace vabs::integer
