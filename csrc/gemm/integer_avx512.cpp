// The integer kernels' primitives in AVX-512 VNNI.
#include "integer.h"

#ifdef VABS_INTEGERS
#define VABS_INT8_SCORES
#define VABS_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))

namespace vabs::integer {
namespace {

constexpr int64_t kBlockBytes = 480 << 10;  // A block of rounded rows fills half of the L2 cache.

using Floats = __m512;
using Mask = __mmask16;

inline Mask first(int64_t count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1 << count) - 1; }

VABS_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
VABS_INLINE Floats load(const float* x) { return _mm512_loadu_ps(x); }
VABS_INLINE void store(float* out, Floats v) { _mm512_storeu_ps(out, v); }

VABS_INLINE Floats load(Mask live, const float* x) {
  VABS_VOUCH(x, __builtin_popcount(live));
  return _mm512_maskz_loadu_ps(live, x);
}

VABS_INLINE void store(float* out, Mask live, Floats v) {
  VABS_VOUCH(out, __builtin_popcount(live));
  _mm512_mask_storeu_ps(out, live, v);
}

VABS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
VABS_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
VABS_INLINE Floats abs(Floats v) { return _mm512_abs_ps(v); }
VABS_INLINE float total(Floats v) { return _mm512_reduce_add_ps(v); }
VABS_INLINE float greatest(Floats v) { return _mm512_reduce_max_ps(v); }
VABS_INLINE Floats reciprocal(Floats v) { return _mm512_rcp14_ps(v); }
VABS_INLINE Floats fraction(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
// v * 2^floor(x).
VABS_INLINE Floats scaled(Floats v, Floats x) { return _mm512_scalef_ps(v, x); }
VABS_INLINE Floats scaled_normal(Floats v, Floats x) { return scaled(v, x); }

// Negates the lanes whose bit is set in `signs`.
VABS_INLINE Floats flip_signs(Floats v, uint16_t signs) {
  return _mm512_mask_sub_ps(v, signs, _mm512_setzero_ps(), v);
}

VABS_INLINE Floats butterfly(Floats v, Floats swapped, Mask upper) {
  return _mm512_fmadd_ps(v, _mm512_mask_blend_ps(upper, _mm512_set1_ps(1), _mm512_set1_ps(-1)), swapped);
}

VABS_INLINE Floats hadamard_lanes(Floats v) {
  v = butterfly(v, _mm512_permute_ps(v, 0xb1), 0xaaaa);
  v = butterfly(v, _mm512_permute_ps(v, 0x4e), 0xcccc);
  v = butterfly(v, _mm512_shuffle_f32x4(v, v, 0xb1), 0xf0f0);
  return butterfly(v, _mm512_shuffle_f32x4(v, v, 0x4e), 0xff00);
}

// Both round two vectors to 16 bits. store_run concatenates them, and store_pairs interleaves them.
VABS_INLINE void store_run(int16_t* out, Floats low, Floats high) {
  const __m512i run = _mm512_packs_epi32(_mm512_cvtps_epi32(low), _mm512_cvtps_epi32(high));
  _mm512_storeu_si512(out, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), run));
}

VABS_INLINE void store_pairs(int16_t* out, Floats even, Floats odd) {
  const __m512i high = _mm512_slli_epi32(_mm512_cvtps_epi32(odd), 16);
  _mm512_storeu_si512(out, _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_cvtps_epi32(even), high));
}

VABS_INLINE void scatter_run(__m512i run, int16_t* panel, int column) {
  for (int pair = 0; pair < kRun / 2; ++pair) {
    const int32_t both = __v16si(run)[pair];
    std::memcpy(panel + 2 * (pair * kColumns + column), &both, 4);
  }
}

VABS_INLINE void scatter_run(const int16_t* run, int16_t* panel, int column) {
  scatter_run(_mm512_loadu_si512(run), panel, column);
}

// One row's sums against a panel's columns.
template <int kBits>
struct Total {
  __v16si left{}, right{};

  VABS_INLINE void add(const int16_t* pair, __m512i left_columns, __m512i right_columns) {
    int32_t both;
    std::memcpy(&both, pair, 4);
    const __m512i x = _mm512_set1_epi32(both);
    left = add_pairs(left, x, left_columns);
    right = add_pairs(right, x, right_columns);
  }

  // With the intrinsic, GCC copies the accumulator on every step.
  VABS_INLINE static __v16si add_pairs(__v16si sum, __m512i a, __m512i b) {
    if constexpr (kBits == 16) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    if constexpr (kBits == 8) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// sums[r] = row r of the tile times the panel. Cache lines from `ahead` on are fetched meanwhile,
// `lines` of them for each run. Rows are a parameter pack: over a loop, GCC keeps the totals in memory.
template <int kBits, int... R>
VABS_INLINE void multiply_rows(std::integer_sequence<int, R...>, const int16_t* tile, const int16_t* panel,
                               int64_t runs, __m512 (*sums)[2], const char* ahead, int lines) {
  Total<kBits> totals[sizeof...(R)];
  for (int64_t run = 0; run < runs; ++run, tile += (kRows - 1) * kRun) {
    for (int line = 0; line < lines; ++line, ahead += 64) _mm_prefetch(ahead, _MM_HINT_T1);
#pragma GCC unroll 16
    for (int pair = 0; pair < kRun / 2; ++pair, tile += 2, panel += 2 * kColumns) {
      const __m512i left = _mm512_loadu_si512(panel), right = _mm512_loadu_si512(panel + kColumns);
      (totals[R].add(tile + R * kRun, left, right), ...);
    }
  }
  ((sums[R][0] = _mm512_cvtepi32_ps(__m512i(totals[R].left))), ...);
  ((sums[R][1] = _mm512_cvtepi32_ps(__m512i(totals[R].right))), ...);
}

template <int kBits = 16>
VABS_INLINE void multiply(const int16_t* tile, int rows, const int16_t* panel, int64_t runs,
                          __m512 (*sums)[2], const char* ahead = nullptr, int lines = 0) {
  if (rows > 8)
    return multiply_rows<kBits>(std::make_integer_sequence<int, kRows>(), tile, panel, runs, sums, ahead,
                                lines);
  if (rows > 4)
    return multiply_rows<kBits>(std::make_integer_sequence<int, 8>(), tile, panel, runs, sums, ahead, lines);
  multiply_rows<kBits>(std::make_integer_sequence<int, 4>(), tile, panel, runs, sums, ahead, lines);
}

}  // namespace
}  // namespace vabs::integer

#include "int8_avx512.h"
#include "integer_attention.h"
#include "integer_linear.h"

const vabs::integer::Kernels vabs::integer::kAvx512{pack, linear, attend};
#endif
