// Fails the jobs whose integer results do not fit INT64.
#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "server/device/workspace.h"
#include "server/engine/job.h"

namespace vecreduce::ops {

// What such a job fails with.
absl::Status Overflowed();

class OverflowCheck {
 public:
  // Watch may be called this many times.
  OverflowCheck(device::Workspace& workspace, int64_t most) : workspace_(workspace), most_(most) {}

  // A flag for kernels to set. Floats need none, and get null.
  int32_t* Watch(Job& job, DType accumulator);

  // Call it after the launches. It waits for them if any job is watched.
  void FailJobs();

 private:
  device::Workspace& workspace_;
  const int64_t most_;
  int32_t* flags_ = nullptr;
  std::vector<Job*> jobs_;
};

}  // namespace vecreduce::ops
