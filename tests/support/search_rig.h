// Runs searches through a Service without gRPC, on a path of the caller's choice. Tests and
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

#include "server/ops/similarity/similarity.h"
#include "server/service/options.h"
#include "server/service/service.h"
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
class SearchRig final : private ops::Receiver {
 public:
  explicit SearchRig(const device::DeviceOptions& options)
      : service_(Take(service::Service::Open({.device = options}))),
        series_(*service_->MethodFor(v1::SimilarityRequest()).operation) {}

  service::Service& service() { return *service_; }
  device::Device& device() { return service_->device(); }

  // A resident matrix, which lasts as long as the operand.
  ops::Operand Put(DType dtype, const Shape& shape, store::Writer::Fill fill) {
    const std::string name = "corpus";
    const auto writer = Take(store::Writer::Open(service_->store(), {.name = name}));
    Check(writer->Add(dtype, shape, fill));
    Take(writer->Commit(std::atomic<bool>(false)));
    ops::Operand operand = {.field = name, .dtype = dtype, .shape = shape};
    operand.resident = service_->store().Find(name);
    Check(service_->store().Delete(name));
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
    service_->engine().Pause();
    for (size_t i = 0; i < jobs.size(); ++i) {
      ops::SimilarityJob& job = *jobs[i];
      job.results.clear();
      job.pins.clear();
      if (job.scanned().resident != nullptr) job.pins.push_back(job.scanned().resident);
      job.output.max_reply_bytes = kMaxElements;
      job.demand = job.Describe();
      job.bytes = job.demand.scratch_bytes;
      service_->engine().Submit(job, {&series_, &tickets[i], this, &job});
    }
    service_->engine().Resume();
    while (unfinished_ > 0) std::this_thread::yield();
    for (const SearchJob& job : jobs) Check(job->status);
  }

  // Summed over all batches so far: device time from the first launch to the end of the last.
  double KernelSeconds() const { return series_.kernel.sum(); }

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
  const std::unique_ptr<service::Service> service_;
  metrics::Operation& series_;
};

}  // namespace vecreduce::test
