#pragma once

#include "absl/status/status.h"
#include "server/batch/admission.h"
#include "server/batch/queues.h"
#include "server/engine/engine.h"
#include "server/engine/job.h"

namespace vecreduce::engine {

// What Engine::Submit was given.
struct Call : batch::Entry {
  batch::Ticket* ticket;
  Receiver* receiver;
  void* tag;

  // The engine puts nothing else in its queues.
  static Call& Of(batch::Entry* entry) { return *static_cast<Call*>(entry); }

  ops::Job& job() const { return *static_cast<ops::Job*>(task); }
};

// For a job that is dead.
inline absl::Status CauseOfDeath(const ops::Job& job) {
  return batch::Clock::now() >= job.deadline
             ? absl::DeadlineExceededError("the deadline passed before the call was answered")
             : absl::CancelledError("the call was cancelled");
}

inline absl::Status DeviceLost() {
  return absl::UnavailableError("the device is lost and this server is stopping; retry");
}

}  // namespace vecreduce::engine
