#pragma once

#include <cuda_runtime_api.h>

namespace vecreduce::kernels::cuda {

// Succeeds if this build has code that the current card can run.
cudaError_t ProbeKernels();

// The compute capability that the running code was compiled for, which may be below the card's.
int RunningArchitecture();

// The architectures that this build was compiled for, as in "750,900".
const char* CompiledArchitectures();

}  // namespace vecreduce::kernels::cuda
