// Updates of memory that the items of a launch share. Each returns the value that was there, and
// orders nothing else.
#pragma once

#include <cstdint>

#include "base/portable.h"

namespace vecreduce::kernels {

VR_HOST_DEVICE uint32_t AtomicAdd(uint32_t& place, uint32_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(&place, amount);
#else
  return __atomic_fetch_add(&place, amount, __ATOMIC_RELAXED);
#endif
}

VR_HOST_DEVICE int64_t AtomicAdd(int64_t& place, int64_t amount) {
#ifdef __CUDA_ARCH__
  return static_cast<int64_t>(atomicAdd(reinterpret_cast<unsigned long long*>(&place), amount));
#else
  return __atomic_fetch_add(&place, amount, __ATOMIC_RELAXED);
#endif
}

// For counters that many items add to at once. On a GPU, lanes of a warp that add to the same one
// send a single update.
template <typename Count>
VR_HOST_DEVICE Count AtomicAddTogether(Count& place, uint32_t amount) {
#ifdef __CUDA_ARCH__
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uint64_t>(&place));
  const auto lane = static_cast<int>(threadIdx.x % 32);
  uint32_t before = 0;
  uint32_t total = 0;
  int last = 0;
  for (unsigned left = peers; left != 0; left &= left - 1) {
    last = __ffs(static_cast<int>(left)) - 1;
    if (last == lane) before = total;
    total += __shfl_sync(peers, amount, last);
  }
  const Count first = lane == last ? AtomicAdd(place, static_cast<Count>(total)) : 0;
  return __shfl_sync(peers, first, last) + before;
#else
  return AtomicAdd(place, static_cast<Count>(amount));
#endif
}

VR_HOST_DEVICE uint32_t AtomicOr(uint32_t& place, uint32_t bits) {
#ifdef __CUDA_ARCH__
  return atomicOr(&place, bits);
#else
  return __atomic_fetch_or(&place, bits, __ATOMIC_RELAXED);
#endif
}

// Writes `value` only if it is greater.
VR_HOST_DEVICE int64_t AtomicRaise(int64_t& place, int64_t value) {
#ifdef __CUDA_ARCH__
  const int64_t seen = static_cast<volatile int64_t&>(place);  // most then need no update
  return seen >= value ? seen : atomicMax(reinterpret_cast<long long*>(&place), value);
#else
  int64_t seen = __atomic_load_n(&place, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(&place, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
#endif
}

// Writes `value` only if `place` holds 0.
VR_HOST_DEVICE uint32_t AtomicClaim(uint32_t& place, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&place, 0, value);
#else
  return __sync_val_compare_and_swap(&place, 0, value);
#endif
}

}  // namespace vecreduce::kernels
