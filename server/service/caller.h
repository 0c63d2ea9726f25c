// What the service knows of a call, whichever transport it came by.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "server/batch/task.h"
#include "server/service/tokens.h"

namespace vecreduce::service {

// What the server and its transport hold for any open call, whatever its messages.
inline constexpr int64_t kCallBytes = 8 << 10;

struct Caller {
  // OK while someone still waits for the answer. Any thread may call it.
  absl::Status Wanted() const {
    if (cancelled.load(std::memory_order_relaxed)) return absl::CancelledError("cancelled");
    if (deadline != batch::Clock::time_point::max() && batch::Clock::now() >= deadline) {
      return absl::DeadlineExceededError("the deadline has passed");
    }
    return absl::OkStatus();
  }

  uint64_t connection = 0;  // for fair shares of memory and of batches
  Access access = Access::kWrite;
  batch::Clock::time_point deadline = batch::Clock::time_point::max();
  std::atomic<bool> cancelled = false;
};

}  // namespace vecreduce::service
