// What the engine does when a real GPU goes wrong. A fault spoils the device for the whole process,
// so each case runs in a process of its own.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <vector>

#include "tests/gpu_fault/bad_kernel.h"
#include "tests/support/engine_rig.h"

namespace vecreduce::test {
namespace {

using absl::StatusCode;

EchoJob& JobThatLaunches(EngineRig& rig, BadKernel kernel) {
  EchoJob& job = rig.NewJob();
  job.also = [kernel](ops::Batch& batch) {
    Launch(kernel, batch.workspace().cuda_context());
    batch.workspace().Launch(EmptyKernel{});  // after which the workspace looks for errors
  };
  return job;
}

[[noreturn]] void ExitWithVerdict(bool passed) { std::_Exit(passed ? 0 : 1); }

// One job shares the bad launch's batch, two wait behind it, and one comes afterwards.
[[noreturn]] void LoseTheDevice(BadKernel kernel) {
  device::DeviceOptions options{.backend = device::Backend::kCuda};
  if (kernel == BadKernel::kOverstay) options.stuck_timeout = std::chrono::seconds(1);
  EngineRig rig({.max_batch_requests = 2, .slots = 1}, options);
  bool passed = rig.Submit(rig.NewJob()).Echoed();
  rig.engine->Pause();
  std::vector<EchoJob*> jobs = {&rig.Submit(JobThatLaunches(rig, kernel))};
  for (int i = 0; i < 3; ++i) jobs.push_back(&rig.Submit(rig.NewJob()));
  rig.engine->Resume();
  std::cerr << "the owner was told: " << rig.AwaitLoss() << "\n";
  jobs.push_back(&rig.Submit(rig.NewJob()));
  for (EchoJob* job : jobs) {
    passed = job->Code() == StatusCode::kUnavailable && passed;
    std::cerr << job->status << "\n";
  }
  ExitWithVerdict(passed);
}

[[noreturn]] void FailOneJob(bool out_of_memory) {
  EngineRig rig({}, {.backend = device::Backend::kCuda});
  EchoJob& bad = JobThatLaunches(rig, BadKernel::kTooManyThreads);
  if (out_of_memory) {
    bad.also = [](ops::Batch& batch) { batch.workspace().ScratchBytes(size_t{1} << 40); };
  }
  rig.engine->Pause();
  rig.Submit(bad);
  EchoJob& neighbour = rig.Submit(rig.NewJob());
  rig.engine->Resume();
  bad.Code();
  std::cerr << bad.status << "\n";
  ExitWithVerdict(neighbour.Echoed() && rig.Submit(rig.NewJob()).Echoed() && !rig.device->lost());
}

TEST(GpuFaultDeathTest, AnIllegalAddressFailsEveryJob) {
  EXPECT_EXIT(LoseTheDevice(BadKernel::kWriteToNull), testing::ExitedWithCode(0),
              "the owner was told: .*cudaErrorIllegalAddress");
}

TEST(GpuFaultDeathTest, AStuckKernelFailsEveryJob) {
  EXPECT_EXIT(LoseTheDevice(BadKernel::kOverstay), testing::ExitedWithCode(0),
              "the owner was told: a launch is stuck");
}

TEST(GpuFaultDeathTest, ARefusedLaunchFailsOneJob) {
  EXPECT_EXIT(FailOneJob(/*out_of_memory=*/false), testing::ExitedWithCode(0),
              "INTERNAL: launching a kernel");
}

TEST(GpuFaultDeathTest, RunningOutOfMemoryFailsOneJob) {
  EXPECT_EXIT(FailOneJob(/*out_of_memory=*/true), testing::ExitedWithCode(0),
              "RESOURCE_EXHAUSTED: out of memory");
}

}  // namespace
}  // namespace vecreduce::test
