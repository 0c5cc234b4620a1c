#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <tuple>

#include "integer.h"

namespace py = pybind11;

namespace vabs {

// Tensors arrive as addresses; vabs_fast.ops checks their shapes and keeps them alive.
void bind_integers(py::module_& module) {
#ifdef VABS_INTEGERS
  using namespace integer;
  using Weight = std::tuple<uintptr_t, uintptr_t, int64_t, int64_t, int>;
  using Strided = std::tuple<uintptr_t, int64_t, int>;
  static constexpr auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  static constexpr auto packed = [](const Weight& weight) {
    const auto [panels, steps, outputs, depth, bits] = weight;
    return Packed{reinterpret_cast<int16_t*>(panels), floats(steps), outputs, depth, bits};
  };
  static constexpr auto heads = [](const Strided& tensor) {
    const auto [data, stride, count] = tensor;
    return Heads{floats(data), stride, count};
  };
  const py::call_guard<py::gil_scoped_release> no_gil;

  const bool vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  static const Kernels& kernels = vnni && !std::getenv("VABS_AVX2") ? kAvx512 : kAvx2;
  for (const char* name : {"HAS_INT8", "HAS_INT16"})
    module.attr(name) = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  module.def(
      "integer_pack",
      [](uintptr_t rows, Weight weight, int threads) {
        kernels.pack(reinterpret_cast<const float* const*>(rows), packed(weight), threads);
      },
      no_gil);
  module.def(
      "integer_linear",
      [](uintptr_t x, int64_t rows, Weight weight, uintptr_t bias, int activation, uintptr_t out,
         int64_t width, int threads) {
        kernels.linear(
            {floats(x), rows, packed(weight), floats(bias), Activation(activation), floats(out), width},
            threads);
      },
      no_gil);
  module.def(
      "integer_attend",
      [](Strided q, Strided k, Strided v, int dim, uintptr_t query_starts, uintptr_t key_starts, int segments,
         uintptr_t key_rows, bool causal, int score_bits, uintptr_t out, int threads) {
        kernels.attend({heads(q), heads(k), heads(v), dim, reinterpret_cast<int32_t*>(query_starts),
                        reinterpret_cast<int32_t*>(key_starts), segments,
                        reinterpret_cast<int64_t*>(key_rows), causal, score_bits, floats(out)},
                       threads);
      },
      no_gil);
#else
  module.attr("HAS_INT8") = false;
  module.attr("HAS_INT16") = false;
#endif
}

}  // namespace vabs
