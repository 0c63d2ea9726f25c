// The methods of the API. Transports, Stream, metrics and batching all follow from this list.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "server/api/decode.h"
#include "server/api/session.h"
#include "server/metrics/metrics.h"

namespace vecreduce::service {

// An operation has `decode`, and most other methods have `open`. Stream and Ask have neither: they
// only carry other calls, or parts of them, so their transport does all their work.
struct Method {
  // Whether Service::Call can make it.
  bool HasOneReply() const {
    return (decode != nullptr || open != nullptr) &&
           (!descriptor->server_streaming() || join != nullptr);
  }

  const google::protobuf::MethodDescriptor* descriptor = nullptr;
  const google::protobuf::Message* request_type = nullptr;
  const google::protobuf::Message* response_type = nullptr;
  bool writes = false;       // so it needs a write token
  bool administers = false;  // it reaches every namespace, so it needs an admin token
  // With a shared database, its sessions need what other servers have written; and with `writes`,
  // all of that whatever --max_staleness allows.
  bool stored = true;

  api::Decoded (*decode)(const google::protobuf::Message&, const api::DecodeContext&) = nullptr;
  // The operation's fields in StreamRequest and StreamResponse, if they have one for it.
  const google::protobuf::FieldDescriptor* stream_request = nullptr;
  const google::protobuf::FieldDescriptor* stream_response = nullptr;

  std::function<std::unique_ptr<api::Session>(const api::SessionContext&)> open;
  bool blocks = false;  // its sessions may wait for the device or the disk, destructors included
  // For a reply in blocks that can also be one message: adds `block` to the end of `whole`.
  void (*join)(google::protobuf::Message& block, google::protobuf::Message& whole) = nullptr;

  metrics::Method* calls = nullptr;
  metrics::Operation* operation = nullptr;
  // Its calls on a Stream. For Stream itself, those whose operation is not known.
  metrics::Outcomes* stream_calls = nullptr;
};

// Adds each method's series to `metrics`.
std::vector<Method> AllMethods(metrics::Metrics& metrics);

}  // namespace vecreduce::service
