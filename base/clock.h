// The time, from a source that tests can replace: see tests/support/manual_clock.h.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace vecreduce {

// Thread-safe. This class is the machine's steady clock.
class Clock {
 public:
  using Time = std::chrono::steady_clock::time_point;

  static const Clock& Steady() {
    static const Clock* const clock = new Clock;
    return *clock;
  }

  virtual ~Clock() = default;

  virtual Time Now() const { return std::chrono::steady_clock::now(); }

  // Waits until `changed` is notified or it is `time`. Like any such wait, it may end sooner.
  virtual void WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                         Time time) const {
    changed.wait_until(lock, time);
  }
};

}  // namespace vecreduce
