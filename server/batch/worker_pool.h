#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "server/batch/fair_queue.h"

namespace vecreduce::batch {

// A bounded number of threads, for work that would hold up an event loop or a slot. Namespaces take
// turns, and each one's work begins in the order in which it came. The queues need no bound: every
// item belongs to a call that admission has counted.
class WorkerPool {
 public:
  enum class Start : uint8_t { kAtOnce, kOnDemand };

  // One more thread is kept for a namespace that has none, since the others' may all be waiting.
  WorkerPool(const char* name, int threads, Start start = Start::kAtOnce)
      : name_(name), share_(threads) {
    for (int i = 0; i <= (start == Start::kAtOnce ? threads : 0); ++i) AddThread();
  }
  // Finishes what is queued.
  ~WorkerPool() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }

  // `space` is as in Task.
  void Run(uint32_t space, std::function<void()> work) {
    std::unique_lock lock(mutex_);
    queue_.Push(space, std::move(work));
    const bool may_begin = MayBegin(space);
    try {
      if (++items_ > std::ssize(threads_) && std::ssize(threads_) <= share_ && !stopping_)
        AddThread();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the others will do it
    }
    lock.unlock();
    if (may_begin) changed_.notify_one();
  }

 private:
  void AddThread() {
    pthread_setname_np(threads_.emplace_back([this] { Work(); }).native_handle(), name_);
  }

  bool MayBegin(uint32_t space) const { return busy_ < share_ || queue_.under_way(space) == 0; }

  // A thread that finishes an item looks again, so nobody need be woken then.
  void Work() {
    std::unique_lock lock(mutex_);
    while (!stopping_ || !queue_.empty()) {
      if (queue_.empty() || !MayBegin(queue_.Next())) {
        changed_.wait(lock);
        continue;
      }
      const uint32_t space = queue_.Next();
      std::function<void()> work = queue_.Begin(space);
      ++busy_;
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      --busy_;
      --items_;
      queue_.End(space);
    }
    changed_.notify_all();
  }

  const char* const name_;
  const int share_;
  std::mutex mutex_;  // guards all below
  FairQueue queue_;
  int busy_ = 0;
  int64_t items_ = 0;  // queued or running
  bool stopping_ = false;
  std::condition_variable changed_;
  std::vector<std::jthread> threads_;
};

}  // namespace vecreduce::batch
