// The CUDA kernels, written so that the host can run them too.
//
// A kernel is a struct whose run(block) is one thread block's work. block.each(f) calls f(thread, registers)
// for every thread and then synchronises. Code outside each() is the same for all threads, and touches no
// shared memory.
#pragma once

#include <cstring>

#include "resample.h"

namespace vabs {

constexpr int kWarp = 32, kWarps = 8, kBlockThreads = kWarp * kWarps;
constexpr int kBoxesPerLaunch = 32;  // This bounds the workspace, however many boxes there are.

struct Nothing {};

// The workspace holds the lookup table and then every box's weights. The host cannot see the boxes, so each
// has room for the whole image. An output pixel's record is its window of quads, then their weights.
class Workspace {
 public:
  static constexpr int kTableSlots = 3 * 256 / 4;

  Workspace(const Resize& job, void* memory)
      : slots_(static_cast<QuadWeights*>(memory)),
        x_stride_(1 + Axis(job.image.width, job.views.width, job.filter).max_quads()),
        y_stride_(1 + Axis(job.image.height, job.views.height, job.filter).max_quads()),
        x_slots_(x_stride_ * job.views.width),
        box_slots_(x_slots_ + y_stride_ * job.views.height) {}

  int64_t bytes(int64_t boxes) const {
    return sizeof(QuadWeights) * (kTableSlots + lesser<int64_t>(boxes, kBoxesPerLaunch) * box_slots_);
  }

  VABS_SHARED uint32_t* table() const { return reinterpret_cast<uint32_t*>(slots_); }

  VABS_SHARED QuadWeights* record(int box, bool vertical, int i) const {
    return slots_ + kTableSlots + box * box_slots_ + (vertical ? x_slots_ + i * y_stride_ : i * x_stride_);
  }

  VABS_SHARED static Span window(const QuadWeights* record) { return {record->tap[0], record->tap[1]}; }

 private:
  QuadWeights* slots_;
  int64_t x_stride_, y_stride_, x_slots_, box_slots_;
};

// One thread computes the weights of one output row or column of one box.
struct WeighKernel {
  using Shared = Nothing;
  using Registers = Nothing;

  Resize job;
  Workspace workspace;
  uint32_t table[3 * 256];  // As a launch argument it needs no copy from the host, and a graph keeps it.

  VABS_SHARED int blocks_per_box() const {
    return ceil_div(job.views.width + job.views.height, kBlockThreads);
  }
  int64_t blocks() const { return job.count * blocks_per_box(); }

  template <class Block>
  VABS_SHARED void run(Block& block) const {
    block.each([&](int thread, Registers&) {
      if (block.index == 0) {
        for (int i = thread; i < 3 * 256; i += kBlockThreads) workspace.table()[i] = table[i];
      }
      const int box = block.index / blocks_per_box();
      const int i = block.index % blocks_per_box() * kBlockThreads + thread;
      if (i < job.views.width + job.views.height) {
        const bool vertical = i >= job.views.width;
        weigh(box, vertical, vertical ? i - job.views.width : i);
      }
    });
  }

  VABS_SHARED void weigh(int index, bool vertical, int i) const {
    const Box box = job.box(index);
    const Axis axis((vertical ? box.y : box.x).size(), vertical ? job.views.height : job.views.width,
                    job.filter);
    const Span quads = quads_of(axis.window(i));
    QuadWeights* record = workspace.record(index, vertical, i);
    record[0] = {{quads.begin, quads.end}};
    record[1] = record[quads.size()] = {};
    axis.weigh(i, nullptr, [&](int pixel, int32_t weight) {
      record[1 + pixel / 4 - quads.begin].tap[pixel % 4] = weight;
    });
  }
};

// A block makes a tile of kWarp x kWarp result pixels. It takes the source in pieces of kWarp lines by
// kPieceQuads quads, so any scale fits in shared memory and the first pass's result never leaves it. In both
// passes a warp shares one output's weights and its lanes lie across the pass.
struct ResizeKernel {
  static constexpr int kPieceQuads = 64, kBandQuads = kWarp / 4, kOutputsPerWarp = kWarp / kWarps;

