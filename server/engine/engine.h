// Runs jobs in batches on a device.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "server/batch/queues.h"
#include "server/batch/worker_pool.h"
#include "server/engine/job.h"
#include "server/engine/slot.h"

namespace vecreduce::engine {

struct EngineOptions {
  // The flags of these names.
  int64_t max_batch_requests = 1024;
  std::chrono::nanoseconds max_batch_delay{0};

  // Batches in flight.
  int slots = 4;
  // Whether Submit itself runs a tiny job that finds the engine idle. That saves two wake-ups,
  // which take longer than the job.
  bool run_lone_jobs_inline = true;

  // Called once, on a thread of the engine, when the device is lost. From then on every job fails
  // with UNAVAILABLE. A thread that is caught inside the driver may never hand its jobs back, so
  // the owner should give replies a moment to leave and then end the process with _exit.
  std::function<void(const std::string& why)> on_device_lost;
};

// Any thread may call any method.
class Engine {
 public:
  // Throws device::Error if the device has no room for the slots.
  Engine(device::Device& device, store::DerivedCache& derived, metrics::Metrics& metrics,
         EngineOptions options);
  // Fails waiting jobs with UNAVAILABLE, and waits for running ones.
  ~Engine();

  // The tag comes back through the receiver exactly once. Until then the job and the ticket must
  // stay where they are, untouched but for setting `cancelled`: a waiting job then comes back
  // within some milliseconds, and a running one when its plan next looks.
  void Submit(ops::Job& job, const ops::Submission& submission);

  // Stops waiting for --max_batch_delay, and returns true once every job has come back, or false
  // at `deadline`. Jobs may still be submitted.
  bool Drain(batch::Clock::time_point deadline);

  // For tests: no batch starts between these two.
  void Pause() { SetPaused(true); }
  void Resume() { SetPaused(false); }
  // Jobs that are in no batch yet.
  int64_t waiting() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool MayRunInline(const ops::Job& job) const;
  void Work(Slot& slot);
  void Sleep(Lock& lock);
  void UnlockAndWake(Lock& lock);
  void SetPaused(bool paused);
  void Supervise();
  void Probe();

  // These take the lock themselves.
  void FailWaiting(const absl::Status& why);
  void AnswerDead(std::vector<batch::Task*>& dead);
  void Answer(std::span<ops::Job*> jobs);
  bool CommitOrDefer(ops::Job& job);

  device::Device& device_;
  metrics::Metrics& metrics_;
  const EngineOptions options_;
  std::deque<Slot> slots_;  // the last is for jobs that run inline
  device::Workspace probe_;

  mutable std::mutex mutex_;  // guards the next group
  batch::Queues queues_;
  int64_t unanswered_ = 0;
  batch::Clock::time_point idle_since_;
  int sleepers_ = 0;
  batch::Clock::time_point alarm_ = batch::Clock::time_point::max();  // a sleeper looks by then
  bool waking_ = false;  // a sleeper has been told to look, and has not yet
  bool paused_ = false;
  bool stopping_ = false;

  std::condition_variable work_arrived_;
  std::condition_variable all_answered_;
  std::condition_variable supervisor_needed_;
  std::vector<std::thread> threads_;
  batch::WorkerPool committers_{"commit", 1};  // for writes that must wait, which no slot does
};

}  // namespace vecreduce::engine
