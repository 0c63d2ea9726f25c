#include "tests/support/test_server.h"

#include <chrono>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "server/grpc/grpc_settings.h"
#include "server/program/server.h"
#include "tests/support/grpc_calls.h"

namespace vecreduce::test {
namespace {

using google::protobuf::Message;
using namespace std::chrono_literals;

// Unary calls of any type, answered on the thread that waits for them.
class Calls {
 public:
  explicit Calls(TestServer& server)
      : service_(server.server().service()), stub_(server.channel()) {}

  void Start(const Message& request, Message& response, absl::Status& status) {
    Pending& call = calls_.emplace_back();
    call.result = &status;
    const auto& method = *service_.MethodFor(request).descriptor;
    const std::string path = absl::StrCat("/", method.service()->full_name(), "/", method.name());
    call.reader = stub_.PrepareUnaryCall(&call.context, path, request, &queue_);
    call.reader->StartCall();
    call.reader->Finish(&response, &call.status, &call);
    ++open_;
  }

  // Collects one reply, if one comes within a millisecond.
  void Poll() {
    void* tag = nullptr;
    bool ok = false;
    const auto until = std::chrono::system_clock::now() + 1ms;
    if (queue_.AsyncNext(&tag, &ok, until) == grpc::CompletionQueue::GOT_EVENT) Collect(tag);
  }

  void AwaitAll() {
    void* tag = nullptr;
    for (bool ok = false; open_ > 0 && queue_.Next(&tag, &ok);) Collect(tag);
  }

  int64_t open() const { return open_; }

 private:
  struct Pending {
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Message>> reader;
    grpc::Status status;
    absl::Status* result = nullptr;
  };

  void Collect(void* tag) {
    const auto& call = *static_cast<Pending*>(tag);
    *call.result = ToAbsl(call.status);
    --open_;
  }

  const service::Service& service_;
  grpc::TemplatedGenericStub<Message, Message> stub_;
  grpc::CompletionQueue queue_;
  std::deque<Pending> calls_;
  int64_t open_ = 0;
};

}  // namespace

double MetricIn(const std::string& text, const std::string& name, const std::string& labels) {
  double sum = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!absl::ConsumePrefix(&line, name) || line.empty()) continue;
    if ((line[0] != '{' && line[0] != ' ') || !absl::StrContains(line, labels)) continue;
    sum += std::stod(std::string(line.substr(line.rfind(' '))));
  }
  return sum;
}

ServerOptions TestServer::DefaultOptions() {
  const char* const backend = std::getenv("VECREDUCE_TEST_BACKEND");
  const char* const poison = std::getenv("VECREDUCE_TEST_POISON");
  ServerOptions options;
  options.listen = "127.0.0.1:0";
  options.metrics_listen = "";
  options.backend = backend != nullptr ? backend : "cpu";
  options.rpc_threads = 2;
  options.shutdown_grace = 5s;
  // Poison would hide reads of uninitialized memory from compute-sanitizer.
  options.poison_pools = poison == nullptr || std::string(poison) != "0";
  return options;
}

TestServer& TestServer::Shared() {
  // Never destroyed: at exit, gRPC and the CUDA runtime may already be gone.
  static auto* const server = new TestServer();
  return *server;
}

TestServer::TestServer(const ServerOptions& options) {
  rpc::TuneProcess();
  absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(options);
  if (!server.ok()) {
    std::cerr << "the test server did not start: " << server.status() << '\n';
    std::_Exit(EXIT_FAILURE);
  }
  server_ = *std::move(server);
  channel_ = Connect(server_->options().listen);
}

TestServer::~TestServer() = default;

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

std::string TestServer::address() const { return server_->options().listen; }

absl::Status TestServer::Unary(const Message& request, Message& response) {
  absl::Status status;
  Calls calls(*this);
  calls.Start(request, response, status);
  calls.AwaitAll();
  return status;
}

void TestServer::Together(std::vector<Exchange>& exchanges) {
  PauseBatching();
  Calls calls(*this);
  for (Exchange& each : exchanges) calls.Start(*each.request, *each.response, each.status);
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (server_->service().engine().waiting() < calls.open()) {
    calls.Poll();
    if (std::chrono::steady_clock::now() > deadline) {
      ADD_FAILURE() << "the calls were neither queued nor refused";
      break;
    }
  }
  ResumeBatching();
  calls.AwaitAll();
}

absl::StatusOr<v1::PutResponse> TestServer::Put(const std::vector<v1::PutRequest>& messages) {
  const auto stub = v1::TensorService::NewStub(channel_);
  grpc::ClientContext context;
  v1::PutResponse response;
  const auto writer = stub->Put(&context, &response);
  for (const v1::PutRequest& message : messages) {
    if (!writer->Write(message)) break;
  }
  writer->WritesDone();
  if (const grpc::Status status = writer->Finish(); !status.ok()) return ToAbsl(status);
  return response;
}

absl::StatusOr<v1::PutResponse> TestServer::Put(const std::string& name, const v1::Tensor& rows) {
  std::vector<v1::PutRequest> messages(1);
  messages[0].set_name(name);
  *messages[0].mutable_rows() = rows;
  return Put(messages);
}

absl::StatusOr<std::vector<v1::GetResponse>> TestServer::Get(const v1::GetRequest& request) {
  const auto stub = v1::TensorService::NewStub(channel_);
  grpc::ClientContext context;
  const auto reader = stub->Get(&context, request);
  std::vector<v1::GetResponse> blocks;
  for (v1::GetResponse block; reader->Read(&block);) blocks.push_back(block);
  if (const grpc::Status status = reader->Finish(); !status.ok()) return ToAbsl(status);
  return blocks;
}

void TestServer::PauseBatching() { server_->service().engine().Pause(); }

void TestServer::ResumeBatching() { server_->service().engine().Resume(); }

void TestServer::AwaitQueued(int64_t calls) {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (server_->service().engine().waiting() < calls) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline)
        << "fewer than " << calls << " are queued";
    std::this_thread::sleep_for(1ms);
  }
}

double TestServer::Metric(const std::string& name, const std::string& labels) {
  return MetricIn(server_->service().metrics().Text(), name, labels);
}

}  // namespace vecreduce::test
