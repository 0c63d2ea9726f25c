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
template <typename Count, typename Amount>
VR_HOST_DEVICE Count AtomicAddTogether(Count& place, Amount amount) {
#ifdef __CUDA_ARCH__
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uint64_t>(&place));
  const auto lane = static_cast<int>(threadIdx.x % 32);
  // Each turn doubles the number of peers in `through`, and `earlier` is the one before those.
  Amount through = amount;
  int earlier = 31 - __clz(static_cast<int>(peers & ((1U << lane) - 1)));
  for (int span = 1; span < __popc(peers); span *= 2) {
    const int from = earlier < 0 ? lane : earlier;
    const Amount more = __shfl_sync(peers, through, from);
    through += earlier < 0 ? 0 : more;
    earlier = __shfl_sync(peers, earlier, from);
  }
  const int last = 31 - __clz(static_cast<int>(peers));
  const Count first = lane == last ? AtomicAdd(place, static_cast<Count>(through)) : 0;
  return __shfl_sync(peers, first, last) + (through - amount);
#else
  return AtomicAdd(place, static_cast<Count>(amount));
#endif
}

// The same for an amount of 1, in fewer steps.
VR_HOST_DEVICE int64_t AtomicCountTogether(int64_t& place) {
#ifdef __CUDA_ARCH__
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uint64_t>(&place));
  const int before = __popc(peers & ((1U << threadIdx.x % 32) - 1));
  const int64_t first = before == 0 ? AtomicAdd(place, __popc(peers)) : 0;
  return __shfl_sync(peers, first, __ffs(static_cast<int>(peers)) - 1) + before;
#else
  return AtomicAdd(place, 1);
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
