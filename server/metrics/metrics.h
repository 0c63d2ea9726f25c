// Every series that the server exports. Whoever counts holds the series, and looks nothing up.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/metrics/series.h"

namespace vecreduce::device {
class Device;
}

namespace vecreduce::metrics {

// Calls that have ended, by their status code.
struct Outcomes {
  void Add(absl::StatusCode code) { by_code.Add(1, static_cast<size_t>(code)); }

  Counters<static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1> by_code;
};

// The grpc_server_* series of one method.
struct Method {
  Counter started;
  Outcomes handled;
  Durations handling;
};

struct Operation {
  static constexpr std::array<double, 11> kBatches = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024};

  // The stages of a call. Whoever parses and serializes it observes the first and the last.
  Durations decode, queue, upload, kernel, download, encode;
  Histogram batch_requests{kBatches};
  Counter launches;
  Counter queued;
};

// Calls that were turned away. The engine counts the last two, for the jobs that it fails.
struct Rejections {
  Counter queue_full, too_large, draining, unauthenticated, permission_denied;
  Counter out_of_memory, device_lost;
};

// The queries of searches, by how they were answered, and what pruning them took.
struct Searches {
  Counter pruned, exact, fell_back;
  Counter retried, survivors;
};

// Any thread may count and observe. Series are added at start-up, and live as long as this.
class Metrics {
 public:
  using Labels = std::map<std::string, std::string>;

  // Pool series are read from `device` at each scrape.
  Metrics(device::Device& device, const std::string& version);
  ~Metrics();

  // `type` is "unary", "client_stream", "server_stream" or "bidi_stream", and `service` a full
  // name.
  Method& AddMethod(const std::string& type, const std::string& service, const std::string& method);
  Operation& AddOperation(const std::string& name);
  Outcomes& AddStreamCalls(const std::string& operation);
  // `read` is called at every scrape. These two may be called at any time.
  void AddGauge(const std::string& name, const std::string& help, const Labels& labels,
                std::function<int64_t()> read);
  void AddCounter(const std::string& name, const std::string& help, const Labels& labels,
                  std::function<int64_t()> read);

  // Serves /metrics at HOST:PORT and returns the port, which the system picks if it is 0.
  absl::StatusOr<int> Serve(const std::string& address);
  // What a scrape would get now.
  std::string Text() const;

  Rejections rejected;
  Searches searches;

 private:
  class Exporter;

  std::deque<Method> methods_;
  std::deque<Operation> operations_;
  std::deque<Outcomes> stream_calls_;
  const std::shared_ptr<Exporter> exporter_;
};

}  // namespace vecreduce::metrics
