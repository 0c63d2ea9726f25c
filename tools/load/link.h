// Carries ready-made requests over one connection, without parsing the replies.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tools/load/workload.h"

namespace vecreduce::load {

// Each call occupies a numbered slot from Send until the listener hears of it.
// Send may come from any one thread at a time; all else comes from the thread that polls.
class Link {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // Runs within Poll, once for each Send, and may call Send.
    virtual void OnAnswer(int slot, const absl::Status& status, int64_t reply_bytes) = 0;
  };

  struct Options {
    std::string address;
    client::ClientOptions client;
    bool streamed = false;
    int slots = 1;
  };

  // Returns once connected. `workload` and `listener` must outlive the link.
  static absl::StatusOr<std::unique_ptr<Link>> Open(const Options& options,
                                                    const Workload& workload, Listener& listener);

  // Makes the workload's first call once, and fails if the server cannot be reached or will never
  // take such calls. Being turned away by a busy server is no failure.
  static absl::Status Probe(const Options& options, const Workload& workload);

  // Only once Finished.
  virtual ~Link() = default;

  virtual void Send(int slot, size_t request) = 0;
  // Handles one event, if one comes in time.
  virtual void Poll(std::chrono::milliseconds patience) = 0;
  // No Send follows.
  virtual void Close() = 0;
  // After Close: fails the calls that are still unanswered.
  virtual void Cancel() = 0;
  // Whether nothing more will happen unless there is another Send.
  virtual bool Finished() = 0;
};

}  // namespace vecreduce::load
