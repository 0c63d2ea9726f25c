#include "server/engine/engine.h"

#include <sys/prctl.h>

#include <algorithm>
#include <utility>

#include "server/device/arena.h"
#include "server/device/error.h"
#include "server/store/store.h"

namespace vecreduce::engine {
namespace {

using batch::Clock;
using Tasks = std::vector<batch::Task*>;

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
    policy.max_scan_queries = batch::kMaxScanQueries;
    policy.min_overlapped_requests = 16;
  } else {  // which takes much longer over the same work
    policy.max_work_bytes /= 8;
    policy.heavy_work_bytes /= 8;
  }
  return policy;
}

// Leaves enough chunks in the pool that small batches never wait for the driver.
void Stock(device::Pool& pool, int slots) {
  std::vector<device::PooledBlock> chunks(static_cast<size_t>(slots) * 5);
  for (device::PooledBlock& chunk : chunks) chunk = pool.Take(device::kChunkBytes);
}

bool IsTiny(const ops::Job& job) {
  // Resident tensors can mean waiting for a writer.
  return job.bytes <= kInlineBytes && job.demand.work_bytes <= 4 * kInlineBytes &&
         !job.demand.alone && job.pins.empty() && job.views.empty() && job.output.store.empty();
}

// Empties `tasks`, which have left the queues. The engine puts nothing but jobs there.
std::vector<ops::Job*> Dequeued(Tasks& tasks) {
  std::vector<ops::Job*> jobs;
  jobs.reserve(tasks.size());
  for (batch::Task* task : tasks) {
    jobs.emplace_back(static_cast<ops::Job*>(task))->submission.operation->queued.Add(-1);
  }
  tasks.clear();
  return jobs;
}

void NoteCommit(ops::Job& job, const absl::StatusOr<store::TensorInfo>& tensor) {
  if (!tensor.ok()) return job.Fail(tensor.status());
  for (ops::Result& result : job.results) {
    if (!result.stored_as.empty()) result.version = tensor->version;
  }
}

}  // namespace

Engine::Engine(device::Device& device, store::DerivedCache& derived, metrics::Metrics& metrics,
               EngineOptions options)
    : device_(device),
      metrics_(metrics),
      options_(std::move(options)),
      probe_(device),
      queues_(PolicyFor(device, options_)) {
  for (int i = 0; i <= options_.slots; ++i) {
    slots_.emplace_back(device, derived, metrics, /*tiny=*/i == options_.slots);
  }
  Stock(device.device_pool(), options_.slots + 1);
  Stock(device.pinned_pool(), options_.slots + 1);
  for (int i = 0; i < options_.slots; ++i) {
    threads_.emplace_back([this, i] { Work(slots_[i]); });
  }
  threads_.emplace_back([this] { Supervise(); });
}

Engine::~Engine() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  supervisor_needed_.notify_all();
  FailWaiting(absl::UnavailableError("the server is stopping; retry"));
  for (std::thread& thread : threads_) thread.join();
}

void Engine::Submit(ops::Job& job, const ops::Submission& submission) {
  job.submission = submission;
  job.demand.key.operation = submission.operation;
  job.arrival = Clock::now();
  Lock lock(mutex_);
  const bool run_inline = MayRunInline(job);
  ++unanswered_;
  if (!run_inline) {
    submission.operation->queued.Add();
    queues_.Push(job);
    return UnlockAndWake(lock);
  }
  lock.unlock();
  ops::Job* jobs[] = {&job};
  submission.operation->queue.Observe({});
  slots_.back().Run(jobs, /*heavy=*/false);
  Answer(jobs);
}

bool Engine::MayRunInline(const ops::Job& job) const {
  if (device_.lost()) return true;  // it fails at once
  return options_.run_lone_jobs_inline && options_.max_batch_delay.count() == 0 && !paused_ &&
         unanswered_ == 0 && job.arrival - idle_since_ >= kInlineAfter && IsTiny(job) &&
         !job.Dead(job.arrival);
}

void Engine::Work(Slot& slot) {
  prctl(PR_SET_TIMERSLACK, 1);  // by default, a timed wait may end 50 µs late
  Tasks tasks;
  Tasks dead;
  while (true) {
    Lock lock(mutex_);
    while (!stopping_ && (paused_ || queues_.NextDue() > Clock::now())) Sleep(lock);
    if (stopping_) return;
    const Clock::time_point now = Clock::now();
    const std::optional<batch::QueueId> queue = queues_.Pop(now, tasks, dead);
    UnlockAndWake(lock);

    AnswerDead(dead);
    if (!queue.has_value()) continue;
    std::vector<ops::Job*> jobs = Dequeued(tasks);
    for (const ops::Job* job : jobs) job->submission.operation->queue.Observe(now - job->arrival);
    slot.Run(jobs, queue->heavy);

    // The next scan of a corpus starts while this one's callers are answered.
    lock.lock();
    queues_.Release(*queue, jobs.front()->kernel_time);
    UnlockAndWake(lock);
    std::erase_if(jobs, [this](ops::Job* job) { return !CommitOrDefer(*job); });
    Answer(jobs);
  }
}

