#include "server/program/program.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <latch>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/time/time.h"
#include "hwy/targets.h"
#include "server/grpc/grpc_settings.h"
#include "server/program/flags.h"
#include "server/program/logging.h"
#include "server/program/probe.h"
#include "server/store/shared_database.h"
#include "spdlog/spdlog.h"

namespace vecreduce {
namespace {

using namespace std::chrono_literals;

// What the main thread shares with others that are never joined.
struct Process {
  std::atomic<bool> serving = false;
  std::atomic<bool> device_lost = false;
  std::latch stop{1};
  std::latch started{1};
  std::mutex mutex;
  service::Service* service = nullptr;  // guarded by mutex; from the start until the stop
};

sigset_t SetOf(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

// One that comes while tensors are still loading stays pending until they have.
void WatchHangUps(Process& process) {
  process.started.wait();
  const sigset_t hang_up = SetOf({SIGHUP});
  for (int signal = 0; sigwait(&hang_up, &signal) == 0;) {
    const std::lock_guard lock(process.mutex);
    if (process.service != nullptr) process.service->ReloadTokens();
  }
}

// Also ends a process that cannot stop, so that the grace period is a promise.
void WatchSignals(sigset_t signals, Process& process, std::chrono::nanoseconds patience) {
  int signal = 0;
  sigwait(&signals, &signal);
  if (!process.serving) std::_Exit(EXIT_SUCCESS);  // still loading, with nothing to finish
  process.stop.count_down();
  const timespec timeout = absl::ToTimespec(absl::FromChrono(patience));
  const bool again = sigtimedwait(&signals, nullptr, &timeout) > 0;
  spdlog::error(again ? "a second signal: exiting now" : "calls would not stop: exiting now");
  std::_Exit(kExitFailure);
}

void StopWhenStdinEnds() {
  char byte = 0;
  ssize_t count = 0;
  do {
    count = read(STDIN_FILENO, &byte, 1);
  } while (count > 0 || (count < 0 && errno == EINTR));
  kill(getpid(), SIGTERM);
}

// Destructors could wait for the device for ever, so none runs.
void ExitForLostDevice(const std::string& why) {
  spdlog::critical("exiting for a restart, because the device is lost: {}", why);
  std::this_thread::sleep_for(1s);  // for the errors and the health status to reach callers
  std::_Exit(kExitDeviceLost);
}

void LogDataFolder(const ServerOptions& options) {
  if (!options.database.empty()) {
    spdlog::info("uploads are kept in the PostgreSQL database of --database");
  } else if (!options.data_dir.empty()) {
    spdlog::info("uploads are kept in {}", options.data_dir);
  } else if (options.in_memory) {
    spdlog::info("uploads will be gone after a restart, since --in_memory is set");
  } else {
    spdlog::warn(
        "uploads will be gone after a restart, since only a fixed port has a default data folder; "
        "set --data_dir or --in_memory");
  }
}

void LogReady(Server& server) {
  const ServerOptions& bound = server.options();
  std::string line = "ready: listen=" + bound.listen;
  if (!bound.metrics_listen.empty()) line += " metrics_listen=" + bound.metrics_listen;
  if (!bound.health_listen.empty()) line += " health_listen=" + bound.health_listen;
  if (!bound.http_listen.empty()) line += " http_listen=" + bound.http_listen;
  const v1::GetInfoResponse& info = server.service().info();
  spdlog::info("{} version={} backend={} device=\"{}\"", line, info.version(), info.backend(),
               info.device());
}

int Serve(const CommandLine& command, Server::Hooks hooks) {
  const ServerOptions& options = command.options;
  static Process process;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // a file past its size limit is an error for one Put
  const sigset_t signals = SetOf({SIGTERM, SIGINT, SIGHUP});
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread(WatchHangUps, std::ref(process)).detach();
  std::thread(WatchSignals, SetOf({SIGTERM, SIGINT}), std::ref(process),
              options.shutdown_delay + options.shutdown_grace + 4s)
      .detach();
  if (command.stop_with_stdin) std::thread(StopWhenStdinEnds).detach();

  hooks.on_device_lost = [](const std::string& why) {
    process.device_lost = true;
    std::thread(ExitForLostDevice, why).detach();
  };
  absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(options, std::move(hooks));
  if (!server.ok()) {
    spdlog::error("cannot start: {}", std::string(server.status().message()));
    return kExitFailure;
  }
  process.serving = true;
  process.service = &(*server)->service();
  process.started.count_down();
  LogDataFolder(options);
  LogReady(**server);

  process.stop.wait();
  spdlog::info("stopping: finishing the accepted calls");
  (*server)->Shutdown();
  if (process.device_lost) std::_Exit(kExitDeviceLost);
  {
    const std::lock_guard lock(process.mutex);
    process.service = nullptr;
  }
  server->reset();
  spdlog::info("stopped");
  return EXIT_SUCCESS;
}

int Copy(const std::string& folder, const std::string& database) {
  const absl::Status status = store::CopyToPostgres(folder, database);
  if (!status.ok()) spdlog::error("cannot copy: {}", std::string(status.message()));
  return status.ok() ? EXIT_SUCCESS : kExitFailure;
}

}  // namespace

int RunProgram(int argc, char** argv, Server::Hooks hooks) {
  rpc::TuneProcess();
  const CommandLine command = ParseCommandLine(argc, argv);
  SetUpLogging(command.json_logs, command.log_level);
  if (!command.cpu_avx512) hwy::DisableTargets(HWY_AVX3);
  // Left to the first kernel, the choice would show other threads the disabled loops for a moment.
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  if (!command.copy_from.empty()) return Copy(command.copy_from, command.options.database);
  if (command.probe.empty()) return Serve(command, std::move(hooks));

  const absl::Status health = Probe(command.probe);
  std::cout << (health.ok() ? "SERVING" : health.message()) << '\n';
  return health.ok() ? EXIT_SUCCESS : kExitFailure;
}

}  // namespace vecreduce
