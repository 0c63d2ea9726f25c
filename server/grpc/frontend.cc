#include "server/grpc/frontend.h"

#include <algorithm>
#include <deque>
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
#include "grpcpp/server.h"
#include "server/device/device.h"
#include "server/grpc/calls.h"

namespace vecreduce::rpc {
namespace {

using namespace std::chrono_literals;

constexpr const char* kReductionService = "vecreduce.v1.ReductionService";
constexpr const char* kTensorService = "vecreduce.v1.TensorService";

struct Route {
  const char* name;
  const char* type;  // the grpc_type label
  Access needs;
  std::function<Call*(Lane&)> make;
  // Calls of a busy method wait on every lane, and gRPC prefers one lane for each connection.
  // Otherwise one call waits, on each lane in turn, which spreads long-lived streams evenly.
  bool busy = false;
};

std::vector<Route> ReductionRoutes() {
  const auto unary = [](const char* name, batch::Operation operation) {
    return Route{name, "unary", Access::kRead,
                 [operation](Lane& lane) { return NewUnaryCall(lane, operation); }, /*busy=*/true};
  };
  using enum batch::Operation;
  return {unary("Normalize", kNormalize),
          unary("ReduceByKey", kReduceByKey),
          unary("ArgMax", kArgMax),
          unary("Similarity", kSimilarity),
          unary("Reduce", kReduce),
          unary("Cluster", kCluster),
          unary("ScoreFeatures", kScoreFeatures),
          {"Stream", "bidi_stream", Access::kRead, NewStreamCall},
          {"GetInfo", "unary", Access::kRead, NewGetInfoCall}};
}

std::vector<Route> TensorRoutes() {
  return {{"Put", "client_stream", Access::kWrite, NewPutCall},
          {"Get", "server_stream", Access::kRead, NewGetCall},
          {"List", "unary", Access::kRead, NewListCall},
          {"Delete", "unary", Access::kWrite, NewDeleteCall}};
}

struct RoutedService {
  RoutedService(const char* name, std::vector<Route> routes)
      : name(name), routes(std::move(routes)), raw(Paths()) {}

  std::vector<std::string> Paths() const {
    std::vector<std::string> paths;
    paths.reserve(routes.size());
    for (const Route& route : routes) paths.push_back(absl::StrCat("/", name, "/", route.name));
    return paths;
  }

