// Runs the CUDA kernels on the host, so that their indexing is tested where there is no GPU. It is part of
// the extension only in a build with VABS_SIMULATE_CUDA, where it adds the image path "simulated-cuda".
#include <memory>

#include "image_blocks.h"

namespace vabs {
namespace {

template <class Kernel>
struct HostBlock {
  int index;
  typename Kernel::Shared shared;
  typename Kernel::Registers registers[kBlockThreads];

  // Odd blocks go backwards, which shows up a thread that depends on another within one step.
  template <class Step>
  void each(Step step) {
    for (int i = 0; i < kBlockThreads; ++i) {
      const int thread = index % 2 ? kBlockThreads - 1 - i : i;
      step(thread, registers[thread]);
    }
  }
};

template <class Kernel>
void simulate(const Kernel& kernel) {
  for (int index = 0; index < kernel.blocks(); ++index) {
    const auto block = std::make_unique<HostBlock<Kernel>>();
    block->index = index;
    std::memset(&block->shared, 0xa5, sizeof block->shared);  // A GPU does not clear shared memory.
    kernel.run(*block);
  }
}

}  // namespace

void resize_simulated(const Resize& job, void* workspace) {
  launch_resize(job, workspace, [](const auto& kernel) { simulate(kernel); });
}

void rearrange_simulated(const Rearrange& job) { simulate(RearrangeKernel{job}); }

}  // namespace vabs
