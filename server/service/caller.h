// What the service knows of a call, whichever transport it came by.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/batch/task.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::service {

// What the server and its transport hold for any open call, whatever its messages.
inline constexpr int64_t kCallBytes = 8 << 10;

// Each includes those before it.
enum class Access : uint8_t { kNone, kRead, kWrite, kAdmin };

inline absl::Status Revoked() {
  return absl::UnauthenticatedError("the token was revoked or changed during this call");
}

// Who is calling. Service::Identify finds out.
struct Identity {
  // UNAUTHENTICATED once the token has lost a right, or its namespace, since the call began.
  absl::Status StillValid() const {
    const bool valid = !access_now || access_now->load(std::memory_order_relaxed) >= access;
    return valid ? absl::OkStatus() : Revoked();
  }

  Access access = Access::kAdmin;
  std::shared_ptr<const std::atomic<Access>> access_now;  // null without a token
  store::Store* store = nullptr;                          // the namespace; null: the default one
  uint32_t space = 0;                                     // its Store::number
  std::string authorization;                              // for peers. Never log it
  std::string traceparent;
};

struct Caller {
  // OK while someone still waits for the answer, and may have it. Any thread may call it.
  absl::Status Wanted() const {
    if (cancelled.load(std::memory_order_relaxed)) return absl::CancelledError("cancelled");
    if (deadline != batch::Clock::time_point::max() && batch::Clock::now() >= deadline) {
      return absl::DeadlineExceededError("the deadline has passed");
    }
    return identity.StillValid();
  }

  Identity identity;
  uint64_t connection = 0;  // for fair shares of memory and of batches
  std::string address;      // of the client, for the log
  batch::Clock::time_point deadline = batch::Clock::time_point::max();
  std::atomic<bool> cancelled = false;
};

// What a call is about, for the log. Service::NoteSubject fills it in.
struct Subject {
  std::string names;    // of tensors and tables, with commas between. Cut short, but not escaped
  bool stores = false;  // whether it has an output.store
};

}  // namespace vecreduce::service
