#include "server/program/server.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/batch/admission.h"
#include "server/device/device.h"
#include "server/device/error.h"
#include "server/engine/engine.h"
#include "server/grpc/frontend.h"
#include "server/metrics/metrics.h"
#include "server/program/preflight.h"
#include "server/store/store.h"
#include "spdlog/spdlog.h"

namespace vecreduce {
namespace {

// For the last replies to leave the sockets' buffers before connections are closed.
constexpr auto kLinger = std::chrono::milliseconds(250);

// A card's memory goes to resident tensors and to calls, with a little left for the driver. Calls
// also take host memory, and on the CPU so does everything.
Limits WithDefaults(Limits limits, const device::Device& device) {
  const int64_t host = device::HostMemoryBytes();
  const int64_t memory = device.memory_bytes();
  if (limits.max_queue_bytes == 0) {
    limits.max_queue_bytes = device.on_gpu() ? std::min(host / 4, memory / 6) : host / 4;
  }
  if (limits.max_resident_bytes == 0) {
    limits.max_resident_bytes = device.on_gpu() ? memory / 5 * 4 : host / 2;
  }
  return limits;
}

v1::GetInfoResponse Describe(const device::Device& device, const ServerOptions& options) {
  v1::GetInfoResponse info;
  info.set_version(Version());
  info.set_backend(AbslUnparseFlag(device.backend()));
  info.set_device(device.name());
  auto& limits = *info.mutable_limits();
  limits["max_message_bytes"] = options.limits.max_message_bytes;
  limits["max_queue_bytes"] = options.limits.max_queue_bytes;
  limits["max_resident_bytes"] = options.limits.max_resident_bytes;
  limits["max_k"] = options.limits.max_k;
  limits["max_cluster_rows"] = options.limits.max_cluster_rows;
  limits["max_batch_requests"] = options.max_batch_requests;
  return info;
}

void WarnIfExposed(const ServerOptions& options) {
  if (IsLoopback(options.listen)) return;
  if (options.token_file.empty() && options.tls_client_ca.empty()) {
    spdlog::warn(
        "--listen={} is beyond loopback, and anyone who can reach it may read, replace and delete "
        "tensors; set --token_file or --tls_client_ca",
        options.listen);
  } else if (options.tls_cert.empty()) {
    spdlog::warn(
        "--listen={} is beyond loopback, and tokens and data travel in plaintext; set --tls_cert "
        "and --tls_key",
        options.listen);
  }
}

class RunningServer final : public Server {
 public:
  RunningServer(ServerOptions options, Hooks hooks)
      : options_(std::move(options)), hooks_(std::move(hooks)) {}

  ~RunningServer() override {
    Stop(/*delay=*/{}, /*linger=*/{});
    if (metrics_) metrics_->StopServing();
  }

  absl::Status Open() {
    VR_RETURN_IF_ERROR(Preflight(options_));
    VR_ASSIGN_OR_RETURN(std::optional<rpc::Tokens> tokens, ReadTokens(options_));
    VR_RETURN_IF_ERROR(OpenDevice());
    options_.limits = WithDefaults(options_.limits, *device_);
    VR_ASSIGN_OR_RETURN(store_, store::Store::Open({options_.limits.max_resident_bytes,
                                                    options_.data_dir, options_.preload_dir},
                                                   *device_));
    admission_ = std::make_unique<batch::Admission>(options_.limits.max_queue_bytes);
    OpenMetrics();
    VR_RETURN_IF_ERROR(OpenEngine());
    VR_RETURN_IF_ERROR(OpenFrontend(std::move(tokens)));
    VR_RETURN_IF_ERROR(ServeMetrics());
    WarnIfExposed(options_);
    return absl::OkStatus();
  }

  void Shutdown() override { Stop(options_.shutdown_delay, kLinger); }

  const std::string& address() const override { return address_; }
  const std::string& metrics_address() const override { return metrics_address_; }
  const std::string& health_address() const override { return health_address_; }
  engine::Engine& engine() override { return *engine_; }
  device::Device& device() override { return *device_; }
  std::string MetricsText() const override { return metrics_->Text(); }

