#include <pybind11/pybind11.h>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace vabs {
void bind_image(pybind11::module_& module);
void bind_layers(pybind11::module_& module);
void bind_integers(pybind11::module_& module);
}  // namespace vabs

PYBIND11_MODULE(_native, module) {
  module.doc() = "Kernels on raw addresses. The wrappers in vabs_fast.ops check every argument.";
  vabs::bind_image(module);
  vabs::bind_layers(module);
  vabs::bind_integers(module);
  module.def("release_team", [] {
#ifdef _OPENMP
    omp_pause_resource_all(omp_pause_soft);
#endif
  });
}