  // The spare word spreads a column over the memory banks.
  using Quads = uint32_t[3][kWarp + 1];
  using Sums = int32_t[kOutputsPerWarp][3];

  struct Shared {
    Quads piece[kPieceQuads], band[kBandQuads];
    uint8_t tile[kWarp][kWarp + 1][4];
  };
  struct Registers {
    Sums first, second;
  };

  // One pass of one tile.
  struct Pass {
    const QuadWeights* records;
    int64_t record_stride, step;  // `step` is the bytes between source pixels along the pass.
    int outputs, length;

    VABS_SHARED const QuadWeights* record(int i) const { return records + i * record_stride; }

    VABS_SHARED Span quads() const {
      return {Workspace::window(record(0)).begin, Workspace::window(record(outputs - 1)).end};
    }

    // Adds what the quads `held` in shared memory give to this thread's outputs.
    VABS_SHARED void accumulate(int thread, const Quads* lines, Span held, Sums& sums) const {
#pragma unroll
      for (int k = 0; k < kOutputsPerWarp; ++k) {
        const int i = thread / kWarp + k * kWarps;
        if (i >= outputs) continue;
        const Span window = Workspace::window(record(i));
        for (int q = greater(window.begin, held.begin); q < lesser(window.end, held.end); ++q) {
          const QuadWeights weights = record(i)[1 + q - window.begin];
          for (int c = 0; c < 3; ++c)
            add_quad<int32_t>(sums[k][c], lines[q - held.begin][c][thread % kWarp], weights);
        }
      }
    }
  };

  Resize job;
  Workspace workspace;

  VABS_SHARED int tiles_across() const { return ceil_div(job.views.width, kWarp); }
  VABS_SHARED int tiles() const { return tiles_across() * ceil_div(job.views.height, kWarp); }
  int64_t blocks() const { return job.count * tiles(); }

  template <class Block>
  VABS_SHARED void run(Block& block) const {
    const int view = block.index / tiles(), tile = block.index % tiles();
    const int top = tile / tiles_across() * kWarp, left = tile % tiles_across() * kWarp;
    const Box box = job.box(view);
    const bool swapped = job.vertical_first(box);
    const Pass first = pass(view, box, swapped, swapped ? top : left);
    const Pass second = pass(view, box, !swapped, swapped ? left : top);
    const Span along = first.quads(), across = second.quads();
    const uint8_t* corner = job.image.at(box.y.begin, box.x.begin);
    Shared& shared = block.shared;

    for (int band = across.begin; band < across.end; band += kBandQuads) {
      for (int piece = along.begin; piece < along.end; piece += kPieceQuads) {
        const Span held{piece, lesser(piece + kPieceQuads, along.end)};
        block.each([&](int thread, Registers&) {
          for (int i = thread; i < kPieceQuads * kWarp; i += kBlockThreads) {
            // Either way round, neighbouring threads read along the image's rows.
            const int q = swapped ? i / kWarp : i % kPieceQuads, lane = swapped ? i % kWarp : i / kPieceQuads;
            if (q >= held.size()) continue;
            const int pixel = 4 * (piece + q), line = lesser(4 * band + lane, second.length - 1);
            uint32_t quads[3];
            gather_quads(corner + line * second.step + pixel * first.step, first.step, first.length - pixel,
                         quads);
            for (int c = 0; c < 3; ++c) shared.piece[q][c][lane] = quads[c];
          }
        });
        block.each([&](int thread, Registers& r) { first.accumulate(thread, shared.piece, held, r.first); });
      }
      block.each([&](int thread, Registers& r) {
        drain(thread, r.first, [&](int output, int lane, int c, uint8_t level) {
          reinterpret_cast<uint8_t*>(&shared.band[lane / 4][c][output])[lane % 4] = level;
        });
      });
      block.each([&](int thread, Registers& r) {
        second.accumulate(thread, shared.band, {band, band + kBandQuads}, r.second);
      });
    }
    block.each([&](int thread, Registers& r) {
      drain(thread, r.second, [&](int output, int lane, int c, uint8_t level) {
        (swapped ? shared.tile[lane][output] : shared.tile[output][lane])[c] = level;
      });
    });
    block.each([&](int thread, Registers&) {
      const int x = thread % kWarp;
      if (left + x >= job.views.width) return;
      const int64_t column = job.views.column_offset(left + x);
      for (int y = thread / kWarp; y < lesser(kWarp, job.views.height - top); y += kWarps) {
        store(job.views.row_offset(view, top + y) + column, shared.tile[y][x]);
      }
    });
  }

