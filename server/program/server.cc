#include "server/program/server.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/grpc/frontend.h"
#include "server/grpc/grpc_settings.h"
#include "server/http/listener.h"
#include "server/program/preflight.h"
#include "server/service/options.h"
#include "server/service/shards.h"
#include "server/shard/options.h"
#include "spdlog/spdlog.h"

namespace vecreduce {
namespace {

// For the last replies to leave the sockets' buffers before connections are closed.
constexpr auto kLinger = std::chrono::milliseconds(250);

// Once for a process, however many servers it has had. By now it has blocked its signals.
void KeepHeapsTrim() {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(rpc::TrimHeapsAsTheyGrow).detach(); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Hooks hooks) {
  VR_RETURN_IF_ERROR(Preflight(options));
  std::unique_ptr<Server> server(new Server(options, std::move(hooks)));
  VR_RETURN_IF_ERROR(server->OpenService());
  VR_RETURN_IF_ERROR(server->Listen());
  WarnIfExposed(options);
  KeepHeapsTrim();
  return server;
}

Server::Server(ServerOptions options, Hooks hooks)
    : options_(std::move(options)), hooks_(std::move(hooks)) {}

Server::~Server() { Stop(/*delay=*/{}, /*linger=*/{}); }

void Server::Shutdown() { Stop(options_.shutdown_delay, kLinger); }

absl::Status Server::OpenService() {
  service::Options options{
      .device = {.cpu_threads = options_.cpu_threads,
                 .stuck_timeout = options_.launch_timeout,
                 .poison = options_.poison_pools,
                 .wrap_driver = hooks_.wrap_driver},
      .store = {.data_dir = options_.data_dir,
                .preload_dir = options_.preload_dir,
                .database_url = options_.database,
                .max_staleness = options_.max_staleness,
                .share = {options_.shard, std::max<uint32_t>(options_.peers.size(), 1)}},
      .engine = {.max_batch_requests = options_.max_batch_requests,
                 .max_batch_delay = options_.max_batch_delay,
                 .on_device_lost = [this](const std::string& why) { OnDeviceLost(why); }},
      .limits = options_.limits,
      .token_file = options_.token_file,
      .log_calls = options_.log_calls,
      .access_log = options_.access_log};
  if (std::string error; !AbslParseFlag(options_.backend, &options.device.backend, &error)) {
    return absl::InvalidArgumentError(absl::StrCat("--backend=", options_.backend, ": ", error));
  }
  VR_ASSIGN_OR_RETURN(service_, service::Service::Open(std::move(options)));
  if (options_.peers.size() > 1) {
    shards_ = shard::Join(*service_, {options_.shard, options_.peers, options_.tls_cert,
                                      options_.tls_key, options_.peer_ca, options_.peer_name});
    service_->set_shards(shards_.get());
  }
  return absl::OkStatus();
}

absl::Status Server::Listen() {
  const std::lock_guard lock(frontend_mutex_);
  const device::Device& device = service_->device();
  if (device.lost()) return absl::UnavailableError(device.why_lost());
  const int cores = device::HostCores();
  const int threads =
      options_.rpc_threads > 0 ? options_.rpc_threads : rpc::DefaultRpcThreads(cores);
  auto frontend = std::make_unique<rpc::Frontend>(*service_, threads, /*spare_core=*/cores >= 4,
                                                  options_.stall_timeout);
  const rpc::TlsFiles tls{options_.tls_cert, options_.tls_key, options_.tls_client_ca};
  VR_ASSIGN_OR_RETURN(int port, frontend->Listen(options_.listen, tls));
  options_.listen = WithPort(options_.listen, port);
  if (!options_.health_listen.empty()) {
    VR_ASSIGN_OR_RETURN(port, frontend->ListenForHealth(options_.health_listen));
    options_.health_listen = WithPort(options_.health_listen, port);
  }
  if (!options_.metrics_listen.empty()) {
    VR_ASSIGN_OR_RETURN(port, service_->metrics().Serve(options_.metrics_listen));
    options_.metrics_listen = WithPort(options_.metrics_listen, port);
  }
  if (!options_.http_listen.empty()) VR_RETURN_IF_ERROR(ListenForHttp());
  frontend_ = std::move(frontend);
  return absl::OkStatus();
}

absl::Status Server::ListenForHttp() {
  VR_ASSIGN_OR_RETURN(const ListeningSocket socket, ListenAt("http_listen", options_.http_listen));
  options_.http_listen = WithPort(options_.http_listen, socket.port);
  http::Listener::Options options{.socket = socket.descriptor,
                                  .stall_timeout = options_.stall_timeout,
                                  .trusts_loopback = socket.loopback &&
                                                     options_.token_file.empty() &&
                                                     options_.tls_cert.empty()};
  if (!options_.tls_cert.empty()) {
    options.tls.emplace(options_.tls_cert, options_.tls_key, options_.tls_client_ca);
  }
  VR_ASSIGN_OR_RETURN(http_, http::Listener::Start(*service_, std::move(options)));
  return absl::OkStatus();
}

void Server::Stop(std::chrono::nanoseconds delay, std::chrono::nanoseconds linger) {
  if (!frontend_) return;
  frontend_->ReportNotServing();
  std::this_thread::sleep_for(delay);
  const auto deadline = batch::Clock::now() + options_.shutdown_grace;
  service_->StopServing();
  frontend_->Drain();
  service_->engine().Drain(deadline);
  const int64_t left = frontend_->AwaitCalls(deadline) + (http_ ? http_->AwaitCalls(deadline) : 0);
  if (left > 0) {
    spdlog::warn("cancelling {} calls that did not end within --shutdown_grace", left);
  }
  std::this_thread::sleep_for(linger);
  http_.reset();
  std::unique_ptr<rpc::Frontend> frontend;  // destroyed outside the lock
  const std::lock_guard lock(frontend_mutex_);
  frontend.swap(frontend_);
}

void Server::OnDeviceLost(const std::string& why) {
  {
    const std::lock_guard lock(frontend_mutex_);
    if (frontend_) frontend_->Drain();
  }
  if (hooks_.on_device_lost) hooks_.on_device_lost(why);
}

}  // namespace vecreduce
