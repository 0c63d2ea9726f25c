// Messages to and from the bytes that gRPC carries.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/api/parse_cost.h"

namespace vecreduce::rpc {

api::ParseCost ParseCostOf(grpc::ByteBuffer& bytes, const google::protobuf::Descriptor& type);

// A top-level integer field of a message that is not going to be parsed; 0 if it cannot be found.
uint64_t PeekVarint(grpc::ByteBuffer& bytes, int field_number);

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

// The `data` of Tensor fields that lies outside their message, by the field's name.
using TensorData = absl::flat_hash_map<absl::string_view, grpc::Slice>;

// Takes `message` apart, so as to copy neither its tensors' long `data` nor `outside`.
void Serialize(google::protobuf::Message& message, grpc::ByteBuffer& bytes,
               const TensorData& outside = {});

// RESOURCE_EXHAUSTED, naming `limit_name`, if `reply` is longer than `limit`.
absl::Status CheckReplySize(const grpc::ByteBuffer& reply, int64_t limit,
                            absl::string_view limit_name = "--max_message_bytes");

}  // namespace vecreduce::rpc
