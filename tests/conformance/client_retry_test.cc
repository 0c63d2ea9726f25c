// What the C++ client puts on the wire, and when it tries again, seen by a scripted server.
#include <gmock/gmock.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/tensors.h"
#include "vecreduce/client.h"
#include "vecreduce/v1/reduction.grpc.pb.h"
#include "vecreduce/v1/tensor.grpc.pb.h"

namespace vecreduce::client {
namespace {

using absl::StatusCode;
using test::Fails;
using test::IsOk;
using testing::ElementsAre;

// Fails its first calls, and answers the rest with what it was sent.
class Scripted : v1::ReductionService::Service, v1::TensorService::Service {
 public:
  struct Script {
    int failures = 0;
    std::string pushback_ms;
    grpc::StatusCode code = grpc::UNAVAILABLE;
    int port = 0;
  };

  explicit Scripted(Script script) : script_(std::move(script)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(address(), grpc::InsecureServerCredentials(), &script_.port)
                  .RegisterService(static_cast<v1::ReductionService::Service*>(this))
                  .RegisterService(static_cast<v1::TensorService::Service*>(this))
                  .BuildAndStart();
  }

  ~Scripted() override { server_->Shutdown(std::chrono::system_clock::now()); }

  int port() const { return script_.port; }
  std::string address() const { return absl::StrCat("127.0.0.1:", port()); }
  int calls() const { return calls_; }

  Client Connect(ClientOptions options = {}) const {
    options.retry = {.max_attempts = 4, .initial_backoff = absl::Milliseconds(1)};
    return Client::Connect(address(), options).value();
  }

 private:
  grpc::Status Answer(grpc::ServerContext* context) {
    if (++calls_ > script_.failures) return grpc::Status::OK;
    if (!script_.pushback_ms.empty()) {
      context->AddTrailingMetadata("grpc-retry-pushback-ms", script_.pushback_ms);
    }
    return {script_.code, "scripted"};
  }

  grpc::Status GetInfo(grpc::ServerContext* context, const v1::GetInfoRequest* /*request*/,
                       v1::GetInfoResponse* reply) override {
    for (const auto& [key, value] : context->client_metadata()) {
      if (key == "authorization") reply->set_version(std::string(value.begin(), value.end()));
      if (key == "x-vecreduce-route") reply->set_device(std::string(value.begin(), value.end()));
    }
    return Answer(context);
  }

  grpc::Status Reduce(grpc::ServerContext* context, const v1::ReduceRequest* request,
                      v1::ReduceResponse* reply) override {
    *reply->mutable_values() = request->input();
    return Answer(context);
  }

  grpc::Status Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                   v1::PutResponse* reply) override {
    for (v1::PutRequest message; reader->Read(&message);) {
      reply->mutable_info()->add_shape(message.rows().shape(0));
    }
    return Answer(context);
  }

  // Only the first call fails before it has sent rows.
  grpc::Status Get(grpc::ServerContext* context, const v1::GetRequest* /*request*/,
                   grpc::ServerWriter<v1::GetResponse>* writer) override {
    v1::GetResponse message;
    *message.mutable_rows() = MakeTensor({7}, {1});
    if (calls_ > 0) writer->Write(message);
    return Answer(context);
  }

