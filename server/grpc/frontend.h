// The gRPC server: every method of a Service, health and reflection.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "grpcpp/server.h"
#include "server/grpc/call.h"

namespace vecreduce::rpc {

struct TlsFiles {
  std::string cert;  // empty: plaintext
  std::string key;
  std::string client_ca;
};

class Frontend {
 public:
  // `threads` poll for calls. With `spare_core`, one may poll without sleeping: see EventLoop.
  Frontend(service::Service& service, int threads, bool spare_core,
           std::chrono::nanoseconds stall_timeout);
  // Cancels the calls that are left, and waits until the engine has given their jobs back.
  ~Frontend();

  // Each returns the port. The second, which is optional, serves health alone, in plaintext.
  absl::StatusOr<int> Listen(const std::string& address, const TlsFiles& tls);
  absl::StatusOr<int> ListenForHealth(const std::string& address);

  // Changes what health checks answer, and nothing else.
  void ReportNotServing();
  // For when the service has stopped serving: also ends each Stream, once it has answered what it
  // has read.
  void Drain();
  // Waits for the accepted calls to end, and returns how many had not by `deadline`.
  int64_t AwaitCalls(std::chrono::steady_clock::time_point deadline) const;

 private:
  absl::StatusOr<std::unique_ptr<grpc::Server>> Build(grpc::ServerBuilder& builder,
                                                      const std::string& flag);

  const int threads_;
  Shared shared_;
  std::string address_;
  int port_ = 0;
  std::map<std::string, RawService> services_;  // by full name
  std::deque<Call::Route> routes_;
  std::deque<CallLoop> loops_;
  std::unique_ptr<EventLoop> health_loop_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::Server> health_server_;
};

}  // namespace vecreduce::rpc
