#include <cuda/std/chrono>

#include "kernels/core/cuda/context.h"
#include "tests/gpu_fault/bad_kernel.h"

namespace vecreduce::test {
namespace {

__global__ void Write(int* to) { *to = 1; }

__global__ void Overstay() {
  using Clock = cuda::std::chrono::system_clock;
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < cuda::std::chrono::seconds(2)) __nanosleep(100'000);
}

}  // namespace

void Launch(BadKernel kernel, kernels::cuda::Context& context) {
  switch (kernel) {
    case BadKernel::kWriteToNull:
      return context.Start(Write, 1, 1, 0, static_cast<int*>(nullptr));
    case BadKernel::kOverstay:
      return context.Start(Overstay, 1, 1, 0);
    case BadKernel::kTooManyThreads:
      return context.Start(Overstay, 1, 2048, 0);
  }
}

}  // namespace vecreduce::test