  Script script_;
  std::atomic<int> calls_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

v1::ReduceRequest Request(bool stores = false) {
  v1::ReduceRequest request;
  *request.mutable_input() = MakeTensor({1, 2}, {2});
  if (stores) (*request.mutable_output()->mutable_store())["values"] = "sum";
  return request;
}

TEST(ClientRetryTest, SendsTheSameRequestUntilItIsAnswered) {
  const Scripted blocking({.failures = 3});
  EXPECT_TRUE(
      test::SameBits(blocking.Connect().Reduce(Request()).value().values(), Request().input()));
  EXPECT_EQ(blocking.calls(), 4);
  const Scripted asynchronous({.failures = 3});
  EXPECT_TRUE(IsOk(asynchronous.Connect().Async(Request()).get()));
  EXPECT_EQ(asynchronous.calls(), 4);
}

TEST(ClientRetryTest, GivesUpWhenItShould) {
  const auto attempts = [](const Scripted::Script& script, const v1::ReduceRequest& request) {
    const Scripted server(script);
    EXPECT_TRUE(Fails(server.Connect({.timeout = absl::Seconds(30)}).Reduce(request),
                      static_cast<StatusCode>(script.code), {"scripted"}));
    return server.calls();
  };
  EXPECT_EQ(attempts({.failures = 9}, Request()), 4);
  EXPECT_EQ(attempts({.failures = 9, .code = grpc::RESOURCE_EXHAUSTED}, Request()), 1);
  EXPECT_EQ(attempts({.failures = 9, .pushback_ms = "-1"}, Request()), 1);
  EXPECT_EQ(attempts({.failures = 9, .pushback_ms = "60000"}, Request()), 1);
  EXPECT_EQ(attempts({.failures = 9}, Request(/*stores=*/true)), 1);
  EXPECT_EQ(attempts({.failures = 9, .pushback_ms = "1"}, Request(/*stores=*/true)), 4);
}

TEST(ClientRetryTest, WaitsAsLongAsTheServerAsks) {
  const Scripted server({.failures = 1, .pushback_ms = "100"});
  const absl::Time start = absl::Now();
  EXPECT_TRUE(IsOk(server.Connect().Reduce(Request())));
  EXPECT_GE(absl::Now() - start, absl::Milliseconds(100));
}

TEST(ClientRetryTest, AStopEndsTheWaitBetweenAttempts) {
  const Scripted server({.failures = 9, .pushback_ms = "3600000"});
  const Client client = server.Connect();
  std::stop_source stop;
  auto call = client.Async(Request(), {.stop = stop.get_token()});
  auto upload =
      client.PutAsync("x", {.dtype = v1::DATA_TYPE_INT8}, {.call = {.stop = stop.get_token()}});
  EXPECT_EQ(call.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  stop.request_stop();
  EXPECT_TRUE(Fails(call.get(), StatusCode::kCancelled));
  EXPECT_TRUE(Fails(upload.get(), StatusCode::kCancelled));
}

TEST(ClientRetryTest, RepeatsAnUploadOnlyIfRowsCannotBeAddedTwice) {
  const auto put = [](const PutOptions& options) {
    const Scripted server({.failures = 1});
    return server.Connect({.block_bytes = 8}).Put("x", MakeTensor({1, 2, 3, 4, 5}), options);
  };
  EXPECT_THAT(put({}).value().shape(), ElementsAre(2, 2, 1));
  EXPECT_TRUE(IsOk(put({.append = true, .if_rows = 0})));
  EXPECT_TRUE(Fails(put({.append = true}), StatusCode::kUnavailable));
}

TEST(ClientRetryTest, RepeatsADownloadOnlyBeforeItsFirstRows) {
  EXPECT_THAT(Scripted({.failures = 1}).Connect().Get("x").value().shape(), ElementsAre(1));
  EXPECT_TRUE(Fails(Scripted({.failures = 2}).Connect().Get("x"), StatusCode::kUnavailable));
}

TEST(ClientRetryTest, FindsARestartedServer) {
  std::optional<Scripted> server(std::in_place, Scripted::Script());
  const int port = server->port();
  const Client client = Client::Connect(server->address(), {.retry = {.max_attempts = 12}}).value();
  ASSERT_TRUE(IsOk(client.GetInfo()));
  server.reset();
  auto call = client.Async(Request());
  EXPECT_EQ(call.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
  server.emplace(Scripted::Script{.port = port});
  EXPECT_TRUE(IsOk(call.get()));
}

TEST(ClientRetryTest, SendsTheTokenAndTheRoute) {
  const Scripted server({.failures = 1});
  const Client client = server.Connect({.token = "abc", .route = "team-a"});
  const v1::GetInfoResponse seen = client.GetInfo().value();
  EXPECT_EQ(seen.version(), "Bearer abc");
  EXPECT_EQ(seen.device(), "team-a");
  EXPECT_EQ(client.GetInfo({.route = "team-b"}).value().device(), "team-b");
}

TEST(ClientRetryTest, SpreadsCallsOverReplicasOnlyIfAsked) {
  for (const bool round_robin : {false, true}) {
    const Scripted a({});
    const Scripted b({});
    const std::string both = absl::StrCat("ipv4:", a.address(), ",", b.address());
    const Client client = Client::Connect(both, {.round_robin = round_robin}).value();
    for (int i = 0; i < 200; ++i) ASSERT_TRUE(IsOk(client.GetInfo()));
    EXPECT_EQ(std::min(a.calls(), b.calls()) > 0, round_robin);
  }
}

}  // namespace
}  // namespace vecreduce::client
