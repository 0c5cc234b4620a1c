#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "image_blocks.h"
#include "../parallel.h"

namespace py = pybind11;

namespace vabs {

#ifndef VABS_WITH_CUDA
bool cuda_usable(int) { return false; }
void resize_cuda(const Resize&, void*, int, uintptr_t) { throw std::logic_error("built without CUDA"); }
void rearrange_cuda(const Rearrange&, int, uintptr_t) { throw std::logic_error("built without CUDA"); }
#endif

namespace {

// This says where a kernel runs. `path` is "cuda" or one of image_paths().
struct Launch {
  std::string path;
  int threads, device;
  uintptr_t stream;
};

// Lists the CPU paths that this processor can run, fastest first.
std::vector<std::string> image_paths() {
  std::vector<std::string> paths;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    paths.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2")) paths.push_back("avx2");
#endif
  paths.push_back("portable");
#ifdef VABS_SIMULATE_CUDA
  paths.push_back("simulated-cuda");
#endif
  return paths;
}

void resize(const Resize& job, uintptr_t workspace, const Launch& on) {
  void* memory = reinterpret_cast<void*>(workspace);
  if (on.path == "cuda") return resize_cuda(job, memory, on.device, on.stream);
#ifdef VABS_SIMULATE_CUDA
  if (on.path == "simulated-cuda") return resize_simulated(job, memory);
#endif
#ifdef __x86_64__
  if (on.path == "avx512") return resize_avx512(job, on.threads);
  if (on.path == "avx2") return resize_avx2(job, on.threads);
#endif
  resize_portable(job, on.threads);
}

int64_t workspace_bytes(const Resize& job, const Launch& on) {
  bool runs_cuda_kernels = on.path == "cuda";
#ifdef VABS_SIMULATE_CUDA
  runs_cuda_kernels |= on.path == "simulated-cuda";
#endif
  return runs_cuda_kernels ? Workspace(job, nullptr).bytes(job.count) : 0;
}

void rearrange(const Rearrange& job, const Launch& on) {
  if (on.path == "cuda") return rearrange_cuda(job, on.device, on.stream);
#ifdef VABS_SIMULATE_CUDA
  if (on.path == "simulated-cuda") return rearrange_simulated(job);
#endif
  constexpr int64_t kLinesPerTask = 128;
  parallel_for((job.lines() + kLinesPerTask - 1) / kLinesPerTask, on.threads, [&](int64_t task) {
    for (int64_t line = task * kLinesPerTask; line < lesser((task + 1) * kLinesPerTask, job.lines());
         ++line) {
      for (int column = 0; column < job.runs(); ++column) {
        const Rearrange::Run run = job.run(line, column);
        std::memcpy(run.to, run.from, run.bytes);
      }
    }
  });
}

}  // namespace

void bind_image(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  module.def("image_paths", &image_paths);
  module.def("cuda_usable", &cuda_usable);

  py::enum_<Filter>(module, "Filter").value("bicubic", Filter::bicubic).value("lanczos", Filter::lanczos);
  py::enum_<VerticalFirst>(module, "VerticalFirst")
      .value("slivers", VerticalFirst::slivers)
      .value("tall", VerticalFirst::tall);

  py::class_<Launch>(module, "Launch").def(py::init<std::string, int, int, uintptr_t>());
  py::class_<Image>(module, "Image").def(py::init([](uintptr_t data, int height, int width, int64_t stride) {
    return Image{reinterpret_cast<const uint8_t*>(data), height, width, stride};
  }));
  py::class_<Views>(module, "Views")
      .def(py::init([](uintptr_t data, int height, int width, int patch, int merge, int element_size) {
        return Views{reinterpret_cast<void*>(data), height, width, patch, merge, element_size};
      }));
  py::class_<Resize>(module, "Resize")
      .def(py::init([](Image image, uintptr_t boxes, int64_t count, Filter filter, VerticalFirst order,
                       Views views, uintptr_t table) {
        return Resize{image, reinterpret_cast<const int64_t*>(boxes), count, filter, order,
                      views, reinterpret_cast<const int32_t*>(table)};
      }))
      .def("workspace_bytes", &workspace_bytes)
      .def("run", &resize, Unlocked());
  py::class_<Rearrange>(module, "Rearrange")
      .def(py::init(
          [](Image image, uintptr_t permutations, int64_t count, int rows, int columns, uintptr_t out) {
            return Rearrange{image,   reinterpret_cast<const int64_t*>(permutations),
                             count,   rows,
                             columns, reinterpret_cast<uint8_t*>(out)};
          }))
      .def("run", &rearrange, Unlocked());
}

}  // namespace vabs
