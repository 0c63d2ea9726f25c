#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "server/device/device.h"
#include "server/device/workspace.h"
#include "server/engine/job.h"
#include "server/metrics/metrics.h"

namespace vecreduce::store {
class DerivedCache;
}

namespace vecreduce::engine {

inline absl::Status DeviceLost() {
  return absl::UnavailableError("the device is lost and this server is stopping; retry");
}

// Room for one batch in flight. One thread runs it at a time.
class Slot {
 public:
  // A `tiny` slot is for batches so small that a copy would take longer than they do.
  Slot(device::Device& device, store::DerivedCache& derived, metrics::Metrics& metrics, bool tiny);

  // Gives each job its results and its write, or the reason why it has none. It does not throw. If
  // the batch fails and the device is still good, each job gets another try on its own.
  void Run(std::span<ops::Job* const> jobs, bool heavy);

  // Whether a batch is caught inside the driver, where its own timeout cannot fire. One other
  // thread asks this, several times a second.
  bool Stuck(batch::Clock::time_point now);

 private:
  // The error that is to be every job's, if any.
  absl::Status Try(std::span<ops::Job* const> jobs, device::Workspace& workspace);
  void Execute(std::span<ops::Job* const> jobs, device::Workspace& workspace);
  void Fail(std::span<ops::Job* const> jobs, const absl::Status& why);

  device::Device& device_;
  store::DerivedCache& derived_;
  metrics::Metrics& metrics_;
  device::Workspace urgent_;
  device::Workspace background_;
  std::atomic<bool> executing_ = false;
  std::atomic<int64_t> executions_ = 0;
  int64_t last_pulse_ = 0;  // these two are Stuck's own
  batch::Clock::time_point last_moved_;
};

}  // namespace vecreduce::engine
