#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <array>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "server/device/device.h"
#include "server/metrics/tally.h"

namespace vecreduce::metrics {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

// Label values, each in the order of its enum.
constexpr std::array kOperations = {"Normalize", "ReduceByKey", "ArgMax",       "Similarity",
                                    "Reduce",    "Cluster",     "ScoreFeatures"};
constexpr std::array kStages = {"decode", "queue", "upload", "kernel", "download", "encode"};
constexpr std::array kRejections = {"queue_full",      "too_large",         "draining",
                                    "unauthenticated", "permission_denied", "out_of_memory",
                                    "device_lost"};
// As Go spells them, so that dashboards made for go-grpc-middleware work.
constexpr std::array kCodes = {
    "OK",       "Canceled",       "Unknown",          "InvalidArgument",   "DeadlineExceeded",
    "NotFound", "AlreadyExists",  "PermissionDenied", "ResourceExhausted", "FailedPrecondition",
    "Aborted",  "OutOfRange",     "Unimplemented",    "Internal",          "Unavailable",
    "DataLoss", "Unauthenticated"};

Histogram::BucketBoundaries SecondsBuckets() {
  return {Durations::kBounds.begin(), Durations::kBounds.end()};
}

Histogram::BucketBoundaries BatchBuckets() { return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}; }

class MethodSeries final : public Method {
 public:
  MethodSeries(Family<Counter>& started, Family<Counter>& handled, Family<Histogram>& seconds,
               Labels labels)
      : started_(started.Add(labels)), seconds_(seconds.Add(labels, SecondsBuckets())) {
    for (size_t code = 0; code < kCodes.size(); ++code) {
      labels["grpc_code"] = kCodes[code];
      handled_[code] = &handled.Add(labels);
    }
  }

  void Started() override { calls_.Add(kStarted, 1); }

  void Handled(absl::StatusCode code, std::chrono::nanoseconds elapsed) override {
    const auto number = static_cast<size_t>(code);
    calls_.Add(number < kCodes.size() ? number : static_cast<size_t>(absl::StatusCode::kUnknown),
               1);
    durations_.Observe(elapsed);
  }

  // Ends before starts, so that no scrape shows more of them.
  void Refresh() {
    durations_.MoveTo(seconds_);
    for (size_t code = 0; code < kCodes.size(); ++code)
      handled_[code]->Increment(calls_.Take(code));
    started_.Increment(calls_.Take(kStarted));
  }

 private:
  static constexpr size_t kStarted = kCodes.size();

  Tally<kStarted + 1> calls_;
  Durations durations_;
  Counter& started_;
  Histogram& seconds_;
  std::array<Counter*, kCodes.size()> handled_{};
};

struct OperationSeries {
  void Refresh() {
    for (size_t i = 0; i < kStages.size(); ++i) durations[i].MoveTo(*stages[i]);
    // A job's departure may be seen one scrape before its arrival.
    queued_so_far += queue_changes.Take(0);
    queued->Set(std::max(queued_so_far, 0.0));
  }

  std::array<Durations, kStages.size()> durations;
  Tally<1> queue_changes;
  double queued_so_far;
  std::array<Histogram*, kStages.size()> stages;
  Histogram* batch_requests;
  Counter* launches;
  Gauge* queued;
};

}  // namespace

class Metrics::State final : public prometheus::Collectable {
 public:
  State(device::Device& device, const std::string& version) {
    AddOperations();
    AddPools(device);
    auto& rejected = Counters("vecreduce_rejected_total", "Calls turned away, by reason.");
    for (size_t i = 0; i < kRejections.size(); ++i) {
      rejections[i] = &rejected.Add({{"reason", kRejections[i]}});
    }
    Gauges("vecreduce_build_info", "Always 1.")
        .Add({{"version", version},
              {"backend", AbslUnparseFlag(device.backend())},
              {"device", device.name()}})
        .Set(1);
    Gauges("process_start_time_seconds", "When the server started, in Unix time.")
        .Add({})
        .SetToCurrentTime();
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::lock_guard lock(scrape_mutex);
    for (const auto& refresh : refreshers) refresh();
    for (OperationSeries& series : operations) series.Refresh();
    for (MethodSeries& series : methods) series.Refresh();
    return registry.Collect();
  }

  Family<Counter>& Counters(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  Family<Gauge>& Gauges(const std::string& name, const std::string& help) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
  }
  Family<Histogram>& Histograms(const std::string& name, const std::string& help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }

  void Watch(Gauge& gauge, std::function<int64_t()> read) {
    const std::lock_guard lock(scrape_mutex);
    refreshers.emplace_back(
        [&gauge, read = std::move(read)] { gauge.Set(static_cast<double>(read())); });
  }

  OperationSeries& Of(batch::Operation operation) {
    return operations[static_cast<size_t>(operation)];
  }

  mutable std::array<OperationSeries, kOperations.size()> operations{};
  prometheus::Registry registry;
  std::array<Counter*, kRejections.size()> rejections{};
  mutable std::deque<MethodSeries> methods;  // the list is guarded by scrape_mutex

