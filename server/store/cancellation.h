#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace vecreduce::store {

// Waits until `ready` holds. Nobody signals `cancelled`, so it is looked at now and then.
template <typename Predicate>
bool AwaitUnlessCancelled(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                          const std::atomic<bool>& cancelled, Predicate ready) {
  while (!cancelled.load()) {
    if (ready()) return true;
    changed.wait_for(lock, std::chrono::milliseconds(10));
  }
  return false;
}

}  // namespace vecreduce::store
