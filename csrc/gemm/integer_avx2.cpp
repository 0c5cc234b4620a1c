// The integer kernels' primitives in AVX2, where 16 lanes take two registers.
#include "integer.h"

#ifdef VABS_INTEGERS
#define VABS_TARGET __attribute__((target("avx2,fma")))

namespace vabs::integer {
namespace {

constexpr int64_t kBlockBytes = 200 << 10;  // A block of rounded rows fills under half of the L2 cache.

struct Floats {
  __m256 a, b;
  VABS_INLINE float operator[](int lane) const { return lane < 8 ? a[lane] : b[lane - 8]; }
};
using Mask = int;  // A mask is the number of active lanes.

inline Mask first(int64_t count) { return std::clamp<int64_t>(count, 0, 16); }

VABS_INLINE __m256i live_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

VABS_INLINE Floats splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
VABS_INLINE Floats operator+(Floats x, Floats y) { return {x.a + y.a, x.b + y.b}; }
VABS_INLINE Floats operator-(Floats x, Floats y) { return {x.a - y.a, x.b - y.b}; }
VABS_INLINE Floats operator*(Floats x, Floats y) { return {x.a * y.a, x.b * y.b}; }
VABS_INLINE Floats operator/(Floats x, Floats y) { return {x.a / y.a, x.b / y.b}; }
VABS_INLINE Floats operator+(Floats x, float y) { return x + splat(y); }
VABS_INLINE Floats operator*(Floats x, float y) { return x * splat(y); }
VABS_INLINE void operator+=(Floats& x, Floats y) { x = x + y; }

VABS_INLINE Floats load(const float* x) { return {_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }

VABS_INLINE Floats load(Mask live, const float* x) {
  if (live == 16) return load(x);
  VABS_VOUCH(x, live);
  return {_mm256_maskload_ps(x, live_lanes(live)), _mm256_maskload_ps(x + 8, live_lanes(live - 8))};
}

VABS_INLINE void store(float* out, Floats v) {
  _mm256_storeu_ps(out, v.a);
  _mm256_storeu_ps(out + 8, v.b);
}

VABS_INLINE void store(float* out, Mask live, Floats v) {
  if (live == 16) return store(out, v);
  VABS_VOUCH(out, live);
  _mm256_maskstore_ps(out, live_lanes(live), v.a);
  _mm256_maskstore_ps(out + 8, live_lanes(live - 8), v.b);
}

VABS_INLINE Floats fma(Floats x, Floats y, Floats z) {
  return {_mm256_fmadd_ps(x.a, y.a, z.a), _mm256_fmadd_ps(x.b, y.b, z.b)};
}

VABS_INLINE Floats max(Floats x, Floats y) { return {_mm256_max_ps(x.a, y.a), _mm256_max_ps(x.b, y.b)}; }

VABS_INLINE Floats abs(Floats v) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, v.a), _mm256_andnot_ps(sign, v.b)};
}

VABS_INLINE float total(Floats v) {
  const __m256 x = v.a + v.b;
  const __m128 y = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (y[0] + y[2]) + (y[1] + y[3]);
}

VABS_INLINE float greatest(Floats v) {
  const __m256 x = _mm256_max_ps(v.a, v.b);
  const __m128 y = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  return std::max(std::max(y[0], y[2]), std::max(y[1], y[3]));
}

VABS_INLINE Floats reciprocal(Floats v) { return splat(1.0f) / v; }
VABS_INLINE Floats fraction(Floats x) { return x - Floats{_mm256_floor_ps(x.a), _mm256_floor_ps(x.b)}; }

// Computes 2^floor(x). The exponent is clamped to the values that give 0 and infinity.
VABS_INLINE __m256 whole_power(__m256 x) {
  const __m256 held = _mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(-127.0f)), _mm256_set1_ps(128.0f));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(_mm256_floor_ps(held) + 127.0f), 23));
}

VABS_INLINE Floats scaled(Floats v, Floats x) { return v * Floats{whole_power(x.a), whole_power(x.b)}; }

// This is `scaled` for a result that is a normal number or NaN, which needs no clamping.
VABS_INLINE __m256 scaled_normal(__m256 v, __m256 x) {
  return __m256(_mm256_add_epi32(__m256i(v), _mm256_slli_epi32(_mm256_cvtps_epi32(_mm256_floor_ps(x)), 23)));
}

