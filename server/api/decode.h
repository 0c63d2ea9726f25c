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
};

// What each operation's `Decode(const v1::SomeRequest&, const DecodeContext&)` returns; see
// server/ops/*/decode.cc. A decoder checks all that can be checked without the device, and takes no
// memory in proportion to anything but the request itself, which must pass CheckKnown. The job's
// demand, bytes, output and pins are set. It points into the request, which must outlive it.
using Decoded = absl::StatusOr<std::unique_ptr<ops::Job>>;

}  // namespace vecreduce::api