  VABS_SHARED Pass pass(int view, Box box, bool vertical, int start) const {
    const QuadWeights* records = workspace.record(view, vertical, start);
    return {records, workspace.record(view, vertical, start + 1) - records, vertical ? job.image.stride : 3,
            lesser(kWarp, (vertical ? job.views.height : job.views.width) - start),
            (vertical ? box.y : box.x).size()};
  }

  // Hands a thread's finished sums to put(output, lane, channel, level), and zeroes them.
  template <class Put>
  VABS_SHARED static void drain(int thread, Sums& sums, Put put) {
    for (int k = 0; k < kOutputsPerWarp; ++k) {
      for (int c = 0; c < 3; ++c) {
        put(thread / kWarp + k * kWarps, thread % kWarp, c, to_level(sums[k][c]));
        sums[k][c] = 0;
      }
    }
  }

  VABS_SHARED void store(int64_t offset, const uint8_t* levels) const {
    const Views& views = job.views;
    for (int c = 0; c < 3; ++c, offset += views.channel_stride()) {
      const uint32_t* value = workspace.table() + 256 * c + levels[c];
      if (views.element_size == 1) static_cast<uint8_t*>(views.data)[offset] = levels[c];
      if (views.element_size == 2) static_cast<uint16_t*>(views.data)[offset] = uint16_t(*value);
      if (views.element_size == 4) static_cast<uint32_t*>(views.data)[offset] = *value;
    }
  }
};

// One warp copies one line.
struct RearrangeKernel {
  using Shared = Nothing;
  using Registers = Nothing;

  Rearrange job;

  int64_t blocks() const { return (job.lines() + kWarps - 1) / kWarps; }

  template <class Block>
  VABS_SHARED void run(Block& block) const {
    block.each([&](int thread, Registers&) {
      const int64_t line = int64_t{block.index} * kWarps + thread / kWarp;
      for (int column = 0; line < job.lines() && column < job.runs(); ++column) {
        const Rearrange::Run r = job.run(line, column);
        const uintptr_t alignment = uintptr_t(r.from) | uintptr_t(r.to) | uintptr_t(r.bytes);
        if (alignment % 16 == 0) {
          copy<QuadWeights>(r, thread % kWarp);
        } else if (alignment % 4 == 0) {
          copy<uint32_t>(r, thread % kWarp);
        } else {
          copy<uint8_t>(r, thread % kWarp);
        }
      }
    });
  }

  template <class Word>
  VABS_SHARED static void copy(Rearrange::Run r, int lane) {
    const Word* __restrict__ from = reinterpret_cast<const Word*>(r.from);
    Word* __restrict__ to = reinterpret_cast<Word*>(r.to);
    for (int i = lane; i < r.bytes / int(sizeof(Word)); i += kWarp) to[i] = from[i];
  }
};

// Calls launch(kernel) for each kernel of a resize, in order.
template <class Launch>
void launch_resize(const Resize& job, void* memory, Launch launch) {
  WeighKernel weigh{job, Workspace(job, memory), {}};
  if (job.table) std::memcpy(weigh.table, job.table, sizeof weigh.table);
  for (int64_t first = 0; first < job.count; first += kBoxesPerLaunch) {
    Resize& part = weigh.job;
    part.boxes = job.boxes + 4 * first;
    part.count = lesser<int64_t>(job.count - first, kBoxesPerLaunch);
    part.views.data =
        static_cast<char*>(job.views.data) + job.views.row_offset(first, 0) * job.views.element_size;
    launch(weigh);
    launch(ResizeKernel{part, weigh.workspace});
  }
}

}  // namespace vabs
