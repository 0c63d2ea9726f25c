#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "base/clock.h"

namespace vecreduce::store {

// A thread that does some work whenever it is due or woken, and once more when this is destroyed.
class Chore {
 public:
  static constexpr Clock::Time kWhenWoken = Clock::Time::max();

  // `work` returns when it is next due.
  explicit Chore(std::function<Clock::Time()> work, const Clock& clock = Clock::Steady())
      : work_(std::move(work)), clock_(clock), thread_([this] { Repeat(); }) {}

  ~Chore() {
    Set(stopping_);
    thread_.join();
  }

  void Wake() { Set(woken_); }

 private:
  void Set(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    changed_.notify_one();
  }

  void Repeat() {
    Clock::Time due = kWhenWoken;
    for (bool last = false; !last; due = work_()) {
      std::unique_lock lock(mutex_);
      while (!woken_ && !stopping_ && clock_.Now() < due) {
        due == kWhenWoken ? changed_.wait(lock) : clock_.WaitUntil(changed_, lock, due);
      }
      woken_ = false;
      last = stopping_;
    }
  }

  const std::function<Clock::Time()> work_;
  const Clock& clock_;
  std::mutex mutex_;  // guards the next two
  bool woken_ = false;
  bool stopping_ = false;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace vecreduce::store
