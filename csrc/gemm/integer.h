// Integer matrix products for x86: in 16 bits up to twice as fast as fp32, and in 8 up to four times.
//
// In 16 bits, each row of either operand is scaled to a Euclidean length just under sqrt(2^31) and
// rounded. By Cauchy-Schwarz no dot product of two such rows overflows int32, so a whole row is summed
// exactly, and the rounding error is several times smaller than bfloat16's. hadamard.h introduces 8 bits.
#pragma once

#if defined(__x86_64__) && defined(__GNUC__)
#define VABS_INTEGERS 1
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#define VABS_INLINE VABS_TARGET __attribute__((always_inline)) inline

namespace vabs::integer {

// The left operand is stored in tiles, [depth / kRun][kRows][kRun]; the right one in panels,
// [depth / 2][kColumns][2]. Both are zero-padded to a depth that is a multiple of kRun. In 8 bits the
// layout is the same, with two values in each int16_t.
constexpr int kRows = 12;
constexpr int kColumns = 32;
constexpr int kRun = 32;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Returns a row's step, which is its quantisation scale. A NaN or an infinity in the row shows in its step.
inline float step_for(float squares, float peak, int64_t depth) {
  const float longest = 46330.0f - 0.5f * std::sqrt(float(depth));  // Rounding adds up to 1/2 to each value.
  const float step = std::max(std::sqrt(squares) / longest, peak / 32767.0f);
  return std::max(step, 1e-22f);  // Below this, squares underflow and would understate the length.
}

// AddressSanitizer sees neither masked accesses nor assembly, so under it their last value is also read.
// Otherwise the macro is empty, since even an empty function would change GCC's register allocation.
#ifdef __SANITIZE_ADDRESS__
template <class T>
inline void vouch(const T* values, int64_t count) {
  if (count > 0) [[maybe_unused]] const T last = static_cast<const volatile T*>(values)[count - 1];
}
#define VABS_VOUCH(values, count) vouch(values, count)
#else
#define VABS_VOUCH(values, count)
#endif

// Working memory on a cache-line boundary.
template <class T>
struct Scratch {
  explicit Scratch(int64_t count) : data(static_cast<T*>(::operator new(count * sizeof(T), kAlign))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data, kAlign); }
  static constexpr std::align_val_t kAlign{64};
  T* const data;
};

struct Packed {
  int16_t* panels;
  float* steps;     // [2][outputs]: each column's step, then what to add to its integer sums
  int64_t outputs;  // This is a multiple of kColumns.
  int64_t depth;
  int bits;

  int64_t runs() const { return ceil_div(depth * bits, kRun * 16); }
};

// kGate is silu(a) * b, where each panel holds 16 columns of a and then the same 16 of b.
enum class Activation { kNone, kGelu, kGate };

struct Product {
  const float* x;
  int64_t rows;
  Packed weight;
  const float* bias;
  Activation activation;
  float* out;
  int64_t width;  // This is the number of columns of `out`.
};

struct Heads {
  const float* data;
  int64_t stride;  // This is the stride between tokens. One token's heads are contiguous.
  int count;
};

struct Attention {
  Heads q, k, v;
  int dim;
  const int32_t *query_starts, *key_starts;
  int segments;
  const int64_t* key_rows;  // It is null if the keys are in order.
  bool causal;
  int score_bits;  // This is the width of the queries and keys. Weights and values always take 16 bits.
  float* out;
};

// These are written once, in integer_linear.h and integer_attention.h, and compiled for each instruction set.
struct Kernels {
  void (*pack)(const float* const* rows, const Packed& packed, int threads);
  void (*linear)(const Product& product, int threads);
  void (*attend)(const Attention& job, int threads);
};
extern const Kernels kAvx2, kAvx512;

}  // namespace vabs::integer
#endif
