// Parses a request without copying its tensors' long `data` fields.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/api/decode.h"

namespace vecreduce::rpc {

// The fields of one request that are left where gRPC received them.
class DataLeftInPlace {
 public:
  // `total` counts the bytes of all such requests, which stay within `limit`. They are still under
  // gRPC's quota, and admission sees neither the rest of each slice's buffer nor the copy that
  // joins elements for converting.
  DataLeftInPlace(std::atomic<int64_t>& total, int64_t limit) : total_(total), limit_(limit) {}
  ~DataLeftInPlace() { Clear(); }
  DataLeftInPlace(const DataLeftInPlace&) = delete;
  DataLeftInPlace& operator=(const DataLeftInPlace&) = delete;

  // Like rpc::Parse, once, for an empty `message`. A tensor that is then in data() has one byte of
  // `data`, which only stands for the rest.
  absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

  const DataInPlace& data() const { return data_; }

 private:
  using Slices = std::vector<grpc::Slice>;

  bool Merge(const Slices& slices, google::protobuf::Message& message, int depth);
  void Leave(const Slices& data, v1::Tensor& tensor);
  void Clear();

  std::atomic<int64_t>& total_;
  const int64_t limit_;
  int64_t counted_ = 0;
  DataInPlace data_;
  std::list<grpc::Slice> slices_;  // a tiny slice holds its bytes itself, so they must not move
};

}  // namespace vecreduce::rpc
