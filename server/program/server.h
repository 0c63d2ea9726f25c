// The whole service in one object: engine, store, gRPC and metrics.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/program/options.h"

namespace vecreduce {
namespace device {
class Device;
class Driver;
}  // namespace device
namespace engine {
class Engine;
}

// Such as "0.1.0".
const char* Version();

class Server {
 public:
  struct Hooks {
    // Called once, on any thread, when the device is lost. The server then refuses every call. It
    // may never be able to shut down, so the owner should end the process with _exit.
    std::function<void(const std::string& why)> on_device_lost;
    // Lets a test put its own driver in front of the real one.
    std::function<std::unique_ptr<device::Driver>(std::unique_ptr<device::Driver>)> wrap_driver;
  };

  // Returns once tensors are loaded and calls are being served. An error is one line that names
  // the flag at fault.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options,
                                                       Hooks hooks = {});
  // Like Shutdown, but gives callers no time to notice or to read their last replies.
  virtual ~Server() = default;

  // Reports not serving, refuses new calls and finishes the accepted ones. Those still running
  // after `shutdown_grace` are cancelled. Later calls to it do nothing.
  virtual void Shutdown() = 0;

  // The addresses as bound, with their real ports; empty if not asked for.
  virtual const std::string& address() const = 0;
  virtual const std::string& metrics_address() const = 0;
  virtual const std::string& health_address() const = 0;

  virtual engine::Engine& engine() = 0;
  virtual device::Device& device() = 0;
  // What /metrics would answer.
  virtual std::string MetricsText() const = 0;
};

}  // namespace vecreduce
