// A real server inside the test process, called through gRPC on a loopback port. This header
// includes no gRPC, which would double the time that a test takes to compile.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/program/options.h"
#include "vecreduce/v1/reduction.pb.h"

namespace grpc {
class Channel;
}

namespace vecreduce {
class Server;
}

namespace vecreduce::test {

v1::NormalizeResponse ResponseTo(const v1::NormalizeRequest&);
v1::ReduceByKeyResponse ResponseTo(const v1::ReduceByKeyRequest&);
v1::ArgMaxResponse ResponseTo(const v1::ArgMaxRequest&);
v1::SimilarityResponse ResponseTo(const v1::SimilarityRequest&);
v1::ReduceResponse ResponseTo(const v1::ReduceRequest&);
v1::ClusterResponse ResponseTo(const v1::ClusterRequest&);
v1::ScoreFeaturesResponse ResponseTo(const v1::ScoreFeaturesRequest&);
v1::GetInfoResponse ResponseTo(const v1::GetInfoRequest&);
v1::ListResponse ResponseTo(const v1::ListRequest&);
v1::DeleteResponse ResponseTo(const v1::DeleteRequest&);
// Those that are streams take one message and give one.
v1::UpsertResponse ResponseTo(const v1::UpsertRequest&);
v1::UpdateResponse ResponseTo(const v1::UpdateRequest&);
v1::DeleteRowsResponse ResponseTo(const v1::DeleteRowsRequest&);
v1::GetRowsResponse ResponseTo(const v1::GetRowsRequest&);
v1::CountRowsResponse ResponseTo(const v1::CountRowsRequest&);
v1::ListTablesResponse ResponseTo(const v1::ListTablesRequest&);
v1::DropTableResponse ResponseTo(const v1::DropTableRequest&);

template <typename Request>
using ResponseOf = decltype(ResponseTo(std::declval<Request>()));
template <typename Request>
using Reply = absl::StatusOr<ResponseOf<Request>>;

// The sum of a metric's series whose labels contain `labels`, such as `operation="Normalize"`, in
// Prometheus text. A histogram's series are NAME_sum, NAME_count and NAME_bucket.
double MetricIn(const std::string& text, const std::string& name, const std::string& labels = "");

// A plaintext connection of its own, with no limit on the size of messages.
std::shared_ptr<grpc::Channel> Connect(const std::string& address);

class TestServer {
 public:
  // Free ports, poisoned pools, and the backend that VECREDUCE_TEST_BACKEND names (default cpu).
  static ServerOptions DefaultOptions();
  // One server with the default options, for all tests that need nothing else.
  static TestServer& Shared();

  // Ends the test program if the server does not start. Test such failures with Server::Start.
  explicit TestServer(const ServerOptions& options = DefaultOptions());
  ~TestServer();

  // Any unary call of any service. Thread-safe.
  template <typename Request>
  Reply<Request> Call(const Request& request) {
    ResponseOf<Request> response;
    if (absl::Status status = Unary(request, response); !status.ok()) return status;
    return response;
  }

  // Holds batching back until each of the calls is waiting or has been refused, so that they share
  // batches as far as they can. Replies are in the order of the requests.
  template <typename Request>
  std::vector<Reply<Request>> CallTogether(const std::vector<Request>& requests) {
    std::vector<ResponseOf<Request>> responses(requests.size());
    std::vector<Exchange> exchanges;
    for (size_t i = 0; i < requests.size(); ++i) exchanges.push_back({&requests[i], &responses[i]});
    Together(exchanges);
    std::vector<Reply<Request>> replies;
    for (size_t i = 0; i < requests.size(); ++i) {
      const absl::Status& status = exchanges[i].status;
      replies.push_back(status.ok() ? Reply<Request>(std::move(responses[i])) : status);
    }
    return replies;
  }

  absl::StatusOr<v1::PutResponse> Put(const std::vector<v1::PutRequest>& messages);
  // One message that creates or replaces `name`.
  absl::StatusOr<v1::PutResponse> Put(const std::string& name, const v1::Tensor& rows);
  absl::StatusOr<std::vector<v1::GetResponse>> Get(const v1::GetRequest& request);

  void PauseBatching();
  void ResumeBatching();
  // Returns once this many calls are waiting for a batch; fails the test after ten seconds.
  void AwaitQueued(int64_t calls);

  double Metric(const std::string& name, const std::string& labels = "");

  Server& server() { return *server_; }
  std::string address() const;
  // For generated stubs. It has no limit on the size of messages.
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

 private:
  struct Exchange {
    const google::protobuf::Message* request;
    google::protobuf::Message* response;
    absl::Status status;
  };

  absl::Status Unary(const google::protobuf::Message& request, google::protobuf::Message& response);
  void Together(std::vector<Exchange>& exchanges);

  std::unique_ptr<Server> server_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace vecreduce::test
