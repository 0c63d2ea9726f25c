// The gRPC server: both services, health and reflection.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/grpc/services.h"
#include "server/program/options.h"

namespace vecreduce::rpc {

class Frontend {
 public:
  // Listens at `options.listen`, and at `options.health_listen` if that is set.
  static absl::StatusOr<std::unique_ptr<Frontend>> Start(const ServerOptions& options,
                                                         Services services);
  // Cancels the calls that are left, and waits until the engine has given their jobs back.
  virtual ~Frontend() = default;

  virtual int port() const = 0;
  virtual int health_port() const = 0;

  // Changes what health checks answer, and nothing else.
  virtual void ReportNotServing() = 0;
  // Also refuses new calls, and ends each Stream once it has answered what it has read.
  virtual void RefuseCalls(bool device_lost) = 0;
  // Waits for the accepted calls to end, and returns how many had not by `deadline`.
  virtual int64_t AwaitCalls(std::chrono::steady_clock::time_point deadline) = 0;
};

}  // namespace vecreduce::rpc
