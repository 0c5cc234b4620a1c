// What a CPU resize works out before it reads a pixel: weights, and which boxes share a first pass.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "resample.h"

namespace vabs {

// One axis's weights, laid on the image's own grid of quads so that overlapping boxes can share quads.
struct Taps {
  std::vector<Span> windows;  // For each output pixel, in quads from the one that holds the box's edge.
  std::vector<QuadWeights> weights;
  int64_t stride = 0;

  const QuadWeights* of(int i) const { return &weights[i * stride]; }
};

// Boxes with the same extent along their first pass, which overlap across it, and so share that pass.
struct Strip {
  Span along, across;
  std::vector<int64_t> views;
};

// A result row, and the quads of image rows that it reads.
struct Row {
  Span quads;
  int64_t view;
  int y, strip;
};

class Plan {
 public:
  using Pack = QuadWeights (*)(QuadWeights);

  // `pack` recodes weights for an instruction set.
  Plan(const Resize& job, Pack pack, int threads);

  const Taps& across_columns(Span x) const { return taps_.at({x.size(), job.views.width})[x.begin % 4]; }
  const Taps& across_rows(Span y) const { return taps_.at({y.size(), job.views.height})[y.begin % 4]; }

  const Resize& job;
  std::vector<Strip> horizontal_first, vertical_first;  // Each in order of along.begin.
  std::vector<Row> rows;  // Those of the horizontal_first strips, in order of quads.end.

 private:
  void find_strips();
  void compute_weights(Pack pack, int threads);
  void order_rows();

  std::map<std::pair<int, int>, std::array<Taps, 4>> taps_;  // By (in, out), then by edge % 4.
};

}  // namespace vabs
