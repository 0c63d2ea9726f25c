#include "kernels/cuda/probe.h"

#define VR_QUOTE_EXPANDED(...) #__VA_ARGS__
#define VR_QUOTE(...) VR_QUOTE_EXPANDED(__VA_ARGS__)

namespace vecreduce::kernels::cuda {
namespace {

__global__ void Nothing() {}

}  // namespace

cudaError_t ProbeKernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, Nothing);
}

const char* CompiledArchitectures() { return VR_QUOTE(__CUDA_ARCH_LIST__); }

}  // namespace vecreduce::kernels::cuda
