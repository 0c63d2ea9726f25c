#include "server/engine/engine.h"

#include <sys/prctl.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/search/search_filter.h"
#include "server/batch/queues.h"
#include "server/device/arena.h"
#include "server/engine/call.h"
#include "server/engine/slot.h"
#include "server/engine/watchdog.h"

namespace vecreduce::engine {
namespace {

using batch::Clock;
using Calls = std::vector<batch::Entry*>;

// How often waiting jobs are checked for cancellation and deadlines.
constexpr auto kTick = std::chrono::milliseconds(20);

// A job may run inside Submit if it is this small and the engine has been idle this long. Calls
// that come any faster are better off in batches.
constexpr int64_t kInlineBytes = int64_t{256} << 10;
constexpr auto kInlineAfter = std::chrono::microseconds(100);

batch::Policy PolicyFor(const device::Device& device, const EngineOptions& options) {
  batch::Policy policy{.max_requests = options.max_batch_requests,
                       .max_delay = options.max_batch_delay,
                       .slots = options.slots};
  if (device.on_gpu()) {
    policy.max_scan_queries = kernels::kFilterMaxColumns;
    policy.min_overlapped_requests = 16;
  } else {  // which takes much longer over the same work
    policy.max_work_bytes /= 8;
    policy.heavy_work_bytes /= 8;
  }
  return policy;
}

// Leaves enough chunks in the pool that small batches never wait for the driver.
void Stock(device::Pool& pool, int slots) {
  std::vector<device::Block> chunks(static_cast<size_t>(slots) * 5);
  for (device::Block& chunk : chunks) chunk = pool.Take(device::kChunkBytes);
}

bool IsTiny(const ops::Job& job) {
  // Resident tensors can mean waiting for a writer.
  return job.bytes <= kInlineBytes && job.demand.work_bytes <= 4 * kInlineBytes &&
         !job.demand.alone && job.pins.empty() && job.output.store.empty();
}

}  // namespace

class Engine::State {
 public:
  State(device::Device& device, store::Store& store, metrics::Metrics& metrics,
        EngineOptions options);
  ~State();

  void Submit(Call& call);
  bool Drain(Clock::time_point deadline);
  void SetPaused(bool paused);
  int64_t waiting() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool MayRunInline(const Call& call) const;
  void RunInline(Call& call, Lock& lock);

  void Work(Slot& slot);
  void Sleep(Lock& lock);
  void UnlockAndWake(Lock& lock);
  void ObserveStart(const Calls& calls, Clock::time_point now);

  void Supervise();
  void FailWaiting(const absl::Status& why);

  // These take the lock themselves, and leave `calls` empty.
  void AnswerDead(Calls& calls);
  void Answer(Calls& calls);

  device::Device& device_;
  metrics::Metrics& metrics_;
  const EngineOptions options_;
  std::deque<Slot> slots_;  // the last is for jobs that run inline
  Watchdog watchdog_;

  mutable std::mutex mutex_;  // guards the next group
  batch::Queues queues_;
  int64_t unanswered_ = 0;
  Clock::time_point idle_since_;
  int sleepers_ = 0;
  Clock::time_point alarm_ = Clock::time_point::max();  // some sleeper will look by then
  bool waking_ = false;  // a sleeper has been told to look, and has not yet
  bool paused_ = false;
  bool stopping_ = false;

  std::condition_variable work_arrived_;
  std::condition_variable all_answered_;
  std::condition_variable supervisor_needed_;
  std::vector<std::thread> threads_;
};

Engine::State::State(device::Device& device, store::Store& store, metrics::Metrics& metrics,
                     EngineOptions options)
    : device_(device),
      metrics_(metrics),
      options_(std::move(options)),
      watchdog_(device),
      queues_(PolicyFor(device, options_)) {
  for (int i = 0; i <= options_.slots; ++i) {
    watchdog_.Watch(slots_.emplace_back(device, store, metrics,
                                        /*tiny=*/i == options_.slots));
  }
  Stock(device.device_pool(), options_.slots + 1);
  Stock(device.pinned_pool(), options_.slots + 1);
  for (int i = 0; i < options_.slots; ++i) {
    threads_.emplace_back([this, i] { Work(slots_[i]); });
  }
  threads_.emplace_back([this] { Supervise(); });
}

Engine::State::~State() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  supervisor_needed_.notify_all();
  FailWaiting(absl::UnavailableError("the server is stopping; retry"));
  for (std::thread& thread : threads_) thread.join();
}

void Engine::State::Submit(Call& call) {
  const batch::Operation operation = call.task->demand.key.operation;
  Lock lock(mutex_);
  const bool inline_run = MayRunInline(call);
  ++unanswered_;
  if (inline_run) return RunInline(call, lock);
  metrics_.AddQueued(operation, 1);
  queues_.Push(call);
  UnlockAndWake(lock);
}

bool Engine::State::MayRunInline(const Call& call) const {
  if (device_.lost()) return true;  // it fails at once
  return options_.run_lone_jobs_inline && options_.max_batch_delay.count() == 0 && !paused_ &&
         unanswered_ == 0 && call.arrival - idle_since_ >= kInlineAfter && IsTiny(call.job()) &&
         !call.task->Dead(call.arrival);
}

void Engine::State::RunInline(Call& call, Lock& lock) {
  lock.unlock();
  Calls calls = {&call};
  metrics_.Observe(call.task->demand.key.operation, metrics::Stage::kQueue, {});
  slots_.back().Run(calls, /*heavy=*/false);
  Answer(calls);
}

