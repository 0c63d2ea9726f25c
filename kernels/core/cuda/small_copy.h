// Moves a few bytes by a kernel. Between other kernels, that spares the stream a turn to the copy
// engine and back, and the host a second path through the driver.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace vecreduce::kernels::cuda {

inline constexpr size_t kMostSmallCopyBytes = 16 << 10;

// Each side is device or pinned memory. Without `from`, it sets every byte to `value`.
cudaError_t StartSmallCopy(void* to, const void* from, uint8_t value, size_t bytes,
                           cudaStream_t stream);

}  // namespace vecreduce::kernels::cuda
