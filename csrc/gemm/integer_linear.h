// Linear layers, with their bias and activation.
#pragma once

#include "integer_rows.h"
#include "../parallel.h"

#include <numeric>
#include <tuple>

namespace vabs::integer {
namespace {

constexpr float kLog2e = 1.4426950409f;

// x * sigmoid(-power / log2(e)).
VABS_INLINE Floats damped(Floats x, Floats power) { return x * reciprocal(exp2(power) + 1.0f); }

// x * sigmoid(2u), u = sqrt(2/pi) (x + 0.044715 x^3), which is GELU's tanh form.
VABS_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kScale = -2.0f * 0.7978845608f * kLog2e;
  return damped(x, x * fma(x * x, splat(kScale * 0.044715f), splat(kScale)));
}

// Scales a tile's sums against the panel at `column`, adds the bias, activates and stores.
template <Activation kActivation>
VABS_INLINE void finish(const Product& p, const Floats (*sums)[2], const float* row_steps, int rows,
                        int64_t column, float* out) {
  Floats steps[2], offsets[2], bias[2];
  for (int half = 0; half < 2; ++half) {
    const int64_t at = column + 16 * half;
    steps[half] = load(p.weight.steps + at);
    offsets[half] = load(p.weight.steps + p.weight.outputs + at) * steps[half];
    bias[half] = load(p.bias + at);
  }
  const int64_t width = p.width, left = width - (kActivation == Activation::kGate ? column / 2 : column);
  const Mask live[2] = {first(left), first(left - 16)};
  for (int r = 0; r < rows; ++r, out += width) {
    Floats y[2];
    for (int half = 0; half < 2; ++half) {
      y[half] = fma(fma(sums[r][half], steps[half], offsets[half]), splat(row_steps[r]), bias[half]);
      if (kActivation != Activation::kGate)
        store(out + 16 * half, live[half], kActivation == Activation::kGelu ? gelu_tanh(y[half]) : y[half]);
    }
    if (kActivation == Activation::kGate) store(out, live[0], damped(y[0], y[0] * -kLog2e) * y[1]);
  }
}

// Multiplies some rows by the panels [begin, end). The rounded rows stay in this core's L2 cache,
// and each panel comes in from memory while the one before it is multiplied.
template <class Rounder>
VABS_TARGET void run_block(const Product& p, int64_t top, int64_t count, int64_t begin, int64_t end) {
  const int64_t inputs = p.weight.depth, runs = p.weight.runs(), depth = runs * kRun,
                tiles = ceil_div(count, kRows);
  Scratch<int16_t> rounded(tiles * kRows * depth);
  Scratch<float> row_steps(count);
  Rounder rounder(inputs);
  for (int64_t row = 0; row < count; ++row) {
    const float* x = p.x + (top + row) * inputs;
    for (int64_t k = 0; k < inputs; k += 16) __builtin_prefetch(x + inputs + k, 0, 2);
    int16_t* tile = rounded.data + (row - row % kRows) * depth;
    row_steps.data[row] = rounder.store_row(x, tile, row % kRows);
  }

  const int lines = ceil_div(kRun * kColumns * sizeof(int16_t) / 64, tiles);
  const int stored = p.activation == Activation::kGate ? kColumns / 2 : kColumns;
  for (int64_t column = begin * kColumns; column < end * kColumns; column += kColumns) {
    const int16_t* panel = p.weight.panels + column * depth;
    const char* ahead = reinterpret_cast<const char*>(panel + kColumns * depth);
    rounder.prepare_panel(panel);
    for (int64_t row = 0; row < count; row += kRows, ahead += 64 * lines * runs) {
      const int rows = std::min<int64_t>(kRows, count - row);
      float* out = p.out + (top + row) * p.width + column / kColumns * stored;
      for (int r = 0; r < rows; ++r)
        for (int at = 0; at < stored; at += 16) __builtin_prefetch(out + r * p.width + at, 1, 2);
      Floats sums[kRows][2];
      rounder.multiply(rounded.data + row * depth, rows, panel, runs, sums, ahead, lines);
      const float* steps = row_steps.data + row;
      if (p.activation == Activation::kNone) finish<Activation::kNone>(p, sums, steps, rows, column, out);
      if (p.activation == Activation::kGelu) finish<Activation::kGelu>(p, sums, steps, rows, column, out);
      if (p.activation == Activation::kGate) finish<Activation::kGate>(p, sums, steps, rows, column, out);
    }
  }
}

template <class Rounder>
VABS_TARGET void pack_panel(const float* const* rows, const Packed& packed, int64_t panel) {
  int16_t* out = packed.panels + panel * kColumns * packed.runs() * kRun;
  Rounder rounder(packed.depth);
  for (int64_t n = panel * kColumns; n < (panel + 1) * kColumns; ++n)
    std::tie(packed.steps[n], packed.steps[packed.outputs + n]) =
        rounder.store_column(rows[n], out, n % kColumns);
}

void pack(const float* const* rows, const Packed& packed, int threads) {
  const auto run = packed.bits == 8 ? pack_panel<Int8Rounder> : pack_panel<Int16Rounder>;
  parallel_for(packed.outputs / kColumns, threads, [&](int64_t panel) { run(rows, packed, panel); });
}

void linear(const Product& p, int threads) {
  if (p.rows == 0) return;
  constexpr int64_t kFewestTiles = 4;
  const int64_t tiles = ceil_div(p.rows, kRows), panels = p.weight.outputs / kColumns;
  const int64_t tile_bytes = kRows * p.weight.runs() * kRun * sizeof(int16_t);
  int64_t blocks = ceil_div(tiles, std::max(kFewestTiles, kBlockBytes / tile_bytes));
  // Threads split the rows if there are enough to pay for rereading the weights, and otherwise the columns.
  if (tiles >= 2 * kFewestTiles * threads) blocks = round_up(blocks, threads);
  const int64_t parts = std::min<int64_t>(panels, threads / std::gcd<int64_t>(blocks, threads));

  parallel_for(blocks * parts, threads, [&](int64_t job) {
    const int64_t block = job / parts, part = job % parts;
    const int64_t top = tiles * block / blocks * kRows,
                  bottom = std::min(p.rows, tiles * (block + 1) / blocks * kRows);
    const auto run = p.weight.bits == 8 ? run_block<Int8Rounder> : run_block<Int16Rounder>;
    run(p, top, bottom - top, panels * part / parts, panels * (part + 1) / parts);
  });
}

}  // namespace
}  // namespace vabs::integer
