// The rotation that allows quantisation to 8 bits with no calibration.
//
// A transformer's activations have a few channels far larger than the rest, which would leave the others
// only a bit or two. So both operands are first rotated by the same orthogonal matrix: random signs and
// then a Hadamard transform. That spreads each channel over many, and changes no dot product.
#pragma once

#include "integer.h"

namespace vabs::integer {
namespace {

struct Rotation {
  explicit Rotation(int64_t depth)
      : depth(depth),
        padded(round_up(depth, 2 * kRun)),
        block(std::min<int64_t>(1024, padded & -padded)),
        result(padded) {}

  // Writes `padded` values to `result`, and returns it. The row's length is multiplied by sqrt(block).
  VABS_INLINE const float* apply(const float* x) {
    float* row = result.data;
    uint64_t signs = 1;
    for (int64_t k = 0; k < padded; k += 64) {
      // Without pseudo-random signs, the transform would turn a row's mean into one spike.
      signs = signs * 6364136223846793005u + 1442695040888963407u;
      Floats v[4];
      for (int i = 0; i < 4; ++i)
        v[i] = hadamard_lanes(flip_signs(load(first(depth - k - 16 * i), x + k + 16 * i), signs >> 16 * i));
      store_hadamard(v, row + k, 16);
    }
    int64_t gap = 64;
    for (; 4 * gap <= block; gap *= 4)
      for (int64_t start = 0; start < padded; start += 4 * gap)
        for (float* at = row + start; at < row + start + gap; at += 16) {
          const Floats v[4] = {load(at), load(at + gap), load(at + 2 * gap), load(at + 3 * gap)};
          store_hadamard(v, at, gap);
        }
    if (gap < block)
      for (int64_t start = 0; start < padded; start += 2 * gap)
        for (float* at = row + start; at < row + start + gap; at += 16) {
          const Floats a = load(at), b = load(at + gap);
          store(at, a + b);
          store(at + gap, a - b);
        }
    return row;
  }

  VABS_INLINE static void store_hadamard(const Floats (&v)[4], float* out, int64_t gap) {
    const Floats a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
    store(out, a + c);
    store(out + gap, b + d);
    store(out + 2 * gap, a - c);
    store(out + 3 * gap, b - d);
  }

  const int64_t depth, padded, block;
  Scratch<float> result;
};

}  // namespace
}  // namespace vabs::integer