void Engine::State::Work(Slot& slot) {
  prctl(PR_SET_TIMERSLACK, 1);  // by default, a timed wait may end 50 µs late
  Calls calls;
  Calls dead;
  while (true) {
    Lock lock(mutex_);
    while (!stopping_ && (paused_ || queues_.NextDue() > Clock::now())) Sleep(lock);
    if (stopping_) return;
    const Clock::time_point now = Clock::now();
    const std::optional<batch::LaneId> lane = queues_.Pop(now, calls, dead);
    UnlockAndWake(lock);

    AnswerDead(dead);
    if (!lane.has_value()) continue;
    ObserveStart(calls, now);
    slot.Run(calls, lane->heavy);

    // The next scan of a corpus starts while this one's callers are answered.
    lock.lock();
    queues_.Release(*lane, slot.kernel_time());
    UnlockAndWake(lock);
    Answer(calls);
  }
}

void Engine::State::Sleep(Lock& lock) {
  const Clock::time_point due = paused_ ? Clock::time_point::max() : queues_.NextDue();
  ++sleepers_;
  if (due == Clock::time_point::max()) {
    work_arrived_.wait(lock);
  } else {
    alarm_ = std::min(alarm_, due);
    work_arrived_.wait_until(lock, std::max(due, Clock::now()));
  }
  --sleepers_;
  alarm_ = Clock::time_point::max();
  waking_ = false;
}

// One sleeper at a time is woken. It wakes the next if it leaves anything behind.
void Engine::State::UnlockAndWake(Lock& lock) {
  const bool wake = sleepers_ > 0 && !waking_ && !paused_ && queues_.NextDue() < alarm_;
  if (wake) waking_ = true;
  lock.unlock();
  if (wake) work_arrived_.notify_one();
}

void Engine::State::ObserveStart(const Calls& calls, Clock::time_point now) {
  const batch::Operation operation = calls.front()->task->demand.key.operation;
  metrics_.AddQueued(operation, -std::ssize(calls));
  for (const batch::Entry* call : calls) {
    metrics_.Observe(operation, metrics::Stage::kQueue, now - call->arrival);
  }
}

void Engine::State::Supervise() {
  Calls dead;
  while (!device_.lost()) {
    Lock lock(mutex_);
    if (!stopping_) supervisor_needed_.wait_for(lock, kTick);
    if (stopping_) return;
    const Clock::time_point now = Clock::now();
    const bool idle = unanswered_ == 0;
    queues_.RemoveDead(now, dead);
    lock.unlock();
    AnswerDead(dead);
    watchdog_.Check(now, idle);
  }
  FailWaiting(DeviceLost());
  if (options_.on_device_lost) options_.on_device_lost(device_.why_lost());
}

void Engine::State::FailWaiting(const absl::Status& why) {
  Calls calls;
  {
    const Lock lock(mutex_);
    queues_.RemoveAll(calls);
  }
  for (batch::Entry* call : calls) {
    Call::Of(call).job().Fail(why);
    metrics_.AddQueued(call->task->demand.key.operation, -1);
    if (device_.lost()) metrics_.CountRejected(metrics::Rejection::kDeviceLost);
  }
  Answer(calls);
}

void Engine::State::AnswerDead(Calls& calls) {
  for (batch::Entry* call : calls) {
    ops::Job& job = Call::Of(call).job();
    job.Fail(CauseOfDeath(job));
    metrics_.AddQueued(job.demand.key.operation, -1);
  }
  Answer(calls);
}

// Every job leaves the engine here.
void Engine::State::Answer(Calls& calls) {
  if (calls.empty()) return;
  if (device_.lost()) supervisor_needed_.notify_one();
  std::ranges::sort(calls, {}, [](batch::Entry* call) {
    return std::pair(reinterpret_cast<uintptr_t>(Call::Of(call).receiver), call->arrival);
  });
  absl::InlinedVector<void*, 32> tags;
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::unique_ptr<Call> call(&Call::Of(calls[i]));
    tags.push_back(call->tag);
    if (i + 1 < calls.size() && Call::Of(calls[i + 1]).receiver == call->receiver) continue;
    call->receiver->Finished(tags);
    tags.clear();
  }

  const Lock lock(mutex_);
  unanswered_ -= std::ssize(calls);
  calls.clear();
  if (unanswered_ > 0) return;
  idle_since_ = Clock::now();
  all_answered_.notify_all();
}

bool Engine::State::Drain(Clock::time_point deadline) {
  Lock lock(mutex_);
  queues_.StopDelaying();
  work_arrived_.notify_all();
  return all_answered_.wait_until(lock, deadline, [&] { return unanswered_ == 0; });
}

void Engine::State::SetPaused(bool paused) {
  Lock lock(mutex_);
  paused_ = paused;
  UnlockAndWake(lock);
}

int64_t Engine::State::waiting() const {
  const Lock lock(mutex_);
  return queues_.waiting();
}

Engine::Engine(device::Device& device, store::Store& store, metrics::Metrics& metrics,
               EngineOptions options)
    : state_(std::make_unique<State>(device, store, metrics, std::move(options))) {}

Engine::~Engine() = default;

void Engine::Submit(ops::Job& job, batch::Ticket& ticket, Receiver& receiver, void* tag) {
  state_->Submit(*new Call{{&job, Clock::now()}, &ticket, &receiver, tag});  // Answer deletes it
}

bool Engine::Drain(Clock::time_point deadline) { return state_->Drain(deadline); }
void Engine::Pause() { state_->SetPaused(true); }
void Engine::Resume() { state_->SetPaused(false); }
int64_t Engine::waiting() const { return state_->waiting(); }

}  // namespace vecreduce::engine
