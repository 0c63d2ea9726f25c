// What callers can make the server hold, and for how long.
#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <thread>

#include "tests/support/grpc_calls.h"
#include "tests/support/relay.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::admission_test {
namespace {

using enum absl::StatusCode;
using namespace std::chrono_literals;

constexpr int64_t kMiB = 1 << 20;

// A call on a thread of its own, cancelled when it is dropped.
struct WaitingCall {
  WaitingCall(const Channel& channel, int64_t rows)
      : status(std::async(std::launch::async,
                          [=, this] { return CallThreeFour(channel, context, rows); })) {}
  ~WaitingCall() { context.TryCancel(); }

  bool ended() const { return status.wait_for(0s) == std::future_status::ready; }

  Context context;
  std::future<absl::Status> status;
};

// Adds calls until one is refused, and leaves that one last.
void Fill(const ServerProcess& server, const Channel& channel, int64_t rows,
          std::deque<WaitingCall>& calls) {
  while (calls.empty() || !calls.back().ended()) {
    ASSERT_LT(calls.size(), 100);
    const double before = server.Metric("vecreduce_queue_requests");
    const WaitingCall& call = calls.emplace_back(channel, rows);
    ASSERT_TRUE(Eventually(
        [&] { return call.ended() || server.Metric("vecreduce_queue_requests") > before; }));
  }
}

bool Idle(const ServerProcess& server) {
  return Eventually([&] { return server.Metric("vecreduce_queue_bytes") == 0; });
}

TEST(Admission, AFullQueueRefusesWithPushbackAndLeavesRoomForOthers) {
  const ServerProcess server({"--max_queue_bytes=2MiB", "--max_batch_delay=1m"});
  const Channel heavy = Connect(server.address());
  std::deque<WaitingCall> calls;
  ASSERT_NO_FATAL_FAILURE(Fill(server, heavy, 8000, calls));
  EXPECT_TRUE(Fails(calls.back().status.get(), kUnavailable, {"--max_queue_bytes"}));
  EXPECT_EQ(calls.back().context.GetServerTrailingMetadata().count("grpc-retry-pushback-ms"), 1);
  EXPECT_EQ(server.Metric("vecreduce_rejected_total", "queue_full"), 1);
  EXPECT_LE(server.Metric("vecreduce_queue_bytes"), 2 * kMiB);

  const double queued = server.Metric("vecreduce_queue_requests");
  calls.emplace_back(Connect(server.address()), 8000);
  EXPECT_TRUE(Eventually([&] { return server.Metric("vecreduce_queue_requests") == queued + 1; }));

  calls.clear();
  EXPECT_TRUE(Idle(server));
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total"), 0);
}

TEST(Admission, ACallPastItsDeadlineIsNeverRun) {
  const ServerProcess server({"--max_batch_delay=1m"});
  const Channel channel = Connect(server.address());
  ASSERT_EQ(HealthOf(channel), "SERVING");
  Context context(300ms);
  EXPECT_TRUE(Fails(CallThreeFour(channel, context), kDeadlineExceeded));
  EXPECT_TRUE(Idle(server));
  EXPECT_EQ(server.Metric("grpc_server_handled_total"), 1);
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total"), 0);
}

TEST(Admission, ASmallRequestForAHugeReplyTakesNoMemory) {
  const ServerProcess server;
  const int64_t before = server.PeakMemoryBytes();
  v1::SimilarityRequest request;  // 30,000 x 30,000 scores
  *request.mutable_queries() = Random(DType::kFloat32, {30'000, 1}, 1);
  EXPECT_TRUE(
      Fails(CallWithBytes(Connect(server.address()), "/vecreduce.v1.ReductionService/Similarity",
                          request.SerializeAsString()),
            kResourceExhausted, {"--max_message_bytes"}));
  EXPECT_EQ(server.Metric("vecreduce_rejected_total", "too_large"), 1);
  EXPECT_LT(server.PeakMemoryBytes() - before, 32 * kMiB);
}

TEST(Admission, AListIsCountedAtItsParsedSizeBeforeItIsParsed) {
  const ServerProcess server({"--max_queue_bytes=64MiB"});
  const Channel channel = Connect(server.address());
  const int64_t before = server.PeakMemoryBytes();
  v1::PutRequest put;  // a byte for each element on the wire, and eight once parsed
  put.set_name("x");
  put.mutable_rows()->mutable_ints()->Resize(8 * kMiB, 1);
  v1::NormalizeRequest normalize;
  *normalize.mutable_input() = put.rows();
  Context context;
  EXPECT_TRUE(Fails(PutOne(channel, context, put), kResourceExhausted, {"--max_queue_bytes"}));
  EXPECT_TRUE(Fails(CallWithBytes(channel, "/vecreduce.v1.ReductionService/Normalize",
                                  normalize.SerializeAsString()),
                    kResourceExhausted, {"--max_queue_bytes"}));
  EXPECT_LT(server.PeakMemoryBytes() - before, 60 * kMiB);
}

TEST(Admission, AStalledUploadIsEndedAndChangesNothing) {
  const ServerProcess server({"--stall_timeout=300ms"});
  const Relay relay(server.address(), Relay::Fault::kStall, [] { return 20'000; });
  EXPECT_TRUE(
      Fails(CallThreeFour(Connect(relay.address()), 4000), kDeadlineExceeded, {"--stall_timeout"}));

  Context context;
  v1::PutRequest block;
  block.set_name("x");
  *block.mutable_rows() = ThreeFour(1000).input();
  v1::PutResponse response;
  const auto writer =
      v1::TensorService::NewStub(Connect(server.address()))->Put(&context, &response);
  writer->Write(block);
  EXPECT_TRUE(Fails(ToAbsl(writer->Finish()), kDeadlineExceeded, {"--stall_timeout"}));
  EXPECT_TRUE(Idle(server));
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 0);
}

TEST(Admission, ReadersThatLagHoldLittleAndAreEnded) {
  const ServerProcess server({"--max_queue_bytes=64MiB", "--stall_timeout=1s"});
  v1::PutRequest block;
  block.set_append(true);
  block.set_name("big");
  *block.mutable_rows() = ThreeFour(kMiB / 2).input();
  const Channel channel = Connect(server.address());
  for (int i = 0; i < 16; ++i) {
    Context context;
    ASSERT_TRUE(IsOk(PutOne(channel, context, block)));
  }
  ASSERT_TRUE(IsOk(PutOne(channel, "small", ThreeFour(50'000).input())));

  Context context;
  v1::GetRequest get;
  get.set_name("big");
  const auto unread = v1::TensorService::NewStub(Connect(server.address()))->Get(&context, get);
  TestStream stream(Connect(server.address()));
  v1::NormalizeRequest request = ThreeFour();
  *request.mutable_input() = Named("small");
  for (int id = 0; id < 300; ++id) stream.Send(id, request);  // for 180 MB of replies

  ASSERT_TRUE(Eventually([&] {
    EXPECT_LT(server.Metric("vecreduce_queue_bytes"), 20 * kMiB);
    EXPECT_TRUE(IsOk(CallThreeFour(channel)));
    // A client that is being polled reads its socket, and flow control alone holds the server up.
    return server.Metric("grpc_server_handled_total", R"("Canceled")") == 2;
  }));
  EXPECT_TRUE(Idle(server));
}

TEST(Admission, AnIdleStreamIsNotStalled) {
  const ServerProcess server({"--stall_timeout=200ms", "--rpc_threads=1"});
  TestStream stream(Connect(server.address()));
  // A call that stalls later is ended first.
  stream.Send(0, ThreeFour());
  EXPECT_TRUE(IsOk(ErrorIn(stream.Receive())));
  const Relay relay(server.address(), Relay::Fault::kStall, [] { return 20'000; });
  EXPECT_TRUE(
      Fails(CallThreeFour(Connect(relay.address()), 4000), kDeadlineExceeded, {"--stall_timeout"}));
  stream.Send(1, ThreeFour());
  EXPECT_TRUE(IsOk(ErrorIn(stream.Receive())));
}

}  // namespace
}  // namespace vecreduce::test::admission_test