VABS_INLINE Floats scaled_normal(Floats v, Floats x) { return {scaled_normal(v.a, x.a), scaled_normal(v.b, x.b)}; }

VABS_INLINE void store_shorts(int16_t* out, __m256i v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), v);
}

VABS_INLINE __m256i in_order(Floats v) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(v.a), _mm256_cvtps_epi32(v.b)), 0xd8);
}

VABS_INLINE __m256i interleaved(__m256 even, __m256 odd) {
  return _mm256_blend_epi16(_mm256_cvtps_epi32(even), _mm256_slli_epi32(_mm256_cvtps_epi32(odd), 16), 0xaa);
}

VABS_INLINE void store_run(int16_t* out, Floats low, Floats high) {
  store_shorts(out, in_order(low));
  store_shorts(out + 16, in_order(high));
}

VABS_INLINE void store_pairs(int16_t* out, Floats even, Floats odd) {
  store_shorts(out, interleaved(even.a, odd.a));
  store_shorts(out + 16, interleaved(even.b, odd.b));
}

VABS_INLINE void scatter_run(const int16_t* run, int16_t* panel, int column) {
  for (int pair = 0; pair < kRun / 2; ++pair)
    std::memcpy(panel + 2 * (pair * kColumns + column), run + 2 * pair, 4);
}

// Negates the lanes whose bit is set in `signs`.
VABS_INLINE Floats flip_signs(Floats v, uint16_t signs) {
  const __m256i bits = _mm256_set1_epi32(signs), sign = _mm256_set1_epi32(INT32_MIN);
  const __m256i low = _mm256_sllv_epi32(bits, _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24));
  const __m256i high = _mm256_sllv_epi32(bits, _mm256_setr_epi32(23, 22, 21, 20, 19, 18, 17, 16));
  return {_mm256_xor_ps(v.a, __m256(low & sign)), _mm256_xor_ps(v.b, __m256(high & sign))};
}

VABS_INLINE __m256 hadamard_lanes(__m256 v) {
  v = _mm256_fmadd_ps(v, __m256{1, -1, 1, -1, 1, -1, 1, -1}, _mm256_permute_ps(v, 0xb1));
  v = _mm256_fmadd_ps(v, __m256{1, 1, -1, -1, 1, 1, -1, -1}, _mm256_permute_ps(v, 0x4e));
  return _mm256_fmadd_ps(v, __m256{1, 1, 1, 1, -1, -1, -1, -1}, _mm256_permute2f128_ps(v, v, 1));
}

VABS_INLINE Floats hadamard_lanes(Floats v) { return {hadamard_lanes(v.a + v.b), hadamard_lanes(v.a - v.b)}; }

// One row's sums against half a panel's columns. Six of them, and the operands, fill the 16 registers.
template <int kBits>
struct Total {
  __m256i left, right;

  // GCC would reorder the sums of an unrolled loop until they no longer fit.
  VABS_INLINE void add(const int16_t* pair, __m256i left_columns, __m256i right_columns) {
    __m256i x, product;
    VABS_VOUCH(pair, 2);
#define VABS_MULTIPLY_ADD(multiply, add)                                                                 \
  asm volatile("vbroadcastss %4, %2;" multiply " %5, %2, %3;" multiply " %6, %2, %2;" add " %3, %0, %0;" \
               add " %2, %1, %1"                                                                         \
               : "+x"(left), "+x"(right), "=&x"(x), "=&x"(product)                                       \
               : "m"(*reinterpret_cast<const int16_t(*)[2]>(pair)), "x"(left_columns), "x"(right_columns))
    if constexpr (kBits == 16) VABS_MULTIPLY_ADD("vpmaddwd", "vpaddd");
    if constexpr (kBits == 8) VABS_MULTIPLY_ADD("vpmaddubsw", "vpaddw");
  }

