// Reads rows in packets of 16 bytes, wherever they begin.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace vecreduce::kernels::cuda {

// Some bytes of a tensor, as the aligned packets that they touch. Making it only starts the loads.
template <int kPackets>
class Packets {
 public:
  using Words = std::array<uint32_t, 4 * kPackets>;

  // From 1 to 16 times kPackets bytes, whose last packet lies within the tensor.
  __device__ __forceinline__ Packets(const std::byte* from, int bytes)
      : skew_(static_cast<int>(reinterpret_cast<uintptr_t>(from) % 16)) {
    const auto* first = reinterpret_cast<const uint4*>(from - skew_);
#pragma unroll
    for (int i = 0; i <= kPackets; ++i) {
      packets_[i] = i == 0 || 16 * i < skew_ + bytes ? __ldg(first + i) : uint4{};
    }
  }

  // The bytes, and then anything. They begin at a multiple of kAlignment.
  template <int kAlignment>
  __device__ __forceinline__ Words Shifted() const {
    uint32_t all[4 * kPackets + 4];
#pragma unroll
    for (int i = 0; i <= kPackets; ++i) {
      all[4 * i] = packets_[i].x;
      all[4 * i + 1] = packets_[i].y;
      all[4 * i + 2] = packets_[i].z;
      all[4 * i + 3] = packets_[i].w;
    }
    if (skew_ != 0) {
#pragma unroll
      for (int i = 0; i < 4 * kPackets + 2; ++i) all[i] = (skew_ & 8) != 0 ? all[i + 2] : all[i];
#pragma unroll
      for (int i = 0; kAlignment < 8 && i < 4 * kPackets + 1; ++i) {
        all[i] = (skew_ & 4) != 0 ? all[i + 1] : all[i];
      }
#pragma unroll
      for (int i = 0; kAlignment < 4 && i < 4 * kPackets; ++i) {
        all[i] = __funnelshift_r(all[i], all[i + 1], skew_ * 8);
      }
    }
    Words words;
#pragma unroll
    for (int i = 0; i < 4 * kPackets; ++i) words[i] = all[i];
    return words;
  }

 private:
  int skew_;
  uint4 packets_[kPackets + 1];
};

}  // namespace vecreduce::kernels::cuda
