// A completion queue and the one thread that polls it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "grpcpp/alarm.h"
#include "grpcpp/completion_queue.h"
#include "server/batch/fair_queue.h"

namespace vecreduce::rpc {

// Every tag on the queue points to one of these. It may destroy itself as its last act.
using Event = std::function<void(bool ok)>;

// A call belongs to one loop, and all its events run there, so its state needs no lock.
class EventLoop {
 public:
  // `tick`, if set, runs on the loop about once every `period`. `clock` times Linger.
  explicit EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue,
                     std::function<void()> tick = {},
                     std::chrono::nanoseconds period = std::chrono::hours(1),
                     const Clock& clock = Clock::Steady());
  // The queue's server must have shut down, and no event may be outstanding.
  ~EventLoop();

  grpc::ServerCompletionQueue* queue() { return queue_.get(); }

  // Runs the events on the loop, in order and never inside this call, for one wake-up at most.
  // Any thread may call it.
  void Post(std::span<void* const> events);
  void PostOnce(std::function<void()> work);

  // From the loop: runs `work`, which brings the loop more to do, now or at its namespace's turn.
  // gRPC's own queues serve whoever came first. So the loop empties those before it takes on more,
  // and a flood's backlog waits here, where others can pass it.
  void TakeTurn(uint32_t space, std::function<void()> work);

  bool IsCurrent() const;

  // From the loop: says that it has run a call itself, the server being idle. While such calls keep
  // coming, the loop polls instead of sleeping, since a core that has slept is slow to wake and its
  // caches are cold. Only one loop in a process does so at a time.
  void Linger();
  bool lingering() const { return lingering_; }

 private:
  void Run();
  void Arm();
  void OnWake();
  void RunReady();
  void GiveTurns();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const std::function<void()> tick_;
  const std::chrono::nanoseconds period_;
  const Clock& clock_;

  Event wake_ = [this](bool) { OnWake(); };
  std::vector<void*> ready_;  // the loop's own
  std::vector<void*> running_;
  Clock::Time next_call_by_ = Clock::Time::min();
  bool lingering_ = false;  // until then
  bool shared_ = false;     // whether any namespace but the default one has called
  batch::FairQueue waiting_;
  int turns_left_ = 0;  // until the loop must catch up again
  int events_since_turns_ = 0;

  std::mutex mutex_;  // guards the four below
  grpc::Alarm alarm_;
  bool armed_ = false;
  bool stopping_ = false;
  std::vector<void*> inbox_;

  std::thread thread_;
};

}  // namespace vecreduce::rpc
