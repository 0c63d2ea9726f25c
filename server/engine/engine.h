// Runs jobs in batches on a device.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "server/batch/admission.h"
#include "server/engine/job.h"

namespace vecreduce::device {
class Device;
}
namespace vecreduce::metrics {
class Metrics;
}
namespace vecreduce::store {
class Store;
}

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

// Where finished jobs go, such as one thread of the transport.
class Receiver {
 public:
  // The tags of jobs that the engine has let go of: all of one batch that came from this receiver,
  // so that one wake-up serves them. Each job has its status and, if that is OK, its results.
  //
  // It is called on any thread, perhaps from inside Submit, with no lock held. It should only hand
  // the tags on.
  virtual void Finished(std::span<void* const> tags) = 0;

 protected:
  ~Receiver() = default;
};

// Any thread may call any method.
class Engine {
 public:
  // Throws device::Error if the device has no room for the slots.
  Engine(device::Device& device, store::Store& store, metrics::Metrics& metrics,
         EngineOptions options);
  // Fails waiting jobs with UNAVAILABLE, and waits for running ones.
  ~Engine();

  // `tag` comes back through `receiver` exactly once. Until then the job and the ticket must stay
  // where they are, untouched but for Cancel. The job's caller and deadline are set, and the ticket
  // covers job.bytes; it grows by whatever the data turn out to need.
  void Submit(ops::Job& job, batch::Ticket& ticket, Receiver& receiver, void* tag);

  // A waiting job comes back CANCELLED within some milliseconds, and a running one when its plan
  // next looks. Harmless before Submit and after the job has finished.
  static void Cancel(ops::Job& job) { job.cancelled.store(true, std::memory_order_relaxed); }

  // Stops waiting for --max_batch_delay, and returns true once every job has come back, or false
  // at `deadline`. Jobs may still be submitted.
  bool Drain(batch::Clock::time_point deadline);

  // For tests: no batch starts between these two.
  void Pause();
  void Resume();
  // Jobs that are in no batch yet.
  int64_t waiting() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace vecreduce::engine
