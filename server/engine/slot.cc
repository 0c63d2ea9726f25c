#include "server/engine/slot.h"

#include <spdlog/spdlog.h>

#include <exception>
#include <new>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "server/device/error.h"
#include "server/engine/batch_run.h"

namespace vecreduce::engine {
namespace {

absl::Status OutOfMemory(const char* detail) {
  return absl::ResourceExhaustedError(
      absl::StrCat("out of memory: ", detail,
                   "; split the call, or leave more room by lowering --max_resident_bytes or "
                   "--max_queue_bytes"));
}

absl::Status Unexpected(const std::exception& error) {
  spdlog::error("a batch failed: {}", error.what());
  return absl::InternalError(error.what());
}

}  // namespace

Slot::Slot(device::Device& device, store::DerivedCache& derived, metrics::Metrics& metrics,
           bool tiny)
    : device_(device),
      derived_(derived),
      metrics_(metrics),
      urgent_(device, {.urgent = true, .mapped = tiny}),
      background_(device) {}

void Slot::Run(std::span<ops::Job* const> jobs, bool heavy) {
  device::Workspace& workspace = heavy ? background_ : urgent_;
  absl::Status status = Try(jobs, workspace);
  if (absl::IsResourceExhausted(status) && derived_.resting()) status = Try(jobs, workspace);
  if (status.ok()) return;
  if (jobs.size() == 1 || device_.lost()) return Fail(jobs, status);
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i]->FailIfDead(batch::Clock::now());
    if (jobs[i]->ok()) Run(jobs.subspan(i, 1), heavy);
  }
}

absl::Status Slot::Try(std::span<ops::Job* const> jobs, device::Workspace& workspace) {
  if (device_.lost()) return DeviceLost();
  try {
    Execute(jobs, workspace);
    return absl::OkStatus();
  } catch (const device::Error& error) {
    if (error.kind() == device::Error::Kind::kLost) device_.MarkLost(error.what());
    if (device_.lost()) return DeviceLost();
    return error.kind() == device::Error::Kind::kOutOfMemory ? OutOfMemory(error.what())
                                                             : Unexpected(error);
  } catch (const std::bad_alloc&) {
    return OutOfMemory("the host has no room");
  } catch (const std::exception& error) {
    return Unexpected(error);
  }
}

void Slot::Execute(std::span<ops::Job* const> jobs, device::Workspace& workspace) {
  metrics::Operation& operation = *jobs.front()->submission.operation;
  BatchRun run(jobs, workspace, derived_, metrics_);

  const batch::Clock::time_point start = batch::Clock::now();
  ++executions_;
  executing_ = true;
  const absl::Cleanup count = [&] {
    executing_ = false;
    operation.batch_requests.Observe(std::ssize(jobs));
    operation.launches.Add(workspace.launches());
  };
  run.Execute();

  // Planning and packing overlap the copies, so all that is left over counts as the upload.
  const std::chrono::nanoseconds total = batch::Clock::now() - start;
  const auto [kernels, download] = workspace.timing();
  for (ops::Job* job : jobs) job->kernel_time = kernels;
  operation.upload.Observe(std::max(total - kernels - download, std::chrono::nanoseconds()));
  operation.kernel.Observe(kernels);
  operation.download.Observe(download);
}

void Slot::Fail(std::span<ops::Job* const> jobs, const absl::Status& why) {
  for (ops::Job* job : jobs) {
    if (!job->ok()) continue;
    job->Fail(why);
    job->results.clear();
    if (absl::IsUnavailable(why)) metrics_.rejected.device_lost.Add();
    if (absl::IsResourceExhausted(why)) metrics_.rejected.out_of_memory.Add();
  }
}

bool Slot::Stuck(batch::Clock::time_point now) {
  const bool executing = executing_;
  const int64_t pulse = executions_ + urgent_.progress() + background_.progress();
  if (std::exchange(last_pulse_, pulse) != pulse || !executing) last_moved_ = now;
  // A CPU kernel may take as long as it likes.
  return device_.on_gpu() && (now - last_moved_) / 2 > device_.options().stuck_timeout;
}

}  // namespace vecreduce::engine
