#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace vecreduce::rpc {

// A fixed number of threads, for work that would hold up an event loop. The queue needs no bound:
// every item belongs to a call that admission has counted.
class WorkerPool {
 public:
  WorkerPool(const char* name, int threads) {
    for (int i = 0; i < threads; ++i) {
      std::jthread& thread = threads_.emplace_back([this] {
        while (const std::function<void()> work = Next()) work();
      });
      pthread_setname_np(thread.native_handle(), name);
    }
  }
  // Finishes what is queued. An empty item ends the thread that takes it.
  ~WorkerPool() {
    for (size_t i = 0; i < threads_.size(); ++i) Run(nullptr);
  }

  void Run(std::function<void()> work) {
    std::unique_lock lock(mutex_);
    queue_.push_back(std::move(work));
    lock.unlock();
    changed_.notify_one();
  }

 private:
  std::function<void()> Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !queue_.empty(); });
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;  // guards queue_
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace vecreduce::rpc
