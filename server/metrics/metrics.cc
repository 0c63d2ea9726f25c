#include "server/metrics/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "server/device/device.h"

namespace vecreduce::metrics {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

// By gRPC's numbers, as Go spells them, so that dashboards made for go-grpc-middleware work.
constexpr std::array kCodes = {
    "OK",       "Canceled",       "Unknown",          "InvalidArgument",   "DeadlineExceeded",
    "NotFound", "AlreadyExists",  "PermissionDenied", "ResourceExhausted", "FailedPrecondition",
    "Aborted",  "OutOfRange",     "Unimplemented",    "Internal",          "Unavailable",
    "DataLoss", "Unauthenticated"};

}  // namespace

// Knows how to read each series. The HTTP server may keep it after Metrics has gone.
class Metrics::Exporter final : public prometheus::Collectable {
 public:
  using Text = const std::string&;
  using Read = std::function<void(ClientMetric&)>;

  void Add(MetricType type, Text name, Text help, const Labels& labels, Read read) {
    const std::lock_guard lock(mutex_);
    Group& group = groups_.try_emplace(name, Group{{name, help, type}}).first->second;
    ClientMetric& series = group.blank.metric.emplace_back();
    for (const auto& [label, value] : labels) series.label.push_back({label, value});
    group.readers.push_back(std::move(read));
  }

  // A counter or a gauge: the type decides which of the two values is shown.
  void AddNumber(MetricType type, Text name, Text help, const Labels& labels,
                 std::function<int64_t()> read) {
    Add(type, name, help, labels, [read = std::move(read)](ClientMetric& series) {
      series.counter.value = series.gauge.value = static_cast<double>(read());
    });
  }

  void Add(Text name, Text help, const Labels& labels, const Counter& counter) {
    AddNumber(MetricType::Counter, name, help, labels, [&counter] { return counter.Read(); });
  }

  void Add(Text name, Text help, Labels labels, const Outcomes& outcomes) {
    for (size_t code = 0; code < kCodes.size(); ++code) {
      labels["grpc_code"] = kCodes[code];
      AddNumber(MetricType::Counter, name, help, labels,
                [&outcomes, code] { return outcomes.by_code.Read(code); });
    }
  }

  void Add(Text name, Text help, const Labels& labels, const Histogram& histogram) {
    Add(MetricType::Histogram, name, help, labels, [&histogram](ClientMetric& series) {
      const std::span<const double> bounds = histogram.bounds();
      for (size_t i = 0; i <= bounds.size(); ++i) {
        series.histogram.sample_count += histogram.count(i);
        series.histogram.bucket.push_back(
            {series.histogram.sample_count,
             i < bounds.size() ? bounds[i] : std::numeric_limits<double>::infinity()});
      }
      series.histogram.sample_sum = histogram.sum();
    });
  }

  // By name, which reads "handled" before "started": no scrape shows more ends than starts.
  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::lock_guard lock(mutex_);
    std::vector<prometheus::MetricFamily> all;
    for (const auto& [name, group] : groups_) {
      std::vector<ClientMetric>& series = all.emplace_back(group.blank).metric;
      for (size_t i = 0; i < series.size(); ++i) group.readers[i](series[i]);
    }
    return all;
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    groups_.clear();
  }

  std::unique_ptr<prometheus::Exposer> exposer;

 private:
  struct Group {
    prometheus::MetricFamily blank;
    std::vector<Read> readers;  // one for each of its series
  };

  mutable std::mutex mutex_;
  std::map<std::string, Group> groups_;  // guarded by mutex_
};

