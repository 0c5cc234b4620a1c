// The image ops' arguments, as the CPU and the CUDA kernels both see them.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define VABS_SHARED __host__ __device__
#else
#define VABS_SHARED
#endif

namespace vabs {

template <class T>
VABS_SHARED constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
VABS_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
VABS_SHARED constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

VABS_SHARED constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An image is rows of packed RGB bytes, which start `stride` bytes apart.
struct Image {
  const uint8_t* data;
  int height, width;
  int64_t stride;

  VABS_SHARED const uint8_t* at(int y, int x) const { return data + y * stride + 3 * x; }
};

struct Span {
  int begin, end;

  VABS_SHARED int size() const { return end - begin; }
};

struct Box {
  Span x, y;
};

// The output is laid out as (view, block row, block column, patch row, patch column, channel, row, column).
// A block is merge x merge patches. With patch = merge = 1, the layout is NHWC.
struct Views {
  void* data;
  int height, width, patch, merge;
  int element_size;  // 1 stores grey levels; 2 and 4 store their entries in a 3 x 256 table.

  VABS_SHARED int64_t channel_stride() const { return int64_t{patch} * patch; }

  VABS_SHARED int64_t row_offset(int64_t view, int y) const {
    const int64_t side = patch * merge;
    const int64_t block_top = view * height + y - y % (patch * merge);
    return 3 * (block_top * width + y / patch % merge * side * patch) + int64_t{y % patch} * patch;
  }

  VABS_SHARED int64_t column_offset(int x) const {
    const int64_t patches = int64_t{x / (patch * merge)} * merge * merge + x / patch % merge;
    return 3 * patches * channel_stride() + x % patch;
  }
};

enum class Filter { bicubic, lanczos };

// Pillow rounds to bytes between its two passes, so their order shows in the result. Its releases differ
// on which crops take the vertical pass first.
enum class VerticalFirst { slivers, tall };

struct Resize {
  Image image;
  const int64_t* boxes;
  int64_t count;
  Filter filter;
  VerticalFirst order;
  Views views;
  const int32_t* table;  // The table is in host memory. Each word holds an element's bits.

  // Nothing checks boxes that lie in device memory, so any four numbers must give a readable box.
  VABS_SHARED Box box(int64_t index) const {
    const int64_t* b = boxes + 4 * index;
    return {inside(b[0], b[2], image.width), inside(b[1], b[3], image.height)};
  }

  VABS_SHARED bool vertical_first(Box b) const {
    const int rows_lost = b.y.size() - views.height, columns_lost = b.x.size() - views.width;
    if (rows_lost <= 0) return false;
    return order == VerticalFirst::tall ? rows_lost > 2 * columns_lost : b.y.size() > 100 * b.x.size();
  }

  VABS_SHARED static Span inside(int64_t begin, int64_t end, int length) {
    begin = clamp<int64_t>(begin, 0, length - 1);
    return {int(begin), int(clamp<int64_t>(end, begin + 1, length))};
  }
};

struct Rearrange {
  Image image;
  const int64_t* permutations;
  int64_t count;
  int rows, columns;
  uint8_t* out;

  struct Run {
    const uint8_t* from;
    uint8_t* to;
    int bytes;
  };

  // A line is one row of one result. It is copied in runs: one for each piece, then the remainder.
  VABS_SHARED int64_t lines() const { return count * image.height; }
  VABS_SHARED int runs() const { return columns + 1; }

  VABS_SHARED Run run(int64_t line, int column) const {
    const int piece_height = image.height / rows, piece_width = image.width / columns;
    int y = int(line % image.height), x = column * piece_width;
    uint8_t* to = out + 3 * (line * image.width + x);
    if (column == columns) return {image.at(y, x), to, 3 * (image.width - x)};
    if (y < rows * piece_height) {
      const int64_t pieces = int64_t{rows} * columns, place = int64_t{y / piece_height} * columns + column;
      const int64_t piece = clamp<int64_t>(permutations[line / image.height * pieces + place], 0, pieces - 1);
      y = int(piece / columns) * piece_height + y % piece_height;
      x = int(piece % columns) * piece_width;
    }
    return {image.at(y, x), to, 3 * piece_width};
  }
};

void resize_portable(const Resize& job, int threads);
void resize_avx2(const Resize& job, int threads);
void resize_avx512(const Resize& job, int threads);

bool cuda_usable(int device);
void resize_cuda(const Resize& job, void* workspace, int device, uintptr_t stream);
void rearrange_cuda(const Rearrange& job, int device, uintptr_t stream);

// Only a test build defines these. They run the CUDA kernels' code on the host, thread by thread.
void resize_simulated(const Resize& job, void* workspace);
void rearrange_simulated(const Rearrange& job);

}  // namespace vabs
