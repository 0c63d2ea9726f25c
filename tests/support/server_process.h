// vecreduce-server as a child process.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tests/support/temp_folder.h"

namespace vecreduce::test {

// Asks every few milliseconds, for up to twenty seconds. For ASSERT_TRUE.
bool Eventually(const std::function<bool()>& condition);

class ServerProcess {
 public:
  // Starts `program`, which lies beside the test program, on free ports and the backend that
  // VECREDUCE_TEST_BACKEND names; `flags` may say otherwise. Returns once it is ready or has ended.
  explicit ServerProcess(const std::vector<std::string>& flags = {},
                         const std::string& program = "vecreduce-server");
  // Kills it, and shows its output if the test has failed.
  ~ServerProcess();
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  // What the ready line says for "listen", "metrics_listen" or "health_listen"; or empty.
  std::string address(const std::string& flag = "listen") const;
  // Standard output and error so far.
  std::string output() const;
  // Scrapes /metrics. The arguments are as for MetricIn.
  double Metric(const std::string& name, const std::string& labels = "") const;
  // The most resident memory that it has had.
  int64_t PeakMemoryBytes() const;

  void Signal(int signal) const;
  bool Running();
  // The exit status, or minus the signal that ended it. Fails the test after twenty seconds.
  int Wait();
  // SIGTERM, then Wait.
  int Stop();

 private:
  TempFolder folder_;
  pid_t pid_ = 0;  // 0 once it has ended
  int status_ = 0;
};

// A blocking socket connected to 127.0.0.1 at the port of HOST:PORT, or -1.
int ConnectToLoopback(const std::string& address);

}  // namespace vecreduce::test
