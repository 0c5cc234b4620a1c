// The CPU resize, compiled once for each instruction set.
//
// A vector holds one quad from each of kLanes lines that lie across the pass: rows in the horizontal pass,
// columns in the vertical one. All lanes then take the same weights, and one loop serves both passes.
//
// The including file defines VABS_TARGET and, in vabs's unnamed namespace:
//   kLanes, Vec            a vector of kLanes int32_t
//   pack(weights)          weights recoded for Sum
//   Sum                    add(quads, packed weights), and total()
//   narrow(v)              four vectors clamped to bytes; each 16 bytes hold four lanes of each in turn
//   interleave(rows, out)  quads down four rows of bytes, in the order that narrow undoes
//   transpose(p, stride, rgb)  quads of four pixels in kLanes rows; may read 16 bytes of each row
//   look_up(table, levels) table[level] for each lane
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>

#include "../parallel.h"
#include "resize_plan.h"

namespace vabs {
namespace {

constexpr int kVecBytes = 4 * kLanes;
constexpr int kBandQuads = kLanes / 4;  // A band is kLanes rows.

struct alignas(kVecBytes) Rgb {
  Vec channel[3];
};

// This accesses a whole vector at any address. GCC would split a memcpy of 32 bytes in two.
typedef int32_t LooseVec __attribute__((vector_size(kVecBytes), aligned(1), may_alias));

VABS_TARGET inline void store(void* to, Vec v) { *static_cast<LooseVec*>(to) = v; }

VABS_TARGET inline Vec load(const void* from, int bytes) {
  if (bytes == kVecBytes) return *static_cast<const LooseVec*>(from);
  Vec v = {};
  std::memcpy(&v, from, bytes);
  return v;
}

VABS_TARGET inline Vec levels_of(const Sum& sum) { return (sum.total() + kHalfLevel) >> kWeightBits; }

// Returns one unclamped output pixel in each lane. Quad q is at lines[(q & wrap) * step].
VABS_TARGET inline Rgb convolve(const Rgb* lines, int64_t step, int wrap, Span quads,
                                const QuadWeights* weights) {
  Sum red, green, blue;
  for (int q = quads.begin; q < quads.end; ++q, ++weights) {
    const Rgb& in = lines[(q & wrap) * step];
    red.add(in.channel[0], *weights);
    green.add(in.channel[1], *weights);
    blue.add(in.channel[2], *weights);
  }
  return {{levels_of(red), levels_of(green), levels_of(blue)}};
}

// Computes a band's output columns x to x + 3. In each channel, word 4 * q + i is quad q of column x + i.
VABS_TARGET inline Rgb convolve_columns(const Rgb* band, const Taps& taps, int x) {
  Vec columns[3][4];
  for (int i = 0; i < 4; ++i) {
    const int column = std::min(x + i, int(taps.windows.size()) - 1);
    const Rgb pixel = convolve(band, 1, -1, taps.windows[column], taps.of(column));
    for (int c = 0; c < 3; ++c) columns[c][i] = pixel.channel[c];
  }
  return {{narrow(columns[0]), narrow(columns[1]), narrow(columns[2])}};
}

// The horizontal pass over a band. Writes kBandQuads lines of quads down the rows, `step` apart.
VABS_TARGET void horizontal_pass(const Rgb* band, const Taps& taps, Rgb* out, int64_t step) {
  for (int x = 0; x < int(taps.windows.size()); x += 4) {
    const Rgb columns = convolve_columns(band, taps, x);
    for (int q = 0; q < kBandQuads; ++q) {
      for (int c = 0; c < 3; ++c) {
        std::memcpy(reinterpret_cast<char*>(&out[q * step + x / kLanes].channel[c]) + 4 * (x % kLanes),
                    reinterpret_cast<const char*>(&columns.channel[c]) + 16 * q, 16);
      }
    }
  }
}

// Fills band[q] for each q in `quads` from the kLanes rows at `top`, never reading outside the image.
VABS_TARGET void load_band(const Image& image, int top, Span quads, Rgb* band) {
  const int rows = std::min(kLanes, image.height - top);
  const int whole = rows == kLanes ? std::min(quads.end, (image.width - 2) / 4) : 0;
  int q = quads.begin;
  for (; q < whole; ++q) transpose(image.at(top, 4 * q), image.stride, band[q].channel);
  for (; q < quads.end; ++q) {
    uint8_t padded[kLanes][16] = {};
    const int bytes = 3 * std::min(4, image.width - 4 * q);
    for (int row = 0; row < rows; ++row) std::memcpy(padded[row], image.at(top + row, 4 * q), bytes);
    transpose(padded[0], 16, band[q].channel);
  }
}

// Takes a result row a vector of levels at a time, and stores it in the views' type and layout.
class RowWriter {
 public:
  explicit RowWriter(const Resize& job)
      : views_(job.views),
        table_(job.table),
        padded_width_(ceil_div(views_.width, kLanes) * kLanes),
        words_(3 * padded_width_) {
    if (views_.element_size == 1) return;
    for (int x = 0; x < views_.width; x += views_.patch) patch_offsets_.push_back(views_.column_offset(x));
  }

