// For tests of the transport itself, which need gRPC's own stubs: no retries, and every option.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "tests/support/test_server.h"
#include "vecreduce/v1/reduction.grpc.pb.h"
#include "vecreduce/v1/tensor.grpc.pb.h"

namespace vecreduce::test {

using Channel = std::shared_ptr<grpc::Channel>;

absl::Status ToAbsl(const grpc::Status& status);

// A context whose deadline keeps a broken server from hanging the test.
struct Context : grpc::ClientContext {
  explicit Context(std::chrono::nanoseconds timeout = std::chrono::seconds(20)) {
    set_deadline(std::chrono::system_clock::now() + timeout);
  }
};

// Sends `request` as it is, and returns the first reply's bytes.
absl::StatusOr<std::string> CallWithBytes(const Channel& channel, const std::string& path,
                                          const std::string& request);

// "SERVING", "NOT_SERVING", or the name of the status code.
std::string HealthOf(const Channel& channel, const std::string& service = "");

// `rows` copies of [3, 4], answered in raw bytes.
v1::NormalizeRequest ThreeFour(int64_t rows = 1);
// An error unless `response` is the right answer to that.
absl::Status CheckThreeFour(const v1::NormalizeResponse& response, int64_t rows = 1);
// Makes that call and checks it.
absl::Status CallThreeFour(const Channel& channel, grpc::ClientContext& context, int64_t rows = 1);
absl::Status CallThreeFour(const Channel& channel, int64_t rows = 1);

absl::Status PutOne(const Channel& channel, grpc::ClientContext& context,
                    const v1::PutRequest& request);
absl::Status PutOne(const Channel& channel, const std::string& name, const v1::Tensor& rows);

// An open Stream call. Dropping it cancels the call.
class TestStream {
 public:
  explicit TestStream(const Channel& channel, const std::string& token = "");

  bool Send(uint64_t id, const v1::NormalizeRequest& request);
  bool Send(const v1::StreamRequest& request) { return stream_->Write(request); }
  // The next reply, or the status with which the stream ended: OUT_OF_RANGE for OK.
  absl::StatusOr<v1::StreamResponse> Receive();
  void CloseSending() { stream_->WritesDone(); }
  void Cancel() { context_.TryCancel(); }

 private:
  Context context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::StreamRequest, v1::StreamResponse>> stream_;
};

// The error in a stream's reply as a status; OK if it has none.
absl::Status ErrorIn(const absl::StatusOr<v1::StreamResponse>& reply);

}  // namespace vecreduce::test
