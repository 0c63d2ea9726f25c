#include "server/store/workspaces.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace vecreduce::store {

absl::Status Workspaces::Run(absl::FunctionRef<absl::Status(device::Workspace&)> work) {
  try {
    if (device_.lost()) throw device::Error(device::Error::Kind::kLost, device_.why_lost());
    std::unique_ptr<device::Workspace> workspace = Take();
    const absl::Cleanup give_back = [&] {
      workspace->Reset();
      const std::lock_guard lock(mutex_);
      free_.push_back(std::move(workspace));
    };
    absl::Status status = work(*workspace);
    workspace->Wait();
    return status;
  } catch (const device::Error& error) {
    return Report(error);
  }
}

absl::Status Workspaces::Report(const device::Error& error) {
  if (error.kind() == device::Error::Kind::kLost) device_.MarkLost(error.what());
  if (device_.lost()) {
    return absl::UnavailableError(absl::StrCat("the device is lost: ", device_.why_lost()));
  }
  if (error.kind() == device::Error::Kind::kOutOfMemory) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the device ran out of memory before --max_resident_bytes was reached (",
                     error.what(), "); Delete tensors to make room"));
  }
  return absl::InternalError(absl::StrCat("the device refused an operation: ", error.what()));
}

std::unique_ptr<device::Workspace> Workspaces::Take() {
  {
    const std::lock_guard lock(mutex_);
    if (!free_.empty()) {
      std::unique_ptr<device::Workspace> workspace = std::move(free_.back());
      free_.pop_back();
      return workspace;
    }
  }
  return std::make_unique<device::Workspace>(device_);
}

}  // namespace vecreduce::store
