#include "tests/support/grpc_calls.h"

#include <array>
#include <cmath>
#include <cstring>

#include "google/protobuf/wrappers.pb.h"
#include "grpcpp/generic/generic_stub.h"

namespace vecreduce::test {

absl::Status ToAbsl(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::StatusOr<std::string> CallWithBytes(const Channel& channel, const std::string& path,
                                          const std::string& request) {
  Context context;
  grpc::CompletionQueue queue;
  const grpc::Slice slice(request);
  const auto call =
      grpc::GenericStub(channel).PrepareUnaryCall(&context, path, {&slice, 1}, &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->StartCall();
  call->Finish(&reply, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  grpc::Slice bytes;
  if (status.ok()) status = reply.DumpToSingleSlice(&bytes);
  if (!status.ok()) return ToAbsl(status);
  return std::string(bytes.begin(), bytes.end());
}

std::string HealthOf(const Channel& channel, const std::string& service) {
  google::protobuf::StringValue request;  // the same on the wire as HealthCheckRequest
  request.set_value(service);
  const auto reply =
      CallWithBytes(channel, "/grpc.health.v1.Health/Check", request.SerializeAsString());
  if (!reply.ok()) return absl::StatusCodeToString(reply.status().code());
  if (*reply == "\x08\x01") return "SERVING";
  return *reply == "\x08\x02" ? "NOT_SERVING" : "something else";
}

v1::NormalizeRequest ThreeFour(int64_t rows) {
  constexpr std::array<float, 2> kRow = {3, 4};
  v1::NormalizeRequest request;
  v1::Tensor& input = *request.mutable_input();
  input.set_dtype(v1::DATA_TYPE_FLOAT32);
  input.add_shape(rows);
  input.add_shape(2);
  std::string& data = *input.mutable_data();
  data.resize(rows * sizeof kRow);
  for (int64_t i = 0; i < rows; ++i) std::memcpy(&data[i * sizeof kRow], kRow.data(), sizeof kRow);
  request.mutable_output()->set_raw(true);
  return request;
}

absl::Status CheckThreeFour(const v1::NormalizeResponse& response, int64_t rows) {
  const std::string& data = response.normalized().data();
  std::array<float, 2> row{};
  if (data.size() != rows * sizeof row) return absl::DataLossError("the reply has the wrong size");
  for (int64_t i = 0; i < rows; ++i) {
    std::memcpy(row.data(), &data[i * sizeof row], sizeof row);
    if (!(std::abs(row[0] - 0.6) < 1e-6 && std::abs(row[1] - 0.8) < 1e-6)) {
      return absl::DataLossError("the reply is wrong in row " + std::to_string(i));
    }
  }
  return absl::OkStatus();
}

absl::Status CallThreeFour(const Channel& channel, grpc::ClientContext& context, int64_t rows) {
  v1::NormalizeResponse response;
  const grpc::Status status =
      v1::ReductionService::NewStub(channel)->Normalize(&context, ThreeFour(rows), &response);
  return status.ok() ? CheckThreeFour(response, rows) : ToAbsl(status);
}

absl::Status CallThreeFour(const Channel& channel, int64_t rows) {
  Context context;
  return CallThreeFour(channel, context, rows);
}

absl::Status PutOne(const Channel& channel, grpc::ClientContext& context,
                    const v1::PutRequest& request) {
  v1::PutResponse response;
  const auto writer = v1::TensorService::NewStub(channel)->Put(&context, &response);
  writer->WriteLast(request, {});
  return ToAbsl(writer->Finish());
}

absl::Status PutOne(const Channel& channel, const std::string& name, const v1::Tensor& rows) {
  v1::PutRequest request;
  request.set_name(name);
  *request.mutable_rows() = rows;
  Context context;
  return PutOne(channel, context, request);
}

TestStream::TestStream(const Channel& channel, const std::string& token) {
  if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
  stream_ = v1::ReductionService::NewStub(channel)->Stream(&context_);
}

bool TestStream::Send(uint64_t id, const v1::NormalizeRequest& request) {
  v1::StreamRequest message;
  message.set_id(id);
  *message.mutable_normalize() = request;
  return Send(message);
}

absl::StatusOr<v1::StreamResponse> TestStream::Receive() {
  if (v1::StreamResponse reply; stream_->Read(&reply)) return reply;
  const grpc::Status status = stream_->Finish();
  return status.ok() ? absl::OutOfRangeError("the stream has ended") : ToAbsl(status);
}

absl::Status ErrorIn(const absl::StatusOr<v1::StreamResponse>& reply) {
  if (!reply.ok()) return absl::InternalError("no reply: " + reply.status().ToString());
  return {static_cast<absl::StatusCode>(reply->error().code()), reply->error().message()};
}

}  // namespace vecreduce::test