  // In 8 bits, this is `add` to the 32 values at `initial` in place of the current sums.
  VABS_INLINE void start(const int16_t* pair, __m256i left_columns, __m256i right_columns,
                         const int16_t* initial) {
    const __m256i* sums = reinterpret_cast<const __m256i*>(initial);
    VABS_VOUCH(initial, 32);
    asm volatile(
        "vbroadcastss %2, %1; vpmaddubsw %3, %1, %0; vpmaddubsw %4, %1, %1; vpaddw %5, %0, %0; vpaddw %6, %1, %1"
        : "=&x"(left), "=&x"(right)
        : "m"(*reinterpret_cast<const int16_t(*)[2]>(pair)), "x"(left_columns), "x"(right_columns), "m"(sums[0]),
          "m"(sums[1]));
  }

  // Adds each column's two 16-bit lanes to its 32-bit sum in `wide`.
  VABS_INLINE void widen_into(Total& wide) const {
    const __m256i ones = _mm256_set1_epi16(1);
    wide.left = _mm256_add_epi32(wide.left, _mm256_madd_epi16(left, ones));
    wide.right = _mm256_add_epi32(wide.right, _mm256_madd_epi16(right, ones));
    asm volatile("" : "+m"(wide));  // No register is free for it.
  }
};

// In 8 bits, each half of a run is summed in 16-bit lanes: see int8_avx2.h.
template <int kBits, int... R>
VABS_INLINE void multiply_half(std::integer_sequence<int, R...>, const int16_t* tile, const int16_t* panel,
                               int64_t runs, Floats (*sums)[2], int half, const char* ahead, int lines,
                               const int16_t* initial_sums) {
  Total<kBits> totals[sizeof...(R)], lanes[sizeof...(R)];
  ((totals[R] = {_mm256_setzero_si256(), _mm256_setzero_si256()}), ...);  // An initialiser would call memset.
  auto& targets = kBits == 8 ? lanes : totals;
  const __m256i* columns = reinterpret_cast<const __m256i*>(panel) + 2 * half;
  for (int64_t run = 0; run < runs; ++run, tile += (kRows - 1) * kRun) {
    for (int line = 0; line < lines; ++line, ahead += 64) _mm_prefetch(ahead, _MM_HINT_T1);
#pragma GCC unroll 16
    for (int pair = 0; pair < kRun / 2; ++pair, tile += 2, columns += 4) {
      const __m256i left = _mm256_loadu_si256(columns), right = _mm256_loadu_si256(columns + 1);
      if (kBits == 8 && pair % 8 == 0)
        (lanes[R].start(tile + R * kRun, left, right, initial_sums + 128 * run + 8 * pair + 32 * half), ...);
      else
        (targets[R].add(tile + R * kRun, left, right), ...);
      if (kBits == 8 && pair % 8 == 7) (lanes[R].widen_into(totals[R]), ...);
    }
  }
  ((sums[R][half] = {_mm256_cvtepi32_ps(totals[R].left), _mm256_cvtepi32_ps(totals[R].right)}), ...);
}

// sums[r] = row r of the tile times the panel, fetching `lines` cache lines from `ahead` for each run.
template <int kBits = 16>
VABS_TARGET void multiply(const int16_t* tile, int rows, const int16_t* panel, int64_t runs,
                          Floats (*sums)[2], const char* ahead = nullptr, int lines = 0,
                          const int16_t* initial_sums = nullptr) {
  const int share = rows > 6 ? (lines + 3) / 4 : (lines + 1) / 2;
  for (int top = 0; top < rows; top += 6, tile += 6 * kRun, sums += 6)
    for (int half = 0; half < 2; ++half, ahead += 64 * share * runs) {
      if (rows - top > 4)
        multiply_half<kBits>(std::make_integer_sequence<int, 6>(), tile, panel, runs, sums, half, ahead,
                             share, initial_sums);
      else if (rows - top > 2)
        multiply_half<kBits>(std::make_integer_sequence<int, 4>(), tile, panel, runs, sums, half, ahead,
                             share, initial_sums);
      else
        multiply_half<kBits>(std::make_integer_sequence<int, 2>(), tile, panel, runs, sums, half, ahead,
                             share, initial_sums);
    }
}

}  // namespace
}  // namespace vabs::integer

#include "int8_avx2.h"
#include "integer_attention.h"
#include "integer_linear.h"

const vabs::integer::Kernels vabs::integer::kAvx2{pack, linear, attend};
#endif