  VABS_TARGET void put(int x, const Rgb& levels) {
    const Vec* c = levels.channel;
    if (views_.element_size == 1) {
      store(&words_[x], c[0] | c[1] << 8 | c[2] << 16);
    } else {
      for (int i = 0; i < 3; ++i) store(&words_[i * padded_width_ + x], look_up(table_ + 256 * i, c[i]));
    }
  }

  VABS_TARGET void finish(int64_t view, int y) {
    const int64_t offset = views_.row_offset(view, y);
    if (views_.element_size == 1) store_bytes(static_cast<uint8_t*>(views_.data) + offset);
    if (views_.element_size == 2) store_patches(static_cast<uint16_t*>(views_.data) + offset);
    if (views_.element_size == 4) store_patches(static_cast<int32_t*>(views_.data) + offset);
  }

 private:
  VABS_TARGET void store_bytes(uint8_t* out) const {
    const int32_t* pixels = words_.data();
    const int last = views_.width - 1;
    // Each copy writes a fourth byte, which the next pixel overwrites.
    for (int x = 0; x < last; ++x) std::memcpy(out + 3 * x, pixels + x, 4);
    std::memcpy(out + 3 * last, pixels + last, 3);
  }

  template <class T>
  VABS_TARGET void store_patches(T* out) const {
    const int patch = views_.patch;
    for (int c = 0; c < 3; ++c) {
      const int32_t* from = &words_[c * padded_width_];
      for (const int64_t offset : patch_offsets_) {
        T* to = out + offset + c * views_.channel_stride();
        __builtin_prefetch(to + patch, 1, 2);  // The hardware prefetcher would miss the next row.
        if (patch < 8) {
          std::copy_n(from, patch, to);
        } else {  // Only whole vectors are stored, so the last one overlaps the one before.
          for (int i = 0; i < patch - 8; i += 8) store_eight(from + i, to + i);
          store_eight(from + patch - 8, to + patch - 8);
        }
        from += patch;
      }
    }
  }

  template <class T>
  VABS_TARGET static void store_eight(const int32_t* from, T* to) {
    T elements[8];
    for (int i = 0; i < 8; ++i) elements[i] = T(from[i]);
    std::memcpy(to, elements, sizeof elements);
  }

