// Runs searches through the engine without gRPC, on a path of the caller's choice. Tests and
// bench/search use it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "server/device/device.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/similarity.h"
#include "server/store/store.h"
#include "server/store/writer.h"

namespace vecreduce::test {

using SearchJob = std::unique_ptr<ops::SimilarityJob>;

// `elements` must outlive the job.
template <typename T>
ops::Operand SentOperand(DType dtype, const Shape& shape, const T* elements) {
  ops::Operand operand = {.field = "operand", .dtype = dtype, .shape = shape};
  operand.sent = {reinterpret_cast<const std::byte*>(elements),
                  static_cast<size_t>(operand.bytes())};
  return operand;
}

template <typename T>
std::span<const T> ResultOf(const ops::Job& job, absl::string_view field) {
  const auto result = std::ranges::find(job.results, field, &ops::Result::field);
  if (result == job.results.end()) return {};
  return {reinterpret_cast<const T*>(result->host.get()),
          ElementsOf(result->shape) * SizeOf(result->dtype) / sizeof(T)};
}

// Methods throw if something fails.
class SearchRig final : private engine::Receiver {
 public:
  explicit SearchRig(const device::DeviceOptions& options)
      : device_(Take(device::Device::Open(options))),
        store_(Take(store::Store::Open({.max_resident_bytes = device_->memory_bytes()}, *device_))),
        metrics_(*device_, "rig"),
        engine_(*device_, *store_, metrics_, {}) {}

  device::Device& device() { return *device_; }

  // A resident matrix, which lasts as long as the operand.
  ops::Operand Put(DType dtype, const Shape& shape, store::Writer::Fill fill) {
    const std::string name = "corpus";
    const auto writer = Take(store::Writer::Open(*store_, {.name = name}));
    Check(writer->Add(dtype, shape, fill));
    Take(writer->Commit(std::atomic<bool>(false)));
    ops::Operand operand = {.field = name, .dtype = dtype, .shape = shape};
    operand.resident = store_->Find(name);
    Check(store_->Delete(name));
    return operand;
  }

  ops::Operand Put(const ops::Operand& sent) {
    return Put(sent.dtype, sent.shape, [&](device::Workspace& workspace, std::byte* to) {
      workspace.Copy(to, workspace.UploadBytes(sent.sent), sent.sent.size());
      return absl::OkStatus();
    });
  }

  // Submits the jobs together and waits for them all. A job may run again.
  void Run(std::span<const SearchJob> jobs) {
    std::vector<batch::Ticket> tickets(jobs.size());
    unfinished_ = jobs.size();
    engine_.Pause();
    for (size_t i = 0; i < jobs.size(); ++i) {
      ops::SimilarityJob& job = *jobs[i];
      job.results.clear();
      job.pins.clear();
      if (job.scanned().resident != nullptr) job.pins.push_back(job.scanned().resident);
      job.output.max_reply_bytes = kMaxElements;
      job.demand = job.Describe();
      job.bytes = job.demand.scratch_bytes;
      engine_.Submit(job, tickets[i], *this, &job);
    }
    engine_.Resume();
    while (unfinished_ > 0) std::this_thread::yield();
    for (const SearchJob& job : jobs) Check(job->status);
  }

  // Summed over all batches so far: device time from the first launch to the end of the last.
  double KernelSeconds() const {
    const std::string text = metrics_.Text();
    const std::string series =
        R"(vecreduce_stage_seconds_sum{operation="Similarity",stage="kernel"})";
    return std::stod(text.substr(text.find(series)).substr(series.size()));
  }

 private:
  static void Check(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(status.ToString());
  }

  template <typename T>
  static T Take(absl::StatusOr<T> result) {
    Check(result.status());
    return *std::move(result);
  }

  void Finished(std::span<void* const> tags) override { unfinished_ -= tags.size(); }

  std::atomic<size_t> unfinished_ = 0;
  const std::unique_ptr<device::Device> device_;
  const std::unique_ptr<store::Store> store_;
  metrics::Metrics metrics_;
  engine::Engine engine_;
};

}  // namespace vecreduce::test
