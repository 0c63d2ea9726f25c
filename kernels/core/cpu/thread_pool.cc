#include "kernels/core/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace vecreduce::kernels::cpu {
namespace {

struct Loop {
  int64_t tiles;
  absl::FunctionRef<void(int64_t, int)> body;
  std::atomic<int64_t> next = 0;
  int helpers = 0;  // guarded by the pool's mutex

  // Returns false once every tile has been taken.
  bool RunOne(int worker) {
    const int64_t tile = next.fetch_add(1, std::memory_order_relaxed);
    if (tile >= tiles) return false;
    body(tile, worker);
    return true;
  }
};

}  // namespace

struct ThreadPool::State {
  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable helper_left;
  std::deque<Loop*> loops;  // newest first
  std::atomic<uint64_t> arrivals = 0;
  bool stopping = false;
  std::vector<std::thread> threads;

  void Help(int worker) {
    std::unique_lock lock(mutex);
    while (true) {
      work_arrived.wait(lock, [&] { return stopping || !loops.empty(); });
      if (stopping) return;
      Loop* loop = loops.front();
      ++loop->helpers;
      const uint64_t seen = arrivals;
      lock.unlock();
      // Move to a newer loop between tiles, so that a long one does not keep every helper.
      bool more = loop->RunOne(worker);
      while (more && arrivals.load(std::memory_order_relaxed) == seen) more = loop->RunOne(worker);
      lock.lock();
      if (!more) std::erase(loops, loop);
      if (--loop->helpers == 0) helper_left.notify_all();
    }
  }
};

ThreadPool::ThreadPool(int threads) : state_(std::make_unique<State>()) {
  for (int worker = 1; worker < threads; ++worker) {
    state_->threads.emplace_back(&State::Help, state_.get(), worker);
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->stopping = true;
  }
  state_->work_arrived.notify_all();
  for (std::thread& thread : state_->threads) thread.join();
}

int ThreadPool::threads() const { return static_cast<int>(state_->threads.size()) + 1; }

void ThreadPool::For(int64_t tiles, absl::FunctionRef<void(int64_t, int)> body) {
  const int64_t wanted = std::min<int64_t>(tiles, threads()) - 1;
  if (wanted <= 0) {
    for (int64_t tile = 0; tile < tiles; ++tile) body(tile, 0);
    return;
  }
  Loop loop{tiles, body};
  {
    const std::lock_guard lock(state_->mutex);
    state_->loops.push_front(&loop);
    ++state_->arrivals;
  }
  for (int64_t i = 0; i < wanted; ++i) state_->work_arrived.notify_one();
  while (loop.RunOne(0)) {
  }
  std::unique_lock lock(state_->mutex);
  std::erase(state_->loops, &loop);
  state_->helper_left.wait(lock, [&] { return loop.helpers == 0; });
}

}  // namespace vecreduce::kernels::cpu
