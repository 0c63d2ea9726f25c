#include "server/grpc/event_loop.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <utility>

namespace vecreduce::rpc {
namespace {

thread_local const EventLoop* current_loop = nullptr;
std::atomic<const EventLoop*> last_to_linger = nullptr;

constexpr auto kLinger = std::chrono::milliseconds(1);

// Catching up costs a system call, and a newcomer waits for the work of about one round.
constexpr int kTurnsPerRound = 8;
// A loop that never catches up, as under a flood of calls that it refuses, has a round this often.
constexpr int kMaxEventsPerRound = 256;

}  // namespace

EventLoop::EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue, std::function<void()> tick,
                     std::chrono::nanoseconds period, const vecreduce::Clock& clock)
    : queue_(std::move(queue)), tick_(std::move(tick)), period_(period), clock_(clock) {
  Arm();
  thread_ = std::thread([this] { Run(); });
}

EventLoop::~EventLoop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    if (std::exchange(armed_, false)) alarm_.Cancel();
  }
  thread_.join();
}

void EventLoop::Post(std::span<void* const> events) {
  if (IsCurrent()) {
    ready_.insert(ready_.end(), events.begin(), events.end());
    return;
  }
  const std::lock_guard lock(mutex_);
  inbox_.insert(inbox_.end(), events.begin(), events.end());
  if (std::exchange(armed_, false)) alarm_.Cancel();
}

void EventLoop::PostOnce(std::function<void()> work) {
  auto* event = new Event;
  *event = [event, work = std::move(work)](bool) {
    work();
    delete event;
  };
  Post(std::array<void*, 1>{event});
}

void EventLoop::TakeTurn(uint32_t space, std::function<void()> work) {
  shared_ = shared_ || space != 0;
  if (!shared_) return work();
  if (turns_left_ == 0) return waiting_.Push(space, std::move(work));
  --turns_left_;
  work();
}

void EventLoop::GiveTurns() {
  events_since_turns_ = 0;
  for (turns_left_ = kTurnsPerRound; turns_left_ > 0 && !waiting_.empty();) {
    --turns_left_;
    const uint32_t space = waiting_.Next();
    waiting_.Begin(space)();
    waiting_.End(space);
  }
}

bool EventLoop::IsCurrent() const { return current_loop == this; }

// The first call only starts the clock, so a slow caller costs no polling.
void EventLoop::Linger() {
  const vecreduce::Clock::Time now = clock_.Now();
  lingering_ = last_to_linger.exchange(this) == this && now < next_call_by_;
  next_call_by_ = now + kLinger;
}

// Cancelling an alarm queues its tag on the spot. One that expires goes through gRPC's timer
// threads first, which costs another wake-up.
void EventLoop::Arm() {
  alarm_.Set(queue_.get(), gpr_inf_future(GPR_CLOCK_MONOTONIC), &wake_);
  armed_ = true;
}

void EventLoop::OnWake() {
  const std::lock_guard lock(mutex_);
  ready_.swap(inbox_);
  if (stopping_) {
    queue_->Shutdown();
  } else {
    Arm();
  }
}

void EventLoop::RunReady() {
  while (!ready_.empty()) {
    running_.swap(ready_);
    for (void* event : running_) (*static_cast<Event*>(event))(true);
    running_.clear();
  }
}

void EventLoop::Run() {
  current_loop = this;
  pthread_setname_np(pthread_self(), "rpc-loop");
  const gpr_timespec period = gpr_time_from_nanos(period_.count(), GPR_TIMESPAN);
  gpr_timespec next_tick = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), period);
  while (true) {
    void* event = nullptr;
    bool ok = false;
    const bool polls = lingering_ || !waiting_.empty();
    const gpr_timespec deadline = polls ? gpr_time_0(GPR_CLOCK_MONOTONIC) : next_tick;
    const auto outcome = queue_->AsyncNext(&event, &ok, deadline);
    if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
    if (outcome == grpc::CompletionQueue::GOT_EVENT) {
      (*static_cast<Event*>(event))(ok);
    } else if (lingering_ && waiting_.empty()) {
      std::this_thread::yield();
    }
    if (outcome == grpc::CompletionQueue::TIMEOUT || ++events_since_turns_ == kMaxEventsPerRound) {
      GiveTurns();
    }
    lingering_ = lingering_ && clock_.Now() < next_call_by_ && last_to_linger == this;
    const gpr_timespec now = gpr_now(GPR_CLOCK_MONOTONIC);
    if (gpr_time_cmp(now, next_tick) >= 0) {
      if (tick_) tick_();
      next_tick = gpr_time_add(now, period);
    }
    RunReady();
  }
}

}  // namespace vecreduce::rpc
