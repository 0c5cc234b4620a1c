// Rounding and exponentials on 16 lanes, for either instruction set.
#pragma once

namespace vabs::integer {
namespace {

// Rounds a row into runs of kRun values, `run_stride` apart.
VABS_INLINE void round_row(const float* x, int64_t depth, float step, int16_t* out, int64_t run_stride) {
  const Floats scale = splat(1.0f / step);
  for (int64_t k = 0; k < depth; k += kRun, out += run_stride) {
    const bool whole = k + kRun <= depth;
    const Floats low = whole ? load(x + k) : load(first(depth - k), x + k);
    const Floats high = whole ? load(x + k + 16) : load(first(depth - k - 16), x + k + 16);
    store_run(out, low * scale, high * scale);
  }
}

VABS_INLINE float row_step(const float* x, int64_t depth) {
  Floats squares = splat(0.0f), peak = squares;
  for (int64_t k = 0; k < depth; k += 16) {
    const Floats v = load(first(depth - k), x + k);
    squares = fma(v, v, squares);
    peak = max(peak, abs(v));
  }
  return step_for(total(squares), greatest(peak), depth);
}

// Both store functions quantise a row of floats, and return its step.
VABS_INLINE float store_row(const float* x, int64_t depth, int16_t* tile, int row) {
  const float step = row_step(x, depth);
  round_row(x, depth, step, tile + row * kRun, kRows * kRun);
  return step;
}

VABS_INLINE float store_column(const float* x, int64_t depth, int16_t* panel, int column) {
  const float step = row_step(x, depth);
  for (int64_t k = 0; k < depth; k += kRun) {
    int16_t run[kRun];
    round_row(x + k, std::min<int64_t>(kRun, depth - k), step, run, 0);
    scatter_run(run, panel + k * kColumns, column);
  }
  return step;
}

// This has Int8Rounder's interface, but its sums need no offset.
struct Int16Rounder {
  static constexpr int kBits = 16;
  explicit Int16Rounder(int64_t depth) : depth(depth) {}
  VABS_INLINE float store_row(const float* x, int16_t* tile, int row) const {
    return integer::store_row(x, depth, tile, row);
  }
  VABS_INLINE std::pair<float, float> store_column(const float* x, int16_t* panel, int column) const {
    return {integer::store_column(x, depth, panel, column), 0.0f};
  }
  void prepare_panel(const int16_t*) const {}
  template <class... Arguments>
  VABS_INLINE void multiply(Arguments... arguments) const {
    integer::multiply<16>(arguments...);
  }
  const int64_t depth;
};

// Computes 2^x with a relative error of 4e-6. NaN stays NaN. With kIsBounded, x must be in [-125, 127].
template <bool kIsBounded = false>
VABS_INLINE Floats exp2(Floats x) {
  const Floats f = fraction(x);
  Floats p = fma(f, splat(1.3534168e-2f), splat(5.2011464e-2f));
  p = fma(f, p, splat(2.4144275e-1f));
  p = fma(f, p, splat(6.9300383e-1f));
  p = fma(f, p, splat(1.0000026f));
  return kIsBounded ? scaled_normal(p, x) : scaled(p, x);
}

}  // namespace
}  // namespace vabs::integer
