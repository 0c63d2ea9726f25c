#pragma once

#include <atomic>
#include <chrono>

#include "base/clock.h"

namespace vecreduce::test {

// Stands still until the test moves it.
class ManualClock final : public Clock {
 public:
  void Advance(std::chrono::nanoseconds by) { elapsed_ += by.count(); }

  Time Now() const override { return start_ + std::chrono::nanoseconds(elapsed_); }

  // Ends after a moment, so that the waiter looks at the time again.
  void WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                 Time /*time*/) const override {
    changed.wait_for(lock, std::chrono::milliseconds(1));
  }

 private:
  const Time start_ = std::chrono::steady_clock::now();
  std::atomic<std::chrono::nanoseconds::rep> elapsed_ = 0;
};

}  // namespace vecreduce::test
