#include "server/grpc/frontend.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "grpc/grpc.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "server/grpc/listeners.h"

namespace vecreduce::rpc {
namespace {

using namespace std::chrono_literals;

// Calls of an operation wait on every loop, and gRPC prefers one loop for each connection. Of any
// other method one call waits, on each loop in turn, which spreads long-lived streams evenly.
constexpr int kWaitingPerLoop = 8;

// Newer gRPCs deprecate these calls, but 1.51 lacks their successors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsFiles& files) {
  if (files.cert.empty()) return grpc::InsecureServerCredentials();
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions settings(std::make_shared<tls::FileWatcherCertificateProvider>(
      files.key, files.cert, files.client_ca, /*refresh_interval_sec=*/1));
  settings.watch_identity_key_cert_pairs();
  if (!files.client_ca.empty()) {
    settings.watch_root_certs();
    settings.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(settings);
}
#pragma GCC diagnostic pop

// Keeps reflection, which every builder gets, off the health port.
class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// A call that reaches a server during gRPC's own shutdown is answered CANCELLED, which no client
// retries. So connections are closed first, and such a call gets UNAVAILABLE.
void Close(grpc::Server& server) {
  grpc_server_cancel_all_calls(server.c_server());
  server.Shutdown(std::chrono::system_clock::now());
}

}  // namespace

Frontend::Frontend(service::Service& service, int threads, bool spare_core,
                   std::chrono::nanoseconds stall_timeout)
    : threads_(threads),
      shared_{service,
              stall_timeout,
              spare_core,
              WorkerPool("rpc-codec", std::max(threads, 2)),
              WorkerPool("rpc-storage", 8),
              WorkerPool("rpc-write", 8, WorkerPool::Start::kOnDemand)} {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
}

Frontend::~Frontend() {
  if (server_) {
    StopListening(address_, port_);  // or callers would be back at once
    Close(*server_);
  }
  if (health_server_) Close(*health_server_);
  while (shared_.call_objects > 0 || shared_.lent_results > 0) std::this_thread::sleep_for(1ms);
}

// Starts a server whose health answers for each service by name, too.
absl::StatusOr<std::unique_ptr<grpc::Server>> Frontend::Build(grpc::ServerBuilder& builder,
                                                              const std::string& flag) {
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return absl::UnavailableError(absl::StrCat(flag, ": gRPC cannot listen there"));
  for (const auto& [name, raw] : services_) {
    server->GetHealthCheckService()->SetServingStatus(name, true);
  }
  return server;
}

absl::StatusOr<int> Frontend::Listen(const std::string& address, const TlsFiles& tls) {
  grpc::ServerBuilder builder;
  const Limits& limits = shared_.service.limits();
  ApplyGrpcSettings(builder, limits.max_message_bytes, limits.max_queue_bytes);
  address_ = address;
  builder.AddListeningPort(address, Credentials(tls), &port_);
  for (const service::Method& method : shared_.service.methods()) {
    const std::string name(method.descriptor->service()->full_name());
    RawService& raw = services_[name];
    routes_.push_back(
        {method, raw, raw.Add(absl::StrCat("/", name, "/", method.descriptor->name()))});
  }
  for (auto& [name, raw] : services_) builder.RegisterService(&raw);
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(threads_);
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  VR_ASSIGN_OR_RETURN(server_, Build(builder, "--listen=" + address));
  for (auto& queue : queues) loops_.emplace_back(shared_, std::move(queue));
  for (int i = 0; i < threads_; ++i) loops_[i].next = &loops_[(i + 1) % threads_];

  for (const Call::Route& route : routes_) {
    const int waiting = route.method.decode != nullptr ? kWaitingPerLoop * threads_ : 1;
    for (int i = 0; i < waiting; ++i) Call::Listen(route, loops_[i % threads_]);
  }
  return port_;
}

absl::StatusOr<int> Frontend::ListenForHealth(const std::string& address) {
  grpc::ServerBuilder builder;
  ApplyGrpcSettings(builder, /*max_message_bytes=*/4096, /*max_queue_bytes=*/0);
  builder.SetOption(std::make_unique<NoPlugins>());
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  auto queue = builder.AddCompletionQueue();  // gRPC insists on one
  VR_ASSIGN_OR_RETURN(health_server_, Build(builder, "--health_listen=" + address));
  health_loop_ = std::make_unique<EventLoop>(std::move(queue));
  return port;
}

void Frontend::ReportNotServing() {
  server_->GetHealthCheckService()->Shutdown();
  if (health_server_) health_server_->GetHealthCheckService()->Shutdown();
}

void Frontend::Drain() {
  ReportNotServing();
  for (CallLoop& loop : loops_) loop.Drain();
}

int64_t Frontend::AwaitCalls(batch::Clock::time_point deadline) const {
  while (shared_.accepted_calls > 0 && batch::Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  return shared_.accepted_calls;
}

}  // namespace vecreduce::rpc