Metrics::Metrics(device::Device& device, const std::string& version)
    : exporter_(std::make_shared<Exporter>()) {
  for (const auto& [reason, counter] : {std::pair{"queue_full", &rejected.queue_full},
                                        {"too_large", &rejected.too_large},
                                        {"draining", &rejected.draining},
                                        {"unauthenticated", &rejected.unauthenticated},
                                        {"permission_denied", &rejected.permission_denied},
                                        {"out_of_memory", &rejected.out_of_memory},
                                        {"device_lost", &rejected.device_lost}}) {
    exporter_->Add("vecreduce_rejected_total", "Calls turned away, by reason.",
                   {{"reason", reason}}, *counter);
  }
  for (const auto& [path, counter] : {std::pair{"pruned", &searches.pruned},
                                      {"exact", &searches.exact},
                                      {"fallback", &searches.fell_back}}) {
    exporter_->Add("vecreduce_search_queries_total",
                   "Queries of searches, by how they were answered.", {{"path", path}}, *counter);
  }
  exporter_->Add("vecreduce_search_retries_total", "Queries pruned again with more room.", {},
                 searches.retried);
  exporter_->Add("vecreduce_search_survivors_total", "Rows that pruned queries scored exactly.", {},
                 searches.survivors);
  const auto add_pool = [this](const char* name, const device::Pool& pool) {
    const char* const help = "Pooled memory, in use or kept for reuse.";
    AddGauge("vecreduce_pool_bytes", help, {{"pool", name}, {"state", "used"}},
             [&pool] { return pool.stats().used_bytes; });
    AddGauge("vecreduce_pool_bytes", help, {{"pool", name}, {"state", "idle"}},
             [&pool] { return pool.stats().idle_bytes; });
    exporter_->AddNumber(MetricType::Counter, "vecreduce_pool_allocations_total",
                         "Blocks that a pool took from the driver or the system.", {{"pool", name}},
                         [&pool] { return pool.stats().allocations; });
  };
  add_pool("device", device.device_pool());
  add_pool("pinned", device.pinned_pool());
  AddGauge("vecreduce_build_info", "Always 1.",
           {{"version", version},
            {"backend", AbslUnparseFlag(device.backend())},
            {"device", device.name()}},
           [] { return 1; });
  AddGauge("process_start_time_seconds", "When the server started, in Unix time.", {},
           [start = std::time(nullptr)] { return start; });
}

Metrics::~Metrics() {
  exporter_->Clear();
  // The HTTP server takes up to two seconds to notice, which no shutdown should wait for.
  if (exporter_->exposer) std::thread([exposer = std::move(exporter_->exposer)] {}).detach();
}

Method& Metrics::AddMethod(const std::string& type, const std::string& service,
                           const std::string& method) {
  Method& series = methods_.emplace_back();
  const Labels labels = {{"grpc_type", type}, {"grpc_service", service}, {"grpc_method", method}};
  exporter_->Add("grpc_server_started_total", "Calls started.", labels, series.started);
  exporter_->Add("grpc_server_handled_total", "Calls completed, whatever their status.", labels,
                 series.handled);
  exporter_->Add("grpc_server_handling_seconds", "Time from a call's start to its end.", labels,
                 series.handling);
  return series;
}

Operation& Metrics::AddOperation(const std::string& name) {
  Operation& series = operations_.emplace_back();
  for (const auto& [stage, durations] : {std::pair{"decode", &series.decode},
                                         {"queue", &series.queue},
                                         {"upload", &series.upload},
                                         {"kernel", &series.kernel},
                                         {"download", &series.download},
                                         {"encode", &series.encode}}) {
    exporter_->Add("vecreduce_stage_seconds",
                   "Time in each stage: for each call in decode, queue and encode, and for each "
                   "batch in upload, kernel and download.",
                   {{"operation", name}, {"stage", stage}}, *durations);
  }
  const Labels labels = {{"operation", name}};
  exporter_->Add("vecreduce_batch_requests", "Requests in each batch.", labels,
                 series.batch_requests);
  exporter_->Add("vecreduce_kernel_launches_total", "Kernel launches.", labels, series.launches);
  // A scrape may see a job's departure and miss its arrival.
  AddGauge("vecreduce_queue_requests", "Requests waiting for a batch.", labels,
           [&series] { return std::max<int64_t>(series.queued.Read(), 0); });
  return series;
}

Outcomes& Metrics::AddStreamCalls(const std::string& operation) {
  Outcomes& series = stream_calls_.emplace_back();
  exporter_->Add("vecreduce_stream_calls_total", "Calls on a Stream, whatever their status.",
                 {{"operation", operation}}, series);
  return series;
}

void Metrics::AddGauge(const std::string& name, const std::string& help, const Labels& labels,
                       std::function<int64_t()> read) {
  exporter_->AddNumber(MetricType::Gauge, name, help, labels, std::move(read));
}

void Metrics::AddCounter(const std::string& name, const std::string& help, const Labels& labels,
                         std::function<int64_t()> read) {
  exporter_->AddNumber(MetricType::Counter, name, help, labels, std::move(read));
}

absl::StatusOr<int> Metrics::Serve(const std::string& address) {
  try {
    exporter_->exposer = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    // The library's message is the same whatever the cause.
    return absl::FailedPreconditionError(
        "cannot listen there: the port is taken, or that is not an address of this machine");
  }
  exporter_->exposer->RegisterCollectable(exporter_);
  return exporter_->exposer->GetListeningPorts().front();
}

std::string Metrics::Text() const {
  return prometheus::TextSerializer().Serialize(exporter_->Collect());
}

}  // namespace vecreduce::metrics
