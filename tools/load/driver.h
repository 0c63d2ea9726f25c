// Decides when calls are sent, and times them.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/load/tally.h"
#include "tools/load/workload.h"

namespace vecreduce::load {

struct DriverOptions {
  std::string address;
  client::ClientOptions client;
  bool streamed = false;
  // Calls a second, evenly spaced and each timed from when it was due, so that a stall counts
  // against every call that it held up. 0: each answer brings the next call.
  double rate = 0;
  int in_flight = 1;    // over all connections; at least as many as those
  int connections = 1;  // each has its own thread
  // How long unanswered calls have at the end, before they are cancelled and count as errors.
  absl::Duration grace = absl::Seconds(5);
};

class Driver {
 public:
  // Connects and starts the warm-up. `workload` must outlive the driver.
  static absl::StatusOr<std::unique_ptr<Driver>> Start(const DriverOptions& options,
                                                       const Workload& workload);
  ~Driver();

  void BeginMeasuring();
  // Stops sending, and returns the measured time in seconds.
  double EndMeasuring();

  Tally Peek() const;
  // After EndMeasuring: waits for the last calls.
  Tally Finish();

 private:
  class Worker;
  enum class Phase : uint8_t { kWarmUp, kMeasuring, kDraining };

  Driver();

  std::atomic<Phase> phase_ = Phase::kWarmUp;
  std::chrono::steady_clock::time_point began_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace vecreduce::load
