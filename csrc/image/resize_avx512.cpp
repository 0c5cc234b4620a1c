// The resize's primitives in AVX-512 VNNI. A weight is split into three signed bytes, which vpdpbusd takes
// exactly.
#ifdef __x86_64__
#include <immintrin.h>

#include "resample.h"

#define VABS_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni")))
#define MM(name) _mm512_##name

namespace vabs {
namespace {

constexpr int kLanes = 16;
using Vec = int32_t __attribute__((vector_size(64)));
using Reg = __m512i;

// Word d holds digit d of each tap. Adding 128 to every digit, then flipping its top bit, makes it signed.
QuadWeights pack(QuadWeights weights) {
  QuadWeights packed = {};
  for (int i = 0; i < 4; ++i) {
    const uint32_t digits = (weights.tap[i] + 0x808080) ^ 0x808080;
    for (int d = 0; d < 3; ++d) packed.tap[d] |= (digits >> 8 * d & 255) << 8 * i;
  }
  return packed;
}

struct Sum {
  Vec digit[3] = {};  // If these were of type Reg, GCC would copy each one twice per step.

  VABS_TARGET void add(Vec quads, const QuadWeights& weights) {
    for (int d = 0; d < 3; ++d) {
      digit[d] = Vec(MM(dpbusd_epi32)(Reg(digit[d]), Reg(quads), MM(set1_epi32)(weights.tap[d])));
    }
  }

  VABS_TARGET Vec total() const { return digit[0] + digit[1] * 256 + digit[2] * 65536; }
};

VABS_TARGET inline Reg load_rows(const uint8_t* p, int64_t stride) {
  Reg rows = {};
  for (int i = 0; i < 4; ++i) {
    const __m128i row = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p + 4 * i * stride));
    rows = MM(mask_broadcast_i32x4)(rows, 15 << 4 * i, row);
  }
  return rows;
}

VABS_TARGET inline Vec look_up(const int32_t* table, Vec levels) {
  return Vec(MM(i32gather_epi32)(Reg(levels), table, 4));
}

}  // namespace
}  // namespace vabs

#include "resize_x86.h"
// The passes need the shuffles above.
#include "resize_passes.h"

void vabs::resize_avx512(const Resize& job, int threads) { resize(job, threads); }
#endif
