// The arithmetic of a resize: 22-bit integer weights, and a rounding to bytes after each pass.
//
// Every kernel works on quads: four neighbouring bytes of one channel in one 32-bit word.
#pragma once

#include <cmath>

#include "image.h"

namespace vabs {

constexpr int kWeightBits = 22;
constexpr int32_t kHalfLevel = 1 << (kWeightBits - 1);

struct alignas(16) QuadWeights {
  int32_t tap[4];
};

VABS_SHARED inline Span quads_of(Span pixels) { return {pixels.begin / 4, ceil_div(pixels.end, 4)}; }

// Adds a weighted quad to `sum`. Words is int32_t, or a vector of them.
template <class Words>
VABS_SHARED inline void add_quad(Words& sum, const Words& quad, const QuadWeights& weights) {
  for (int i = 0; i < 4; ++i) sum += (quad >> 8 * i & 255) * weights.tap[i];
}

VABS_SHARED inline uint8_t to_level(int32_t sum) { return clamp((sum + kHalfLevel) >> kWeightBits, 0, 255); }

// The RGB quads of `count` pixels `step` bytes apart. Pixels past the count are not read, and are zero.
VABS_SHARED inline void gather_quads(const uint8_t* pixel, int64_t step, int count, uint32_t quads[3]) {
  quads[0] = quads[1] = quads[2] = 0;
  for (int i = 0; i < 4; ++i) {
    for (int c = 0; c < 3; ++c) quads[c] |= (i < count ? uint32_t{pixel[i * step + c]} : 0) << 8 * i;
  }
}

// One direction of a resize, from `in` pixels to `out`.
class Axis {
 public:
  VABS_SHARED Axis(int in, int out, Filter filter)
      : in_(in), filter_(filter), scale_(double(in) / out), stretch_(greater(scale_, 1.0)) {}

  VABS_SHARED int max_taps() const { return lesser(2 * int(ceil(radius())) + 1, in_); }
  VABS_SHARED int max_quads() const { return ceil_div(max_taps() + 3, 4); }

  // The input pixels that output pixel i reads.
  VABS_SHARED Span window(int i) const {
    return {greater(int(centre(i) - radius() + 0.5), 0), lesser(int(centre(i) + radius() + 0.5), in_)};
  }

  // Calls put(pixel, weight) over window(i). Without `scratch` the filter is evaluated twice.
  template <class Put>
  VABS_SHARED void weigh(int i, double* scratch, Put put) const {
    const Span taps = window(i);
    double total = 0;
    for (int p = taps.begin; p < taps.end; ++p) {
      const double value = response(i, p);
      if (scratch) scratch[p - taps.begin] = value;
      total += value;
    }
    for (int p = taps.begin; p < taps.end; ++p) {
      const double share = (scratch ? scratch[p - taps.begin] : response(i, p)) / total;
      put(p, int32_t(share * (1 << kWeightBits) + (share < 0 ? -0.5 : 0.5)));
    }
  }

 private:
  VABS_SHARED double centre(int i) const { return (i + 0.5) * scale_; }
  VABS_SHARED double radius() const { return (filter_ == Filter::lanczos ? 3 : 2) * stretch_; }

  VABS_SHARED double response(int i, int pixel) const {
    const double t = fabs((pixel - centre(i) + 0.5) * (1 / stretch_));
    if (filter_ == Filter::bicubic) {  // Keys' cubic with a = -1/2.
      return t < 1 ? (1.5 * t - 2.5) * t * t + 1 : t < 2 ? 2 - 0.5 * ((t - 5) * t + 8) * t : 0;
    }
    if (t == 0 || t >= 3) return t == 0;
    // sinc(t) sinc(t / 3) from one sine, as sin 3a = 3 sin a - 4 sin^3 a.
    const double a = t * (3.14159265358979323846 / 3), s = sin(a);
    return s * s * (3 - 4 * s * s) / (3 * a * a);
  }

  int in_;
  Filter filter_;
  double scale_, stretch_;
};

}  // namespace vabs
