#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "image_blocks.h"

namespace vabs {
namespace {

template <class Kernel>
struct DeviceBlock {
  int index;
  typename Kernel::Shared& shared;
  typename Kernel::Registers registers;

  template <class Step>
  __device__ void each(Step step) {
    step(int(threadIdx.x), registers);
    __syncthreads();
  }
};

// Three blocks per multiprocessor hide each other's load latency. Without the bound, only two would fit.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, 3) run_blocks(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  DeviceBlock<Kernel> block{int(blockIdx.x), shared, {}};
  kernel.run(block);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Kernel>
void launch(const Kernel& kernel, uintptr_t stream) {
  run_blocks<<<unsigned(kernel.blocks()), kBlockThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(kernel);
  check(cudaGetLastError());
}

}  // namespace

// Returns false if the driver is older than this build's runtime, or the card than its oldest target.
bool cuda_usable(int device) {
  cudaFuncAttributes attributes;
  const bool usable = cudaSetDevice(device) == cudaSuccess &&
                      cudaFuncGetAttributes(&attributes, run_blocks<ResizeKernel>) == cudaSuccess;
  cudaGetLastError();
  return usable;
}

void resize_cuda(const Resize& job, void* workspace, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  launch_resize(job, workspace, [&](const auto& kernel) { launch(kernel, stream); });
}

void rearrange_cuda(const Rearrange& job, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  launch(RearrangeKernel{job}, stream);
}

}  // namespace vabs
