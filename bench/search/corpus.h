// The benchmark's rows. The device makes them, and the host makes some again to check answers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"

namespace vecreduce::bench {

struct RowSource {
  int64_t width = 768;
  // Bell-shaped elements with a deviation of 1.
  float mean = 0;
  // Or these rows, and after them, blends of two of them.
  const Float16* samples = nullptr;
  int64_t sample_count = 0;

  VR_HOST_DEVICE static uint64_t Hash(int64_t number) {
    auto bits = static_cast<uint64_t>(number + 1) * 0x9e37'79b9'7f4a'7c15U;
    bits = (bits ^ (bits >> 30)) * 0xbf58'476d'1ce4'e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d0'49bb'1331'11ebU;
    return bits ^ (bits >> 31);
  }

  // Part i of three, in [0, 1).
  VR_HOST_DEVICE static float Uniform(uint64_t bits, int i) {
    return static_cast<float>(bits >> (21 * i) & 0x1f'ffff) * 0x1p-21F;
  }

  VR_HOST_DEVICE float Element(int64_t row, int64_t column) const {
    if (samples == nullptr) {
      const uint64_t bits = Hash(row * width + column);
      return mean + 2 * (Uniform(bits, 0) + Uniform(bits, 1) + Uniform(bits, 2)) - 3;
    }
    const auto sample = [&](uint64_t i) {
      return Cast<float>(samples[i % sample_count * width + column]);
    };
    if (row < sample_count) return sample(row);
    const uint64_t bits = Hash(row);
    return Uniform(bits, 0) * sample(bits >> 21) + (1 - Uniform(bits, 0)) * sample(bits >> 42);
  }
};

// `source.samples` is device memory here.
void FillRows(void* matrix, DType dtype, int64_t rows, const RowSource& source,
              cudaStream_t stream);

}  // namespace vecreduce::bench
