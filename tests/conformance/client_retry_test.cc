// What the C++ client puts on the wire, and when it tries again, seen by a scripted server.
#include <gmock/gmock.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/tensors.h"
#include "vecreduce/client.h"
#include "vecreduce/v1/reduction.grpc.pb.h"
#include "vecreduce/v1/tensor.grpc.pb.h"

namespace vecreduce::client::client_retry_test {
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
  std::vector<std::string> write_ids() const {
    const std::lock_guard lock(mutex_);
    return write_ids_;
  }

  Client Connect(ClientOptions options = {}) const {
    options.retry = {.max_attempts = 4, .initial_backoff = absl::Milliseconds(1)};
    return Client::Connect(address(), options).value();
  }

 private:
  grpc::Status Answer(grpc::ServerContext* context, const std::string& write_id = "") {
    const std::lock_guard lock(mutex_);
    write_ids_.push_back(write_id);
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
    return Answer(context, request->output().write_id());
  }

  grpc::Status Delete(grpc::ServerContext* context, const v1::DeleteRequest* request,
                      v1::DeleteResponse* /*reply*/) override {
    return Answer(context, request->write_id());
  }

  grpc::Status Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                   v1::PutResponse* reply) override {
    std::string write_id;
    for (v1::PutRequest message; reader->Read(&message);) {
      reply->mutable_info()->add_shape(message.rows().shape(0));
      write_id += message.write_id();
    }
    return Answer(context, write_id);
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
  mutable std::mutex mutex_;
  std::vector<std::string> write_ids_;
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

const std::vector<std::function<absl::Status(const Client&)>> kWrites = {
    [](const Client& client) {
      return client.Put("x", MakeTensor({1, 2, 3}), {.append = true}).status();
    },
    [](const Client& client) { return client.Delete("x"); },
    [](const Client& client) { return client.Reduce(Request(/*stores=*/true)).status(); },
    [](const Client& client) { return client.Async(Request(/*stores=*/true)).get().status(); }};

TEST(ClientRetryTest, TheAttemptsAtAWriteShareAnIdThatNoOtherWriteHas) {
  for (const auto& write : kWrites) {
    const Scripted server({.failures = 1});
    const Client client = server.Connect({.block_bytes = 8});
    ASSERT_TRUE(IsOk(write(client)) && IsOk(write(client)));
    const std::vector<std::string> ids = server.write_ids();
    ASSERT_THAT(ids, ElementsAre(testing::SizeIs(32), ids[0], testing::SizeIs(32)));
    EXPECT_NE(ids[2], ids[0]);
  }
}

// Its row numbers may mean other rows by now.
TEST(ClientRetryTest, AnAbortedWriteIsReportedAndNotMadeAgain) {
  for (const auto& write : kWrites) {
    const Scripted server({.failures = 1, .code = grpc::ABORTED});
    EXPECT_TRUE(Fails(write(server.Connect()), StatusCode::kAborted, {"scripted"}));
    EXPECT_EQ(server.calls(), 1);
  }
}

TEST(ClientRetryTest, KeepsTheCallersOwnIdAndSendsNoneWithARead) {
  const Scripted server({});
  const Client client = server.Connect({.block_bytes = 8});
  v1::ReduceRequest request = Request(/*stores=*/true);
  request.mutable_output()->set_write_id("a");
  ASSERT_TRUE(IsOk(client.Reduce(request)) && IsOk(client.Reduce(Request())));
  EXPECT_THAT(client.Put("x", MakeTensor({1, 2, 3, 4, 5}), {.write_id = "b"}).value().shape(),
              ElementsAre(2, 2, 1));
  EXPECT_THAT(server.write_ids(), ElementsAre("a", "", "b"));
}

TEST(ClientRetryTest, RoundRobinSendsNoWrite) {
  const Scripted server({});
  const Client client = server.Connect({.round_robin = true});
  for (const auto& write : kWrites) {
    EXPECT_TRUE(Fails(write(client), StatusCode::kFailedPrecondition, {"round_robin"}));
  }
  EXPECT_TRUE(Fails(client.OpenStream().value().Async(Request(/*stores=*/true)).get(),
                    StatusCode::kFailedPrecondition, {"round_robin"}));
  EXPECT_EQ(server.calls(), 0);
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
}  // namespace vecreduce::client::client_retry_test
