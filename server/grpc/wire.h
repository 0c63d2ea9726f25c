// Messages to and from the bytes that gRPC carries.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/api/parse_cost.h"

namespace vecreduce::rpc {

Survey SurveyMessage(grpc::ByteBuffer& bytes, const google::protobuf::Descriptor& type);

// A top-level integer field of a message that is not going to be parsed; 0 if it cannot be found.
uint64_t PeekVarint(grpc::ByteBuffer& bytes, int field_number);

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

void Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& bytes);

// Large `bytes` fields are not copied: the buffer points into `message` and keeps it alive.
// RESOURCE_EXHAUSTED, naming `limit_name`, if the result would exceed `limit`.
absl::Status Serialize(const std::shared_ptr<const google::protobuf::Message>& message,
                       int64_t limit, absl::string_view limit_name, grpc::ByteBuffer& bytes);

// The `data` of Tensor fields, by the field's name.
using TensorData = absl::flat_hash_map<absl::string_view, grpc::Slice>;

// The same for a message whose tensors' `data` lies elsewhere, and is not copied. Takes `message`
// apart.
absl::Status Serialize(google::protobuf::Message& message, const TensorData& data, int64_t limit,
                       absl::string_view limit_name, grpc::ByteBuffer& bytes);

// An error's text as every client can take it: ASCII, and well within gRPC's limit on metadata.
std::string Presentable(absl::string_view message);

}  // namespace vecreduce::rpc
