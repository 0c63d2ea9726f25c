// Updates of memory that many threads share.
#pragma once

#include <cstdint>

namespace vecreduce::kernels::cuda {

// As CUDA's atomics take it.
__device__ inline unsigned long long* Word(uint64_t& place) {
  return reinterpret_cast<unsigned long long*>(&place);
}

// The counterpart of Unshared.
struct Atomic {
  static __device__ double Add(double& place, double value) { return atomicAdd(&place, value); }
  static __device__ uint64_t Add(uint64_t& place, uint64_t value) {
    return atomicAdd(Word(place), value);
  }
  // Looking first spares nearly every thread the atomic.
  static __device__ void Raise(uint32_t& place, uint32_t value) {
    if (value > static_cast<volatile uint32_t&>(place)) atomicMax(&place, value);
  }
  static __device__ void Raise(uint64_t& place, uint64_t value) {
    if (value > static_cast<volatile uint64_t&>(place)) atomicMax(Word(place), value);
  }
};

// Shared memory has fast atomics for 32 bits only. So a sum is kept there as far as it fits, and
// when it wraps, the 2^32 that it has lost go to a wider word.
//
// This adds to `narrow`, which is in shared memory, and returns a negative number if it has
// wrapped. An amount of 0 is skipped. The assembly keeps the test for wrapping out of that branch,
// where it would make each of a thread's atomics wait for the one before.
__device__ inline int32_t AddNarrow(int32_t& narrow, int32_t amount) {
  int32_t before = 0;
  asm volatile(
      "{ .reg .pred adds; setp.ne.s32 adds, %2, 0; @adds atom.shared.add.s32 %0, [%1], %2; }"
      : "+r"(before)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&narrow))), "r"(amount)
      : "memory");
  const auto after = static_cast<int32_t>(static_cast<uint32_t>(before) + amount);
  return (before ^ after) & (amount ^ after);
}

__device__ inline uint64_t LostByWrapping(int32_t amount) {
  return amount < 0 ? -(uint64_t{1} << 32) : uint64_t{1} << 32;
}

}  // namespace vecreduce::kernels::cuda
