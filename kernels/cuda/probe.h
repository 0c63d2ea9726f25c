#pragma once

#include <cuda_runtime_api.h>

namespace vecreduce::kernels::cuda {

// Succeeds if this build has code that the current card can run.
cudaError_t ProbeKernels();

// The architectures that it was compiled for, as in "750,900".
const char* CompiledArchitectures();

}  // namespace vecreduce::kernels::cuda
