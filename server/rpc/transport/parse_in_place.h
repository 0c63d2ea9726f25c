// Parses a request without copying its tensors' long `data` fields.
#pragma once

#include <list>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/rpc/decode.h"

namespace vecreduce::rpc {

// The fields that were left where gRPC received them.
struct Unparsed {
  DataInPlace data;
  std::list<grpc::Slice> slices;  // a tiny slice holds its bytes itself, so they must not move
};

// Like Parse, for an empty `message`. A tensor that is listed in `unparsed` has one byte of `data`,
// which only stands for the rest.
absl::Status ParseInPlace(grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                          Unparsed& unparsed);

}  // namespace vecreduce::rpc