  mutable std::mutex scrape_mutex;
  std::vector<std::function<void()>> refreshers;  // guarded by scrape_mutex
  std::unique_ptr<prometheus::Exposer> exposer;

 private:
  void AddOperations() {
    auto& stages = Histograms("vecreduce_stage_seconds",
                              "Time in each stage: for each call in decode, queue and encode, and "
                              "for each batch in upload, kernel and download.");
    auto& batches = Histograms("vecreduce_batch_requests", "Requests in each batch.");
    auto& launches = Counters("vecreduce_kernel_launches_total", "Kernel launches.");
    auto& queued = Gauges("vecreduce_queue_requests", "Requests waiting for a batch.");
    for (size_t i = 0; i < kOperations.size(); ++i) {
      const Labels labels = {{"operation", kOperations[i]}};
      OperationSeries& series = operations[i];
      series.batch_requests = &batches.Add(labels, BatchBuckets());
      series.launches = &launches.Add(labels);
      series.queued = &queued.Add(labels);
      for (size_t stage = 0; stage < kStages.size(); ++stage) {
        series.stages[stage] = &stages.Add(
            {{"operation", kOperations[i]}, {"stage", kStages[stage]}}, SecondsBuckets());
      }
    }
  }

  void AddPools(device::Device& device) {
    auto& bytes = Gauges("vecreduce_pool_bytes", "Pooled memory, in use or kept for reuse.");
    auto& allocations = Counters("vecreduce_pool_allocations_total",
                                 "Blocks that a pool took from the driver or the system.");
    const auto add = [&](const char* name, const device::Pool& pool) {
      refreshers.emplace_back([&pool, &used = bytes.Add({{"pool", name}, {"state", "used"}}),
                               &idle = bytes.Add({{"pool", name}, {"state", "idle"}}),
                               &allocated = allocations.Add({{"pool", name}})] {
        const device::Pool::Stats stats = pool.stats();
        used.Set(static_cast<double>(stats.used_bytes));
        idle.Set(static_cast<double>(stats.idle_bytes));
        allocated.Increment(static_cast<double>(stats.allocations) - allocated.Value());
      });
    };
    add("device", device.device_pool());
    add("pinned", device.pinned_pool());
  }
};

Metrics::Metrics(device::Device& device, const std::string& version)
    : state_(std::make_shared<State>(device, version)) {}

Metrics::~Metrics() { StopServing(); }

Method& Metrics::AddMethod(const std::string& type, const std::string& service,
                           const std::string& method) {
  const std::lock_guard lock(state_->scrape_mutex);
  return state_->methods.emplace_back(
      state_->Counters("grpc_server_started_total", "Calls started."),
      state_->Counters("grpc_server_handled_total", "Calls completed, whatever their status."),
      state_->Histograms("grpc_server_handling_seconds", "Time from a call's start to its end."),
      Labels{{"grpc_type", type}, {"grpc_service", service}, {"grpc_method", method}});
}

void Metrics::WatchResidentBytes(std::function<int64_t()> read) {
  state_->Watch(state_->Gauges("vecreduce_resident_bytes", "Memory of resident tensors.").Add({}),
                std::move(read));
}

void Metrics::WatchQueueBytes(std::function<int64_t()> read) {
  state_->Watch(state_->Gauges("vecreduce_queue_bytes", "Memory of admitted calls.").Add({}),
                std::move(read));
}

void Metrics::SetLimit(const std::string& flag, int64_t bytes) {
  state_->Gauges("vecreduce_limit_bytes", "Limits, by the flag that sets each.")
      .Add({{"flag", flag}})
      .Set(static_cast<double>(bytes));
}

absl::StatusOr<int> Metrics::Serve(const std::string& address) {
  try {
    state_->exposer = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    // The library's message is the same whatever the cause.
    return absl::FailedPreconditionError(
        "cannot listen there: the port is taken, or that is not an address of this machine");
  }
  state_->exposer->RegisterCollectable(state_);
  return state_->exposer->GetListeningPorts().front();
}

void Metrics::StopServing() {
  if (!state_->exposer) return;
  {
    const std::lock_guard lock(state_->scrape_mutex);
    state_->refreshers.clear();
  }
  // The HTTP server takes up to two seconds to notice, which no shutdown should wait for.
  std::thread([exposer = std::move(state_->exposer)] {}).detach();
}

std::string Metrics::Text() const {
  return prometheus::TextSerializer().Serialize(state_->Collect());
}

void Metrics::Observe(batch::Operation operation, Stage stage, std::chrono::nanoseconds elapsed) {
  state_->Of(operation).durations[static_cast<size_t>(stage)].Observe(elapsed);
}

void Metrics::CountBatch(batch::Operation operation, int64_t requests, int64_t launches) {
  state_->Of(operation).batch_requests->Observe(static_cast<double>(requests));
  state_->Of(operation).launches->Increment(static_cast<double>(launches));
}

void Metrics::AddQueued(batch::Operation operation, int64_t requests) {
  state_->Of(operation).queue_changes.Add(0, requests);
}

void Metrics::CountRejected(Rejection reason) {
  state_->rejections[static_cast<size_t>(reason)]->Increment();
}

}  // namespace vecreduce::metrics