 private:
  absl::Status OpenDevice() {
    device::DeviceOptions options{.cpu_threads = options_.cpu_threads,
                                  .stuck_timeout = options_.launch_timeout,
                                  .poison = options_.poison_pools,
                                  .wrap_driver = hooks_.wrap_driver};
    if (std::string error; !AbslParseFlag(options_.backend, &options.backend, &error)) {
      return absl::InvalidArgumentError(absl::StrCat("--backend=", options_.backend, ": ", error));
    }
    VR_ASSIGN_OR_RETURN(device_, device::Device::Open(options));
    return absl::OkStatus();
  }

  void OpenMetrics() {
    metrics_ = std::make_unique<metrics::Metrics>(*device_, Version());
    metrics_->WatchResidentBytes([this] { return store_->resident_bytes(); });
    metrics_->WatchQueueBytes([this] { return admission_->used_bytes(); });
    metrics_->SetLimit("max_queue_bytes", options_.limits.max_queue_bytes);
    metrics_->SetLimit("max_resident_bytes", options_.limits.max_resident_bytes);
  }

  absl::Status OpenEngine() {
    const engine::EngineOptions options{
        .max_batch_requests = options_.max_batch_requests,
        .max_batch_delay = options_.max_batch_delay,
        .on_device_lost = [this](const std::string& why) { OnDeviceLost(why); }};
    try {
      engine_ = std::make_unique<engine::Engine>(*device_, *store_, *metrics_, options);
    } catch (const device::Error& error) {
      return absl::UnavailableError(absl::StrCat("cannot set up the device: ", error.what()));
    }
    return absl::OkStatus();
  }

  absl::Status OpenFrontend(std::optional<rpc::Tokens> tokens) {
    const std::lock_guard lock(frontend_mutex_);
    if (device_->lost()) return absl::UnavailableError(device_->why_lost());
    VR_ASSIGN_OR_RETURN(
        frontend_, rpc::Frontend::Start(options_, {*engine_, *store_, *admission_, *metrics_,
                                                   options_.limits, Describe(*device_, options_),
                                                   std::move(tokens), options_.stall_timeout}));
    address_ = WithPort(options_.listen, frontend_->port());
    if (!options_.health_listen.empty()) {
      health_address_ = WithPort(options_.health_listen, frontend_->health_port());
    }
    return absl::OkStatus();
  }

  absl::Status ServeMetrics() {
    if (options_.metrics_listen.empty()) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(const int port, metrics_->Serve(options_.metrics_listen));
    metrics_address_ = WithPort(options_.metrics_listen, port);
    return absl::OkStatus();
  }

  void Stop(std::chrono::nanoseconds delay, std::chrono::nanoseconds linger) {
    const std::lock_guard one_at_a_time(shutdown_mutex_);
    if (!frontend_) return;
    frontend_->ReportNotServing();
    std::this_thread::sleep_for(delay);
    const auto deadline = batch::Clock::now() + options_.shutdown_grace;
    frontend_->RefuseCalls(/*device_lost=*/false);
    engine_->Drain(deadline);
    if (const int64_t left = frontend_->AwaitCalls(deadline); left > 0) {
      spdlog::warn("cancelling {} calls that did not end within --shutdown_grace", left);
    }
    std::this_thread::sleep_for(linger);
    std::unique_ptr<rpc::Frontend> frontend;  // destroyed outside the lock
    const std::lock_guard lock(frontend_mutex_);
    frontend.swap(frontend_);
  }

  void OnDeviceLost(const std::string& why) {
    {
      const std::lock_guard lock(frontend_mutex_);
      if (frontend_) frontend_->RefuseCalls(/*device_lost=*/true);
    }
    if (hooks_.on_device_lost) hooks_.on_device_lost(why);
  }

  ServerOptions options_;
  const Hooks hooks_;
  std::string address_;
  std::string metrics_address_;
  std::string health_address_;

  std::mutex shutdown_mutex_;
  std::mutex frontend_mutex_;  // held to change frontend_, and by the engine's thread to use it
  std::unique_ptr<rpc::Frontend> frontend_;  // Stop destroys it before all of the below

  std::unique_ptr<device::Device> device_;
  std::unique_ptr<store::Store> store_;
  std::unique_ptr<batch::Admission> admission_;
  std::unique_ptr<metrics::Metrics> metrics_;
  std::unique_ptr<engine::Engine> engine_;
};

}  // namespace

const char* Version() { return VECREDUCE_VERSION; }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Hooks hooks) {
  auto server = std::make_unique<RunningServer>(options, std::move(hooks));
  VR_RETURN_IF_ERROR(server->Open());
  return server;
}

}  // namespace vecreduce
