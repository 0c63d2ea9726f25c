#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace vecreduce::rpc {

// A fixed number of threads, for work that would hold up an event loop. The queue needs no bound:
// every item belongs to a call that admission has counted.
class WorkerPool {
 public:
  WorkerPool(const char* name, int threads);
  // Finishes what is queued.
  ~WorkerPool();

  void Run(std::function<void()> work);

 private:
  void Work();

  std::mutex mutex_;  // guards queue_ and stopping_
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace vecreduce::rpc
