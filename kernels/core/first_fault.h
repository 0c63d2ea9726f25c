// How a kernel tells where it first met a bad value.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/portable.h"

namespace vecreduce::kernels {

// What a `first_fault` must hold before a launch, and still holds if all was well: bytes of 0xff.
inline constexpr uint64_t kNoFault = ~uint64_t{0};

// Lowers `*first_fault`, if there is one, to `position`. Any thread may call it.
VR_HOST_DEVICE void ReportFault(uint64_t* first_fault, int64_t position) {
  if (first_fault == nullptr) return;
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<unsigned long long*>(first_fault), position);
#else
  const std::atomic_ref<uint64_t> first(*first_fault);
  uint64_t seen = first.load();
  while (static_cast<uint64_t>(position) < seen && !first.compare_exchange_weak(seen, position)) {
  }
#endif
}

}  // namespace vecreduce::kernels
