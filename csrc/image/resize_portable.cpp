// The resize's primitives in the compiler's own vectors, which become NEON on Arm and SSE2 on x86.
#include <cstring>

#include "resample.h"

#define VABS_TARGET

namespace vabs {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a quad's first byte is its lowest");

constexpr int kLanes = 4;
using Vec = int32_t __attribute__((vector_size(16)));

QuadWeights pack(QuadWeights weights) { return weights; }

struct Sum {
  Vec sum = {};

  void add(Vec quads, const QuadWeights& weights) { add_quad(sum, quads, weights); }
  Vec total() const { return sum; }
};

inline Vec narrow(const Vec v[4]) {
  int32_t words[16];
  uint8_t bytes[16];
  std::memcpy(words, v, sizeof words);
  for (int i = 0; i < 16; ++i) bytes[i] = clamp(words[i], 0, 255);
  Vec out;
  std::memcpy(&out, bytes, sizeof out);
  return out;
}

inline void interleave(const Vec rows[4], Vec out[4]) {
  uint8_t in[4][16], quads[16][4];
  std::memcpy(in, rows, sizeof in);
  for (int i = 0; i < 16; ++i) {
    for (int row = 0; row < 4; ++row) quads[i][row] = in[row][i];
  }
  std::memcpy(out, quads, sizeof quads);
}

inline void transpose(const uint8_t* pixels, int64_t stride, Vec rgb[3]) {
  for (int row = 0; row < kLanes; ++row) {
    uint32_t quads[3];
    gather_quads(pixels + row * stride, 3, 4, quads);
    for (int c = 0; c < 3; ++c) rgb[c][row] = quads[c];
  }
}

inline Vec look_up(const int32_t* table, Vec levels) {
  return Vec{table[levels[0]], table[levels[1]], table[levels[2]], table[levels[3]]};
}

}  // namespace
}  // namespace vabs

#include "resize_passes.h"

void vabs::resize_portable(const Resize& job, int threads) { resize(job, threads); }
