// The steps between a block's matrix products, in float32, each in one pass over memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "parallel.h"

// The loops are plain, and the loader picks the widest vectors that the CPU has.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif

namespace vabs {
namespace {

// A zero address is an absent tensor.
float* floats(uintptr_t address, int64_t offset = 0) {
  return address ? reinterpret_cast<float*>(address) + offset : nullptr;
}

template <class Body>
void for_rows(int64_t rows, int64_t width, int threads, const Body& body) {
  const int64_t step = 1 + (32 << 10) / width;  // So many rows are enough work for a thread.
  parallel_for((rows + step - 1) / step, threads, [&](int64_t job) {
    for (int64_t row = job * step; row < std::min(rows, (job + 1) * step); ++row) body(row);
  });
}

inline float inverse_deviation(const float* x, int64_t width, float mean, float eps) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += (x[i] - mean) * (x[i] - mean);
  return 1 / std::sqrt(squares / width + eps);
}

WIDEST void add_norm_row(const float* x, const float* residual, const float* weight, const float* bias,
                         float eps, int64_t width, float* normed, float* total) {
  if (residual) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) total[i] = x[i] + residual[i];
    x = total;
  }
  float sum = 0;
  if (bias) {
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += x[i];
  }
  const float mean = sum / width, scale = inverse_deviation(x, width, mean, eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) normed[i] = (x[i] - mean) * scale * weight[i];
  if (bias) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) normed[i] += bias[i];
  }
}

WIDEST void rotate_token(const float* x, int64_t heads, int64_t half, const float* cos, const float* sin,
                         const float* weight, float eps, float* out) {
  for (int64_t head = 0; head < heads; ++head, x += 2 * half, out += 2 * half) {
    const float* in = x;
    if (weight) {
      const float scale = inverse_deviation(x, 2 * half, 0, eps);
#pragma omp simd
      for (int64_t i = 0; i < 2 * half; ++i) out[i] = x[i] * scale * weight[i];
      in = out;
    }
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      const float low = in[i], high = in[half + i];
      out[i] = low * cos[i] - high * sin[i];
      out[half + i] = high * cos[i] + low * sin[i];
    }
  }
}

void add_norm(std::array<uintptr_t, 6> tensors, std::array<int64_t, 2> shape, float eps, int threads) {
  for_rows(shape[0], shape[1], threads, [&](int64_t row) {
    const auto [x, residual, weight, bias, normed, total] = tensors;
    const int64_t width = shape[1], at = row * width;
    add_norm_row(floats(x, at), floats(residual, at), floats(weight), floats(bias), eps, width,
                 floats(normed, at), floats(total, at));
  });
}

void rotate(std::array<uintptr_t, 5> tensors, std::array<int64_t, 3> shape, int64_t stride, float eps,
            int threads) {
  for_rows(shape[0], shape[1] * shape[2], threads, [&](int64_t token) {
    const auto [x, cos, sin, weight, out] = tensors;
    const int64_t heads = shape[1], half = shape[2] / 2;
    rotate_token(floats(x, token * stride), heads, half, floats(cos, token * half), floats(sin, token * half),
                 floats(weight), eps, floats(out, token * heads * 2 * half));
  });
}

}  // namespace

void bind_layers(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> no_gil;
  module.def("add_norm", &add_norm, no_gil);
  module.def("rotate", &rotate, no_gil);
}

}  // namespace vabs
