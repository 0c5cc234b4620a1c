// The resize's primitives in AVX2. A weight is split into two 11-bit digits, which vpmaddwd takes exactly.
#ifdef __x86_64__
#include <immintrin.h>

#include "resample.h"

#define VABS_TARGET __attribute__((target("avx2")))
#define MM(name) _mm256_##name

namespace vabs {
namespace {

constexpr int kLanes = 8;
using Vec = int32_t __attribute__((vector_size(32)));
using Reg = __m256i;

// Packs the digits in pairs: the low digits of taps 0 and 2, those of 1 and 3, and then the high ones.
QuadWeights pack(QuadWeights weights) {
  QuadWeights packed;
  for (int i = 0; i < 2; ++i) {
    const int32_t a = weights.tap[i], b = weights.tap[i + 2];
    packed.tap[i] = (a & 2047) | (b & 2047) << 16;
    packed.tap[i + 2] = uint16_t(a >> 11) | uint32_t(b >> 11) << 16;
  }
  return packed;
}

struct Sum {
  Vec low = {}, high = {};

  VABS_TARGET static Vec dot(Reg pairs, int32_t digits) {
    return Vec(MM(madd_epi16)(pairs, MM(set1_epi32)(digits)));
  }

  VABS_TARGET void add(Vec quads, const QuadWeights& weights) {
    const Reg even = Reg(quads & 0x00ff00ff), odd = MM(srli_epi16)(Reg(quads), 8);
    low += dot(even, weights.tap[0]) + dot(odd, weights.tap[1]);
    high += dot(even, weights.tap[2]) + dot(odd, weights.tap[3]);
  }

  VABS_TARGET Vec total() const { return Vec(MM(add_epi32)(Reg(low), MM(slli_epi32)(Reg(high), 11))); }
};

VABS_TARGET inline Reg load_rows(const uint8_t* p, int64_t stride) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(p + 4 * stride),
                             reinterpret_cast<const __m128i*>(p));
}

VABS_TARGET inline Vec look_up(const int32_t* table, Vec levels) {
  return Vec(MM(i32gather_epi32)(table, Reg(levels), 4));
}

}  // namespace
}  // namespace vabs

#include "resize_x86.h"
// The passes need the shuffles above.
#include "resize_passes.h"

void vabs::resize_avx2(const Resize& job, int threads) { resize(job, threads); }
#endif
