// vecreduce-server with a device that breaks on SIGUSR1, in the way that --fault names.
#include <csignal>
#include <memory>
#include <string>
#include <thread>

#include "absl/flags/flag.h"
#include "server/program/program.h"
#include "spdlog/spdlog.h"
#include "tests/support/faulty_driver.h"

ABSL_FLAG(std::string, fault, "lost",
          "lost or stuck, at the next launch; memory, for blocks over 8 MiB; or kernel, which runs "
          "one that really faults.");

namespace vecreduce::test {

void RunFaultingKernel();

namespace {

void BreakOnSignal(Faults& faults, sigset_t signals) {
  int signal = 0;
  sigwait(&signals, &signal);
  const std::string fault = absl::GetFlag(FLAGS_fault);
  if (fault == "lost") faults.launches_until_lost = 0;
  if (fault == "stuck") faults.launches_until_stuck = 0;
  if (fault == "memory") faults.max_allocation_bytes = 8 << 20;
#ifdef VECREDUCE_FAULTING_KERNEL
  if (fault == "kernel") RunFaultingKernel();
#endif
  spdlog::info("fault injected");
}

}  // namespace
}  // namespace vecreduce::test

int main(int argc, char** argv) {
  const auto faults = std::make_shared<vecreduce::test::Faults>();
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigset_t blocked = signals;  // the new thread must not take the server's signals either
  sigaddset(&blocked, SIGTERM);
  sigaddset(&blocked, SIGINT);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  std::thread([faults, signals] { vecreduce::test::BreakOnSignal(*faults, signals); }).detach();
  return vecreduce::RunProgram(argc, argv, {.wrap_driver = vecreduce::test::WithFaults(faults)});
}
