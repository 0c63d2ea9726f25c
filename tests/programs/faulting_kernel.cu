#include <cuda_runtime.h>

namespace vecreduce::test {
namespace {

__global__ void WriteTo(int* address) { *address = 1; }

}  // namespace

// An illegal address is a sticky error: every later CUDA call of the process fails.
void RunFaultingKernel() {
  WriteTo<<<1, 1>>>(nullptr);
  cudaDeviceSynchronize();
}

}  // namespace vecreduce::test