  const Views views_;
  const int32_t* table_;
  const int padded_width_;
  std::vector<int32_t> words_;
  std::vector<int64_t> patch_offsets_;
};

// Makes rows [first, last) of the plan in one sweep down the image. Each band is read once for all strips,
// and each strip keeps only the rows that a window still needs, so the work stays in cache.
VABS_TARGET void resize_horizontal_first(const Plan& plan, const Row* first, const Row* last) {
  struct Ring {
    Span bands{INT_MAX, 0};
    int quads = kBandQuads;  // A power of two.
    std::vector<Rgb> lines;
  };
  const Resize& job = plan.job;
  std::vector<Ring> rings(plan.horizontal_first.size());
  int band_index = INT_MAX;
  for (const Row* row = first; row != last; ++row) {
    Ring& ring = rings[row->strip];
    const Span bands{row->quads.begin / kBandQuads, ceil_div(row->quads.end, kBandQuads)};
    ring.bands = {std::min(ring.bands.begin, bands.begin), bands.end};
    while (ring.quads < bands.size() * kBandQuads) ring.quads *= 2;
    band_index = std::min(band_index, bands.begin);
  }

  const int64_t step = ceil_div(job.views.width, kLanes);
  std::vector<Rgb> band(ceil_div(job.image.width, 4));
  RowWriter writer(job);
  for (const Row* row = first; row != last; ++band_index) {
    int loaded = 0;
    for (size_t s = 0; s < rings.size(); ++s) {
      Ring& ring = rings[s];
      if (band_index == ring.bands.end) ring.lines = std::vector<Rgb>();
      if (band_index < ring.bands.begin || band_index >= ring.bands.end) continue;
      ring.lines.resize(ring.quads * step);
      const Span columns = plan.horizontal_first[s].along, quads = quads_of(columns);
      load_band(job.image, band_index * kLanes, {std::max(loaded, quads.begin), quads.end}, band.data());
      loaded = std::max(loaded, quads.end);
      horizontal_pass(&band[quads.begin], plan.across_columns(columns),
                      &ring.lines[(band_index * kBandQuads & (ring.quads - 1)) * step], step);
    }
    for (; row != last && row->quads.end <= (band_index + 1) * kBandQuads; ++row) {
      const Ring& ring = rings[row->strip];
      const QuadWeights* weights = plan.across_rows(job.box(row->view).y).of(row->y);
      for (int i = 0; i < step; ++i) {
        Rgb levels = convolve(&ring.lines[i], step, ring.quads - 1, row->quads, weights);
        for (Vec& v : levels.channel) {
          v = v < 0 ? 0 : v;
          v = v > 255 ? 255 : v;
        }
        writer.put(i * kLanes, levels);
      }
      writer.finish(row->view, row->y);
    }
  }
}

// Computes `count` bytes of a vertical pass straight from the image's rows. It always writes a whole vector.
VABS_TARGET inline void convolve_bytes(const std::vector<const uint8_t*>& rows, const QuadWeights* weights,
                                       int offset, int count, uint8_t* out) {
  Sum sums[4];
  for (size_t row = 0; row < rows.size(); row += 4, ++weights) {
    Vec bytes[4], quads[4];
    for (int i = 0; i < 4; ++i) bytes[i] = load(rows[row + i] + offset, count);
    interleave(bytes, quads);
    for (int i = 0; i < 4; ++i) sums[i].add(quads[i], *weights);
  }
  const Vec levels[4] = {levels_of(sums[0]), levels_of(sums[1]), levels_of(sums[2]), levels_of(sums[3])};
  store(out + offset, narrow(levels));
}

// Makes result rows `ys` of every view in a strip, a band at a time.
VABS_TARGET void resize_vertical_first(const Plan& plan, const Strip& strip, Span ys) {
  const Resize& job = plan.job;
  const Taps& taps = plan.across_rows(strip.along);
  const int left = strip.across.begin / 4 * 4, width = strip.across.end - left;
  const int64_t stride = ceil_div(3 * width, kVecBytes) * kVecBytes, step = ceil_div(job.views.width, kLanes);
  std::vector<uint8_t> shrunk(kLanes * stride);
  std::vector<Rgb> band(ceil_div(width, 4)), lines(kBandQuads * step);
  std::vector<const uint8_t*> rows;
  RowWriter writer(job);
  for (int top = ys.begin; top < ys.end; top += kLanes) {
    const int height = std::min(kLanes, ys.end - top);
    for (int y = 0; y < height; ++y) {
      const Span quads = taps.windows[top + y];
      rows.clear();
      for (int row = 4 * quads.begin; row < 4 * quads.end; ++row) {
        rows.push_back(job.image.at(std::min(strip.along.begin / 4 * 4 + row, strip.along.end - 1), left));
      }
      const QuadWeights* weights = taps.of(top + y);
      uint8_t* out = &shrunk[y * stride];
      int done = 0;
      for (; done + kVecBytes <= 3 * width; done += kVecBytes) {
        convolve_bytes(rows, weights, done, kVecBytes, out);
      }
      if (done < 3 * width) convolve_bytes(rows, weights, done, 3 * width - done, out);
    }
    load_band({shrunk.data(), kLanes, width, stride}, 0, {0, int(band.size())}, band.data());
    for (const int64_t view : strip.views) {
      const Span columns = job.box(view).x;
      horizontal_pass(&band[(columns.begin - left) / 4], plan.across_columns(columns), lines.data(), step);
      for (int y = 0; y < height; ++y) {
        for (int i = 0; i < step; ++i) {
          Rgb levels = lines[y / 4 * step + i];
          for (Vec& v : levels.channel) v = v >> 8 * (y % 4) & 255;
          writer.put(i * kLanes, levels);
        }
        writer.finish(view, top + y);
      }
    }
  }
}

void resize(const Resize& job, int threads) {
  const Plan plan(job, pack, threads);
  // Two parts per thread even out the load. More would repeat too many of the rows where parts meet.
  const int parts = threads > 1 ? 2 * threads : 1;

  const int64_t rows = plan.rows.size(), sweeps = std::min<int64_t>(parts, rows);
  parallel_for(sweeps, threads, [&](int64_t i) {
    resize_horizontal_first(plan, plan.rows.data() + rows * i / sweeps,
                            plan.rows.data() + rows * (i + 1) / sweeps);
  });

  const int height = job.views.height, part_height = ceil_div(height, parts * kLanes) * kLanes;
  const int cuts = ceil_div(height, part_height);
  parallel_for(plan.vertical_first.size() * cuts, threads, [&](int64_t i) {
    const int top = int(i % cuts) * part_height;
    resize_vertical_first(plan, plan.vertical_first[i / cuts], {top, std::min(top + part_height, height)});
  });
}

}  // namespace
}  // namespace vabs
