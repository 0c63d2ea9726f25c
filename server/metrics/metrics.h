// Every series that the server exports. Each is resolved once, so counting takes no lookup.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/batch/task.h"

namespace vecreduce::device {
class Device;
}

namespace vecreduce::metrics {

// The transport observes kDecode and kEncode, and the engine the rest.
enum class Stage : uint8_t { kDecode, kQueue, kUpload, kKernel, kDownload, kEncode };

// Why a call was turned away. The engine counts the last two for the jobs that it fails.
enum class Rejection : uint8_t {
  kQueueFull,
  kTooLarge,
  kDraining,
  kUnauthenticated,
  kPermissionDenied,
  kOutOfMemory,
  kDeviceLost,
};

// The grpc_server_* series of one method.
class Method {
 public:
  virtual void Started() = 0;
  virtual void Handled(absl::StatusCode code, std::chrono::nanoseconds elapsed) = 0;

 protected:
  ~Method() = default;
};

// Any thread may count and observe. The rest is for start-up, before Serve.
class Metrics {
 public:
  // Pool series are read from `device` at each scrape.
  Metrics(device::Device& device, const std::string& version);
  ~Metrics();

  // `type` is "unary", "client_stream", "server_stream" or "bidi_stream", and `service` a full
  // name. The result lives as long as this.
  Method& AddMethod(const std::string& type, const std::string& service, const std::string& method);

  // Each is called at every scrape, until StopServing.
  void WatchResidentBytes(std::function<int64_t()> read);
  void WatchQueueBytes(std::function<int64_t()> read);
  // Exports vecreduce_limit_bytes{flag=...}, for alerts on the two above.
  void SetLimit(const std::string& flag, int64_t bytes);

  // Serves /metrics at HOST:PORT and returns the port, which the system picks if it is 0.
  absl::StatusOr<int> Serve(const std::string& address);
  void StopServing();

  // What a scrape would get now.
  std::string Text() const;

  void Observe(batch::Operation operation, Stage stage, std::chrono::nanoseconds elapsed);
  void CountBatch(batch::Operation operation, int64_t requests, int64_t launches);
  void AddQueued(batch::Operation operation, int64_t requests);
  void CountRejected(Rejection reason);

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace vecreduce::metrics
