// Requests into jobs.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/job.h"
#include "server/engine/limits.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::api {

struct DecodeContext {
  store::Store& store;  // the caller's namespace, with its tables
  const Limits& limits;
  int64_t max_reply_bytes;  // --max_message_bytes, or a stream's own limit
  bool may_write = true;    // whether the caller may use Output.store
  bool may_block = true;    // whether this thread may wait for the device, or work for long
};

// What a decoder gives if it would have to block and may not. Decode again on a thread that may.
inline absl::Status WouldBlock() {
  static const auto* const status =
      new absl::Status(absl::InternalError("the call cannot be decoded on an event loop"));
  return *status;
}

// What each operation's `Decode(const v1::SomeRequest&, const DecodeContext&)` returns; see
// server/ops/*/decode.cc. A decoder checks all that can be checked without the device, and keeps no
// memory in proportion to anything but the request itself, which must pass CheckKnown. The job's
// demand, bytes, output and pins are set. It points into the request, which must outlive it.
using Decoded = absl::StatusOr<std::unique_ptr<ops::Job>>;

}  // namespace vecreduce::api
