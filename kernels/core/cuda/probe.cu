#include "kernels/core/cuda/probe.h"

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

int RunningArchitecture() {
  static const int architecture = [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, Nothing) == cudaSuccess ? attributes.ptxVersion : 0;
  }();
  return architecture;
}

const char* CompiledArchitectures() { return VR_QUOTE(__CUDA_ARCH_LIST__); }

}  // namespace vecreduce::kernels::cuda
