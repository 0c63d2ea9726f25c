// A Service with jobs whose plans the test writes. It needs no gRPC.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "server/engine/batch.h"
#include "server/service/options.h"
#include "server/service/service.h"
#include "tests/support/test_device.h"

namespace vecreduce::test {

// Replies with its input, in the field "values", after one launch for the whole batch.
class EchoJob final : public ops::Job {
 public:
  batch::Demand Describe() const override { return demand; }
  ops::Fields ReplyFields() const override {
    return {{"values", DType::kInt64, size_foreseen ? std::ssize(input) : 0}};
  }

  void RunBatch(ops::Batch& batch) const override {
    device::Workspace& workspace = batch.workspace();
    for (EchoJob* job : batch.Live<EchoJob>()) {
      std::byte* values = batch.Emit(*job, "values", DType::kInt64, {std::ssize(job->input)});
      if (!job->ok()) continue;
      workspace.Copy(values, workspace.Upload(job->input), job->input.size() * sizeof(int64_t));
      if (job->also) job->also(batch);
    }
    workspace.Launch(EmptyKernel{});
  }

  // Waits for the engine to hand the job back.
  absl::StatusCode Code() {
    if (answered.wait_for(std::chrono::seconds(60)) != std::future_status::ready) std::abort();
    return status.code();
  }

  bool Echoed() {
    return Code() == absl::StatusCode::kOk && results.size() == 1 &&
           std::equal(input.begin(), input.end(),
                      reinterpret_cast<const int64_t*>(results[0].host.get()));
  }

  std::vector<int64_t> input;
  bool size_foreseen = true;
  std::function<void(ops::Batch&)> also;  // more for the plan to do

  batch::Ticket ticket;
  std::promise<void> answer;  // throws if it is given twice
  std::future<void> answered = answer.get_future();
};

// Its jobs count as Reduce's.
class EngineRig final : public ops::Receiver {
 public:
  explicit EngineRig(engine::EngineOptions options = {},
                     const device::DeviceOptions& device_options = TestDeviceOptions()) {
    options.on_device_lost = [this](const std::string& why) { lost_.set_value(why); };
    service = service::Service::Open({.device = device_options,
                                      .engine = options,
                                      .limits = {.max_resident_bytes = 64 << 20}})
                  .value();
    device = &service->device();
    store = &service->store();
    engine = &service->engine();
  }
  // Jobs hold the device's memory, so they go after the engine and before the rest.
  ~EngineRig() { service->StopEngine(); }

  // One thread at a time.
  EchoJob& NewJob(int64_t elements = 3) {
    EchoJob& job = jobs_.emplace_back();
    for (int64_t i = 0; i < elements; ++i) job.input.push_back((std::ssize(jobs_) << 32) + i);
    job.store = store;
    job.bytes = elements * 16;
    job.output.max_reply_bytes = 1 << 20;
    job.ticket.Grow(job.bytes).IgnoreError();  // it has no limit
    return job;
  }

  EchoJob& Submit(EchoJob& job) {
    engine->Submit(job,
                   {service->MethodFor(v1::ReduceRequest()).operation, &job.ticket, this, &job});
    return job;
  }

  void Finished(std::span<void* const> tags) override {
    ++deliveries;
    for (void* tag : tags) static_cast<EchoJob*>(tag)->answer.set_value();
  }

  // What the owner was told, or nothing after ten seconds.
  std::string AwaitLoss() {
    std::future<std::string> why = lost_.get_future();
    return why.wait_for(std::chrono::seconds(10)) == std::future_status::ready ? why.get() : "";
  }

  std::unique_ptr<service::Service> service;
  device::Device* device;
  store::Store* store;
  engine::Engine* engine;
  std::atomic<int> deliveries = 0;

 private:
  std::deque<EchoJob> jobs_;
  std::promise<std::string> lost_;
};

}  // namespace vecreduce::test
