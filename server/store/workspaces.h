#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/device/device.h"
#include "server/device/error.h"
#include "server/device/workspace.h"

namespace vecreduce::store {

// The store's own streams: as many as threads have needed at once, so that none waits for one.
class Workspaces {
 public:
  explicit Workspaces(device::Device& device) : device_(device) {}

  // Runs `work` on a free workspace and waits for the device, on every path. May be nested.
  absl::Status Run(absl::FunctionRef<absl::Status(device::Workspace&)> work);

  // The status that callers get for `error`.
  absl::Status Report(const device::Error& error);

 private:
  std::unique_ptr<device::Workspace> Take();

  device::Device& device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<device::Workspace>> free_;  // guarded by mutex_
};

}  // namespace vecreduce::store
