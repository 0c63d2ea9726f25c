// A Service with its listeners, as the flags describe it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "server/program/options.h"
#include "server/service/service.h"

namespace vecreduce {
namespace device {
class Driver;
}
namespace http {
class Listener;
}
namespace rpc {
class Frontend;
}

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
  ~Server();

  // Reports not serving, refuses new calls and finishes the accepted ones. Those still running
  // after `shutdown_grace` are cancelled. Later calls to it do nothing.
  void Shutdown();

  // Its addresses are as bound, with their real ports.
  const ServerOptions& options() const { return options_; }
  service::Service& service() { return *service_; }

 private:
  Server(ServerOptions options, Hooks hooks);

  absl::Status OpenService();
  absl::Status Listen();
  absl::Status ListenForHttp();
  void Stop(std::chrono::nanoseconds delay, std::chrono::nanoseconds linger);
  void OnDeviceLost(const std::string& why);

  ServerOptions options_;
  const Hooks hooks_;

  std::mutex frontend_mutex_;  // held to change frontend_, and by the engine's thread to use it
  std::unique_ptr<rpc::Frontend> frontend_;  // Stop destroys it before the service
  std::unique_ptr<http::Listener> http_;     // likewise; or null
  std::unique_ptr<service::Service> service_;
  std::unique_ptr<service::Shards> shards_;  // or null
};

}  // namespace vecreduce
