#pragma once

#include <atomic>
#include <cstdint>

namespace vecreduce::kernels::cpu {

// Lowers `*first_fault`, if there is one, to `position`. Any thread may call it.
inline void ReportFault(uint64_t* first_fault, int64_t position) {
  if (first_fault == nullptr) return;
  const std::atomic_ref<uint64_t> first(*first_fault);
  uint64_t seen = first.load();
  while (static_cast<uint64_t>(position) < seen && !first.compare_exchange_weak(seen, position)) {
  }
}

}  // namespace vecreduce::kernels::cpu
