#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "tools/load/histogram.h"

namespace vecreduce::load {

// What became of the calls that ended after the warm-up.
struct Tally {
  struct Failures {
    int64_t count = 0;
    std::string example;
  };

  // Successes inside the measured time, and their payloads.
  int64_t calls = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
  // Of successes, also those that ended late: leaving them out would hide the slowest.
  Histogram latency;
  std::map<absl::StatusCode, Failures> failures;
  // At a fixed rate: calls that were due, but still waited for their turn when the time was up.
  int64_t unsent = 0;

  int64_t Errors() const {
    int64_t errors = 0;
    for (const auto& [code, failed] : failures) errors += failed.count;
    return errors;
  }

  void Merge(const Tally& other) {
    calls += other.calls;
    bytes_sent += other.bytes_sent;
    bytes_received += other.bytes_received;
    latency.Merge(other.latency);
    unsent += other.unsent;
    for (const auto& [code, failed] : other.failures) {
      failures[code].count += failed.count;
      failures[code].example = failed.example;
    }
  }
};

}  // namespace vecreduce::load
