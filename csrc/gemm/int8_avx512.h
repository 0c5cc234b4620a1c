// Quantises rotated rows to 8 bits for VNNI, which sums their products in 32 bits.
#pragma once

#include "hadamard.h"

namespace vabs::integer {
namespace {

class Int8Rounder {
 public:
  static constexpr int kBits = 8;
  explicit Int8Rounder(int64_t depth) : rotation_(depth) {}

  // The instruction takes its left operand unsigned, so rows are stored 128 too high.
  VABS_INLINE float store_row(const float* x, int16_t* tile, int row) {
    const float step = rotate(x);
    for (int64_t k = 0; k < rotation_.padded; k += 2 * kRun, tile += kRows * kRun)
      _mm512_storeu_si512(tile + row * kRun, rounded(k, step) ^ _mm512_set1_epi8(-128));
    return step;
  }

  // Returns the step, and the offset that cancels the 128 added to the rows.
  VABS_INLINE std::pair<float, float> store_column(const float* x, int16_t* panel, int column) {
    const float step = rotate(x);
    __m512i sums = _mm512_setzero_si512();
    for (int64_t k = 0; k < rotation_.padded; k += 2 * kRun, panel += kRun * kColumns) {
      const __m512i run = rounded(k, step);
      sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(-128), run);
      scatter_run(run, panel, column);
    }
    // Each operand's rotation scales it by sqrt(block).
    return {step / rotation_.block, -float(_mm512_reduce_add_epi32(sums))};
  }

  void prepare_panel(const int16_t*) const {}

  template <class... Arguments>
  VABS_INLINE void multiply(Arguments... arguments) const {
    integer::multiply<8>(arguments...);
  }

 private:
  // Leaves the rotated row in rotation_, and returns its step.
  VABS_INLINE float rotate(const float* x) {
    const float* row = rotation_.apply(x);
    // As integers, magnitudes keep their order and NaN is the largest, so it stays in the step.
    __m512i peak = _mm512_setzero_si512();
    for (int64_t k = 0; k < rotation_.padded; k += 16)
      peak = _mm512_max_epi32(peak, __m512i(_mm512_abs_ps(_mm512_load_ps(row + k))));
    return std::max(__m512(_mm512_set1_epi32(_mm512_reduce_max_epi32(peak)))[0] / 127, 1e-22f);
  }

  // Packing shuffles the 64 values, but alike for both operands.
  VABS_INLINE __m512i rounded(int64_t k, float step) const {
    __m512i v[4];
    for (int i = 0; i < 4; ++i)
      v[i] = _mm512_cvtps_epi32(_mm512_load_ps(rotation_.result.data + k + 16 * i) * (1.0f / step));
    return _mm512_packs_epi16(_mm512_packs_epi32(v[0], v[1]), _mm512_packs_epi32(v[2], v[3]));
  }

  Rotation rotation_;
};

}  // namespace
}  // namespace vabs::integer