  const char* name;
  std::vector<Route> routes;
  RawService raw;
};

// Newer gRPCs deprecate these calls, but 1.51 lacks their successors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::shared_ptr<grpc::ServerCredentials> Credentials(const ServerOptions& options) {
  if (options.tls_cert.empty()) return grpc::InsecureServerCredentials();
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions settings(std::make_shared<tls::FileWatcherCertificateProvider>(
      options.tls_key, options.tls_cert, options.tls_client_ca, /*refresh_interval_sec=*/1));
  settings.watch_identity_key_cert_pairs();
  if (!options.tls_client_ca.empty()) {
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

// Starts a server whose health answers for both services by name, too.
absl::StatusOr<std::unique_ptr<grpc::Server>> Build(grpc::ServerBuilder& builder,
                                                    const std::string& flag) {
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return absl::UnavailableError(absl::StrCat(flag, ": gRPC cannot listen there"));
  server->GetHealthCheckService()->SetServingStatus(kReductionService, true);
  server->GetHealthCheckService()->SetServingStatus(kTensorService, true);
  return server;
}

// A call that reaches a server during gRPC's own shutdown is answered CANCELLED, which no client
// retries. So connections are closed first, and such a call gets UNAVAILABLE.
void Close(grpc::Server& server) {
  grpc_server_cancel_all_calls(server.c_server());
  server.Shutdown(std::chrono::system_clock::now());
}

class GrpcFrontend final : public Frontend {
 public:
  GrpcFrontend(Services services, int threads)
      : threads_(threads),
        shared_{std::move(services), WorkerPool("rpc-codec", std::max(threads, 2)),
                WorkerPool("rpc-storage", 8)} {}

  ~GrpcFrontend() override {
    if (server_) Close(*server_);
    if (health_server_) Close(*health_server_);
    while (shared_.call_objects > 0 || shared_.lent_results > 0) std::this_thread::sleep_for(1ms);
  }

  absl::Status Listen(const ServerOptions& options) {
    grpc::ServerBuilder builder;
    const Limits& limits = shared_.services.limits;
    ApplyGrpcSettings(builder, limits.max_message_bytes, limits.max_queue_bytes);
    builder.AddListeningPort(options.listen, Credentials(options), &port_);
    builder.RegisterService(&reduction_.raw);
    builder.RegisterService(&tensors_.raw);
    for (int i = 0; i < threads_; ++i) queues_.push_back(builder.AddCompletionQueue());
    VR_ASSIGN_OR_RETURN(server_, Build(builder, "--listen=" + options.listen));
    for (auto& queue : queues_) lanes_.emplace_back(shared_, std::move(queue));
    for (RoutedService* service : {&reduction_, &tensors_}) {
      for (int i = 0; i < std::ssize(service->routes); ++i) Open(*service, i);
    }
    return absl::OkStatus();
  }

  absl::Status ListenForHealth(const std::string& address) {
    grpc::ServerBuilder builder;
    ApplyGrpcSettings(builder, /*max_message_bytes=*/4096, /*max_queue_bytes=*/0);
    builder.SetOption(std::make_unique<NoPlugins>());
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &health_port_);
    auto& queue = queues_.emplace_back(builder.AddCompletionQueue());  // gRPC insists on one
    VR_ASSIGN_OR_RETURN(health_server_, Build(builder, "--health_listen=" + address));
    health_loop_ = std::make_unique<EventLoop>(std::move(queue));
    return absl::OkStatus();
  }

  int port() const override { return port_; }
  int health_port() const override { return health_port_; }

  void ReportNotServing() override {
    server_->GetHealthCheckService()->Shutdown();
    if (health_server_) health_server_->GetHealthCheckService()->Shutdown();
  }

  void RefuseCalls(bool device_lost) override {
    ReportNotServing();
    Phase serving = Phase::kServing;
    shared_.phase.compare_exchange_strong(serving,
                                          device_lost ? Phase::kDeviceLost : Phase::kDraining);
    for (Lane& lane : lanes_) lane.Drain();
  }

  int64_t AwaitCalls(batch::Clock::time_point deadline) override {
    while (shared_.accepted_calls > 0 && batch::Clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    return shared_.accepted_calls;
  }

 private:
  void Open(RoutedService& service, int index) {
    constexpr int kWaitingPerLane = 8;
    const Route& route = service.routes[index];
    Call::Method& method = methods_.emplace_back();
    method.metrics = &shared_.services.metrics.AddMethod(route.type, service.name, route.name);
    method.needs = route.needs;
    method.request = [&service, index](Lane& lane, grpc::ServerContext& context, RawStream& stream,
                                       Event& event) {
      service.raw.Request(index, context, stream, lane.loop().queue(), &event);
    };
    method.replace = [this, &route, &method](Lane& lane) {
      route.make(route.busy ? lane : After(lane))->Listen(method);
    };
    if (!route.busy) return method.replace(lanes_.front());
    for (Lane& lane : lanes_) {
      for (int i = 0; i < kWaitingPerLane; ++i) method.replace(lane);
    }
  }

  Lane& After(const Lane& lane) {
    const auto found = std::ranges::find(lanes_, &lane, [](const Lane& each) { return &each; });
    return std::next(found) == lanes_.end() ? lanes_.front() : *std::next(found);
  }

  const int threads_;
  Shared shared_;
  RoutedService reduction_{kReductionService, ReductionRoutes()};
  RoutedService tensors_{kTensorService, TensorRoutes()};
  std::deque<Call::Method> methods_;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues_;  // until loops take them
  std::deque<Lane> lanes_;
  std::unique_ptr<EventLoop> health_loop_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::Server> health_server_;
  int port_ = 0;
  int health_port_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Frontend>> Frontend::Start(const ServerOptions& options,
                                                          Services services) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const int threads =
      options.rpc_threads > 0 ? options.rpc_threads : DefaultRpcThreads(device::HostCores());
  auto frontend = std::make_unique<GrpcFrontend>(std::move(services), threads);
  VR_RETURN_IF_ERROR(frontend->Listen(options));
  if (!options.health_listen.empty()) {
    VR_RETURN_IF_ERROR(frontend->ListenForHealth(options.health_listen));
  }
  return frontend;
}

}  // namespace vecreduce::rpc
