// How the process ends: on SIGTERM, and when its device fails.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "server/program/program.h"
#include "tests/support/grpc_calls.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::stopping_test {
namespace {

using enum absl::StatusCode;
using testing::HasSubstr;

std::vector<std::future<absl::Status>> StartCalls(const Channel& channel, int count) {
  std::vector<std::future<absl::Status>> calls;
  for (int i = 0; i < count; ++i) {
    calls.push_back(std::async(std::launch::async, [channel] { return CallThreeFour(channel); }));
  }
  return calls;
}

bool Queued(const ServerProcess& server, int calls) {
  return Eventually([&] { return server.Metric("vecreduce_queue_requests") == calls; });
}

// A Put that the server has accepted and that has not ended.
struct OpenPut {
  OpenPut(const ServerProcess& server, const Channel& channel)
      : writer(v1::TensorService::NewStub(channel)->Put(&context, &response)) {
    v1::PutRequest block;
    block.set_name("x");
    *block.mutable_rows() = Floats({1, 2});
    writer->Write(block);
    EXPECT_TRUE(Eventually([&] { return server.Metric("grpc_server_started_total", "Put") == 1; }));
  }

  Context context;
  v1::PutResponse response;
  std::unique_ptr<grpc::ClientWriter<v1::PutRequest>> writer;
};

TEST(Sigterm, FinishesWhatWasAcceptedAndRefusesTheRest) {
  ServerProcess server({"--max_batch_delay=1m", "--health_listen=127.0.0.1:0"});
  const Channel channel = Connect(server.address());
  OpenPut put(server, channel);
  auto calls = StartCalls(channel, 5);
  TestStream stream(channel);
  stream.Send(1, ThreeFour());
  ASSERT_TRUE(Queued(server, 6));

  server.Signal(SIGTERM);
  for (auto& call : calls) EXPECT_TRUE(IsOk(call.get()));
  EXPECT_TRUE(IsOk(ErrorIn(stream.Receive())));
  EXPECT_TRUE(Fails(stream.Receive(), kUnavailable, {"shutting down"}));
  EXPECT_EQ(HealthOf(channel), "NOT_SERVING");
  EXPECT_EQ(HealthOf(Connect(server.address("health_listen"))), "NOT_SERVING");
  EXPECT_TRUE(Fails(CallThreeFour(channel), kUnavailable, {"shutting down"}));
  EXPECT_EQ(server.Metric("vecreduce_rejected_total", "draining"), 1);

  put.writer->WritesDone();
  EXPECT_TRUE(IsOk(ToAbsl(put.writer->Finish())));
  EXPECT_EQ(server.Wait(), 0);
}

TEST(Sigterm, CancelsWhatOutlastsTheGrace) {
  ServerProcess server({"--shutdown_grace=200ms"});
  OpenPut put(server, Connect(server.address()));
  EXPECT_EQ(server.Stop(), 0);
  EXPECT_THAT(server.output(), HasSubstr("--shutdown_grace"));
  EXPECT_TRUE(Fails(ToAbsl(put.writer->Finish()), kUnavailable));
}

TEST(Sigterm, KeepsServingThroughTheDelay) {
  const ServerProcess server({"--shutdown_delay=1m"});
  const Channel channel = Connect(server.address());
  server.Signal(SIGTERM);
  ASSERT_TRUE(Eventually([&] { return HealthOf(channel) == "NOT_SERVING"; }));
  EXPECT_TRUE(IsOk(CallThreeFour(channel)));
}

TEST(Sigterm, UnderLoadEveryCallIsAnsweredOrMayBeRetried) {
  ServerProcess server;
  std::atomic<int> answered = 0;
  std::vector<std::jthread> callers;
  for (int i = 0; i < 8; ++i) {
    callers.emplace_back([&](const std::stop_token& stop) {
      const Channel channel = Connect(server.address());
      while (!stop.stop_requested()) {
        const absl::Status status = CallThreeFour(channel, 100);
        status.ok() ? void(++answered) : void(usleep(500));
        EXPECT_TRUE(status.ok() || status.code() == kUnavailable) << status;
      }
    });
  }
  ASSERT_TRUE(Eventually([&] { return answered > 200; }));
  EXPECT_EQ(server.Stop(), 0);
}

class Faulty : public ServerProcess {
 public:
  explicit Faulty(const std::vector<std::string>& flags) : ServerProcess(flags, "faulty_server") {}

  void Break() const {
    Signal(SIGUSR1);
    EXPECT_TRUE(
        Eventually([this] { return output().find("fault injected") != std::string::npos; }));
  }
};

TEST(DeviceFault, OutOfMemoryFailsOnlyTheCallConcerned) {
  Faulty server({"--fault=memory", "--max_batch_delay=300ms"});
  server.Break();
  const Channel channel = Connect(server.address());
  auto calls = StartCalls(channel, 5);
  EXPECT_THAT(CallThreeFour(channel, 2'000'000).ToString(), HasSubstr("memory"));
  for (auto& call : calls) EXPECT_TRUE(IsOk(call.get()));
  EXPECT_EQ(server.Metric("vecreduce_rejected_total", "out_of_memory"), 1);
  EXPECT_EQ(HealthOf(channel), "SERVING");
  EXPECT_TRUE(IsOk(CallThreeFour(channel, 1000)));
}

void ExpectRestartAfter(const std::string& fault) {
  const TempFolder folder;
  const std::string data_dir = "--data_dir=" + folder.PathOf("data");
  Faulty server(
      {"--fault=" + fault, data_dir, "--launch_timeout=500ms", "--max_batch_delay=100ms"});
  const Channel channel = Connect(server.address());
  v1::PutRequest put;
  put.set_name("kept");
  put.set_persist(true);
  *put.mutable_rows() = ThreeFour().input();
  Context context;
  ASSERT_TRUE(IsOk(PutOne(channel, context, put)));
  TestStream idle(channel);

  server.Break();
  for (auto& call : StartCalls(channel, 5))
    EXPECT_TRUE(Fails(call.get(), kUnavailable, {"device"}));
  EXPECT_TRUE(Fails(idle.Receive(), kUnavailable, {"device"}));
  EXPECT_EQ(HealthOf(channel), "NOT_SERVING");
  EXPECT_EQ(server.Wait(), kExitDeviceLost);
  EXPECT_THAT(server.output(), HasSubstr("the device is lost"));

  const ServerProcess restarted({data_dir});
  v1::NormalizeRequest request = ThreeFour();
  *request.mutable_input() = Named("kept");
  TestStream stream(Connect(restarted.address()));
  stream.Send(1, request);
  const auto reply = stream.Receive();
  ASSERT_TRUE(IsOk(ErrorIn(reply)));
  EXPECT_TRUE(IsOk(CheckThreeFour(reply->normalize())));
}

TEST(DeviceFault, AStickyErrorEndsTheProcessAndTensorsReturn) { ExpectRestartAfter("lost"); }

TEST(DeviceFault, SoDoesAStuckLaunch) { ExpectRestartAfter("stuck"); }

TEST(DeviceFault, SoDoesAKernelThatReallyFaults) {
  if (TestServer::DefaultOptions().backend != "cuda") GTEST_SKIP() << "needs the cuda backend";
  ExpectRestartAfter("kernel");
}

}  // namespace
}  // namespace vecreduce::test::stopping_test