// Returns whether the job can be answered now.
bool Engine::CommitOrDefer(ops::Job& job) {
  if (job.output.store.empty()) return true;
  // A caller who has given up may have gone on to write the same names.
  job.FailIfDead(Clock::now());
  if (!job.ok()) {
    job.write = {};
    const absl::Status applied = job.store->CheckNotApplied(job.output.write_id);
    if (!applied.ok()) job.status = applied;
    return true;
  }
  if (const auto tensor = job.store->TryCommit(job.write)) {
    NoteCommit(job, *tensor);
    return true;
  }
  committers_.Run(job.space, [this, waiting = &job]() mutable {
    ops::Job& own = *waiting;
    own.FailIfDead(Clock::now());
    if (own.ok()) NoteCommit(own, own.store->Commit(std::move(own.write), own.cancelled));
    Answer({&waiting, 1});
  });
  return false;
}

void Engine::Sleep(Lock& lock) {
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
void Engine::UnlockAndWake(Lock& lock) {
  const bool wake = sleepers_ > 0 && !waking_ && !paused_ && queues_.NextDue() < alarm_;
  if (wake) waking_ = true;
  lock.unlock();
  if (wake) work_arrived_.notify_one();
}

// Finds what no batch reports: dead jobs in the queues, and a device that is stuck or dies idle.
void Engine::Supervise() {
  Tasks dead;
  Clock::time_point next_probe;
  while (!device_.lost()) {
    Lock lock(mutex_);
    if (!stopping_) supervisor_needed_.wait_for(lock, kTick);
    if (stopping_) return;
    const Clock::time_point now = Clock::now();
    const bool idle = unanswered_ == 0;
    queues_.RemoveDead(now, dead);
    lock.unlock();
    AnswerDead(dead);
    for (Slot& slot : slots_) {
      if (slot.Stuck(now)) device_.MarkLost("a batch is stuck inside the driver");
    }
    if (!idle || now < next_probe) continue;
    next_probe = now + std::chrono::seconds(1);
    Probe();
  }
  FailWaiting(DeviceLost());
  if (options_.on_device_lost) options_.on_device_lost(device_.why_lost());
}

void Engine::Probe() {
  try {
    probe_.Wait();
  } catch (const device::Error& error) {
    if (error.kind() == device::Error::Kind::kLost) device_.MarkLost(error.what());
  }
}

void Engine::FailWaiting(const absl::Status& why) {
  Tasks tasks;
  Lock lock(mutex_);
  queues_.RemoveDead(Clock::time_point::max(), tasks);
  lock.unlock();
  std::vector<ops::Job*> jobs = Dequeued(tasks);
  for (ops::Job* job : jobs) job->Fail(why);
  if (device_.lost()) metrics_.rejected.device_lost.Add(std::ssize(jobs));
  Answer(jobs);
}

void Engine::AnswerDead(Tasks& dead) {
  std::vector<ops::Job*> jobs = Dequeued(dead);
  for (ops::Job* job : jobs) job->FailIfDead(Clock::now());
  Answer(jobs);
}

// Every job leaves the engine here. One may be destroyed as soon as its receiver has its tag.
void Engine::Answer(std::span<ops::Job*> jobs) {
  if (jobs.empty()) return;
  if (device_.lost()) supervisor_needed_.notify_one();
  std::ranges::sort(jobs, {}, [](const ops::Job* job) {
    return std::pair(reinterpret_cast<uintptr_t>(job->submission.receiver), job->arrival);
  });
  std::vector<void*> tags;
  tags.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    ops::Receiver* const receiver = jobs[i]->submission.receiver;
    tags.push_back(jobs[i]->submission.tag);
    if (i + 1 < jobs.size() && jobs[i + 1]->submission.receiver == receiver) continue;
    receiver->Finished(tags);
    tags.clear();
  }

  const Lock lock(mutex_);
  unanswered_ -= std::ssize(jobs);
  if (unanswered_ > 0) return;
  idle_since_ = Clock::now();
  all_answered_.notify_all();
}

bool Engine::Drain(Clock::time_point deadline) {
  Lock lock(mutex_);
  queues_.StopDelaying();
  work_arrived_.notify_all();
  return all_answered_.wait_until(lock, deadline, [&] { return unanswered_ == 0; });
}

void Engine::SetPaused(bool paused) {
  Lock lock(mutex_);
  paused_ = paused;
  UnlockAndWake(lock);
}

int64_t Engine::waiting() const {
  const Lock lock(mutex_);
  return queues_.waiting();
}

}  // namespace vecreduce::engine
