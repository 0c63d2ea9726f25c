// The methods of the API. Transports, Stream, metrics and batching all follow from this list.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "server/api/decode.h"
#include "server/metrics/metrics.h"
#include "server/service/caller.h"

namespace vecreduce::service {

class Service;

// One call of a method that the engine does not run. One thread at a time uses it.
class Session {
 public:
  virtual ~Session() = default;

  // Each of the caller's messages in turn. It keeps no reference to them.
  virtual absl::Status Take(const google::protobuf::Message& request) = 0;
  // Then each reply. Says whether another follows.
  virtual absl::StatusOr<bool> Reply(google::protobuf::Message& response) = 0;
};

// An operation has `decode`, and most other methods have `open`. Stream has neither: it only
// carries calls of operations, so its transport does all its work.
struct Method {
  const google::protobuf::MethodDescriptor* descriptor = nullptr;
  const google::protobuf::Message* request_type = nullptr;
  const google::protobuf::Message* response_type = nullptr;
  bool writes = false;  // so it needs a write token

  api::Decoded (*decode)(const google::protobuf::Message&, const api::DecodeContext&) = nullptr;
  // The operation's fields in StreamRequest and StreamResponse, if they have one for it.
  const google::protobuf::FieldDescriptor* stream_request = nullptr;
  const google::protobuf::FieldDescriptor* stream_response = nullptr;

  std::unique_ptr<Session> (*open)(Service&, const Caller&) = nullptr;
  bool blocks = false;  // its sessions may wait for the device or the disk, destructors included

  metrics::Method* calls = nullptr;
  metrics::Operation* operation = nullptr;
  // Its calls on a Stream. For Stream itself, those whose operation is not known.
  metrics::Outcomes* stream_calls = nullptr;
};

// Adds each method's series to `metrics`.
std::vector<Method> AllMethods(metrics::Metrics& metrics);

}  // namespace vecreduce::service
