#include <gtest/gtest.h>

#include <map>
#include <thread>

#include "tests/support/grpc_calls.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::stream_test {
namespace {

using enum absl::StatusCode;

// Closes the stream and returns its replies by id.
std::map<uint64_t, v1::StreamResponse> Collect(TestStream& stream) {
  stream.CloseSending();
  std::map<uint64_t, v1::StreamResponse> replies;
  absl::StatusOr<v1::StreamResponse> reply;
  while ((reply = stream.Receive()).ok()) {
    EXPECT_TRUE(replies.emplace(reply->id(), *reply).second) << "answered twice: " << reply->id();
  }
  EXPECT_TRUE(Fails(reply, kOutOfRange));
  return replies;
}

// Stores the sums of the rows of `input`.
v1::StreamRequest StoreSum(uint64_t id, const v1::Tensor& input, const std::string& name) {
  v1::StreamRequest call;
  call.set_id(id);
  *call.mutable_reduce()->mutable_input() = input;
  (*call.mutable_reduce()->mutable_output()->mutable_store())["values"] = name;
  return call;
}

v1::StreamRequest Sum(uint64_t id, const v1::Tensor& input) {
  v1::StreamRequest call = StoreSum(id, input, "");
  call.mutable_reduce()->clear_output();
  return call;
}

TEST(Stream, AnswersEachOperationAsItsUnaryCallDoes) {
  TestServer& server = TestServer::Shared();
  const v1::Tensor input = Random(DType::kFloat32, {6, 25}, 1);
  std::vector<v1::StreamRequest> calls(5);
  *calls[0].mutable_normalize()->mutable_input() = input;
  *calls[1].mutable_reduce_by_key()->mutable_values() = input;
  calls[1].mutable_reduce_by_key()->set_group_size(4);
  *calls[2].mutable_arg_max()->mutable_input() = input;
  *calls[3].mutable_similarity()->mutable_queries() = input;
  *calls[4].mutable_reduce()->mutable_input() = input;
  TestStream stream(server.channel());
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i].set_id(i);
    ASSERT_TRUE(stream.Send(calls[i]));
  }
  auto replies = Collect(stream);

  const auto expect_same = [&](const auto& request, const google::protobuf::Message& streamed) {
    const auto unary = server.Call(request);
    ASSERT_TRUE(IsOk(unary));
    EXPECT_EQ(streamed.SerializeAsString(), unary->SerializeAsString()) << request.GetTypeName();
  };
  expect_same(calls[0].normalize(), replies[0].normalize());
  expect_same(calls[1].reduce_by_key(), replies[1].reduce_by_key());
  expect_same(calls[2].arg_max(), replies[2].arg_max());
  expect_same(calls[3].similarity(), replies[3].similarity());
  expect_same(calls[4].reduce(), replies[4].reduce());
}

TEST(Stream, AnswersThousandsOfCallsOnceEachLarge) {
  constexpr uint64_t kCalls = 3000;
  const auto rows_of = [](uint64_t id) { return id % 500 == 0 ? 100'000 : 1 + id % 7; };
  TestStream stream(TestServer::Shared().channel());
  const std::jthread sender([&] {
    for (uint64_t id = 0; id < kCalls; ++id) stream.Send(id, ThreeFour(rows_of(id)));
  });
  std::vector<bool> answered(kCalls);
  for (uint64_t i = 0; i < kCalls; ++i) {
    const auto reply = stream.Receive();
    ASSERT_TRUE(IsOk(ErrorIn(reply)));
    ASSERT_TRUE(IsOk(CheckThreeFour(reply->normalize(), rows_of(reply->id()))));
    ASSERT_FALSE(answered.at(reply->id()));
    answered[reply->id()] = true;
  }
}

TEST(Stream, CallsShareALaunchAndAnErrorOvertakesThem) {
  TestServer server;
  TestStream stream(server.channel());
  server.PauseBatching();
  for (uint64_t id = 0; id < 64; ++id) stream.Send(id, ThreeFour(1 + id));
  stream.Send(99, v1::NormalizeRequest());
  const auto first = stream.Receive();
  ASSERT_TRUE(Fails(ErrorIn(first), kInvalidArgument, {"input"}));
  EXPECT_EQ(first->id(), 99);
  server.ResumeBatching();
  EXPECT_EQ(Collect(stream).size(), 64);
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total", "Normalize"), 1);
}

TEST(Stream, BadCallsLeaveItOpen) {
  std::vector<v1::StreamRequest> calls(5, Sum(0, Floats({1, 2})));
  calls[0].clear_call();
  calls[1].set_max_reply_bytes(-1);
  calls[2].GetReflection()->MutableUnknownFields(&calls[2])->AddVarint(14, 1);
  *calls[3].mutable_reduce()->mutable_input() = Named("missing");
  TestStream stream(TestServer::Shared().channel());
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i].set_id(i);
    stream.Send(calls[i]);
  }
  auto replies = Collect(stream);
  EXPECT_TRUE(Fails(ErrorIn(replies[0]), kInvalidArgument, {"call", "normalize"}));
  EXPECT_TRUE(Fails(ErrorIn(replies[1]), kInvalidArgument, {"max_reply_bytes", "-1"}));
  EXPECT_TRUE(Fails(ErrorIn(replies[2]), kUnimplemented, {"14"}));
  EXPECT_TRUE(Fails(ErrorIn(replies[3]), kNotFound, {"missing"}));
  EXPECT_TRUE(Near(replies[4].reduce().values(), {3}));
}

TEST(Stream, RepliesStayWithinMaxReplyBytesLarge) {
  constexpr int64_t kRows = 400'000;  // 4.8 MB of reply
  TestStream stream(TestServer::Shared().channel());
  const auto call = [&](int64_t rows, int64_t max_reply_bytes) {
    v1::StreamRequest request;
    *request.mutable_normalize() = ThreeFour(rows);
    request.set_max_reply_bytes(max_reply_bytes);
    stream.Send(request);
    return stream.Receive();
  };
  EXPECT_TRUE(Fails(ErrorIn(call(kRows, 0)), kResourceExhausted, {"max_reply_bytes"}));
  EXPECT_TRUE(IsOk(ErrorIn(call(kRows, 5'000'000))));

  for (const int64_t rows : {1000, 100'000}) {
    const auto size = static_cast<int64_t>(call(rows, 0)->ByteSizeLong());
    EXPECT_TRUE(IsOk(ErrorIn(call(rows, size)))) << rows;
    EXPECT_TRUE(Fails(ErrorIn(call(rows, size - 1)), kResourceExhausted, {"max_reply_bytes"}));
  }
}

// Large results are sent from the pool's own blocks, which later calls must not get too soon.
TEST(Stream, UnreadRepliesOutlastLaterCallsLarge) {
  constexpr int64_t kRows = 100'000;
  constexpr uint64_t kCalls = 16;
  TestStream stream(Connect(TestServer::Shared().address()));
  for (uint64_t id = 0; id < kCalls; ++id) stream.Send(id, ThreeFour(kRows + id));
  const auto replies = Collect(stream);
  ASSERT_EQ(replies.size(), kCalls);
  for (const auto& [id, reply] : replies) {
    EXPECT_TRUE(IsOk(CheckThreeFour(reply.normalize(), kRows + id))) << id;
  }
}

TEST(Stream, AServerStopsWithRepliesUnreadLarge) {
  ServerOptions options = TestServer::DefaultOptions();
  options.shutdown_grace = {};
  auto server = std::make_unique<TestServer>(options);
  TestStream stream(Connect(server->address()));
  for (uint64_t id = 0; id < 16; ++id) stream.Send(id, ThreeFour(300'000));
  ASSERT_TRUE(Eventually([&] { return server->Metric("vecreduce_batch_requests_sum") == 16; }));
  EXPECT_GT(server->Metric("vecreduce_queue_bytes"), 3 << 20);
  server.reset();

  absl::StatusOr<v1::StreamResponse> reply;
  while ((reply = stream.Receive()).ok()) {
    EXPECT_TRUE(IsOk(CheckThreeFour(reply->normalize(), 300'000)));
  }
  EXPECT_FALSE(absl::IsOutOfRange(reply.status()));
}

TEST(Stream, ACallWhoseReplyIsTooLargeStoresNothing) {
  TestServer server;
  TestStream stream(server.channel());
  v1::StreamRequest request;
  request.set_id(~uint64_t{0});
  v1::ReduceByKeyRequest& reduce = *request.mutable_reduce_by_key();
  // Negative integers have the longest encoding, and the number of runs is found only by running.
  *reduce.mutable_values() = Ints(RandomInts(100, -1000, -1, 1));
  *reduce.mutable_run_keys() = Ints(RandomInts(100, -1000, -1, 2));
  (*reduce.mutable_output()->mutable_store())["counts"] = "counts";
  for (const bool by_runs : {true, false}) {
    if (!by_runs) reduce.set_group_size(1);
    for (const bool raw : {false, true}) {
      reduce.mutable_output()->set_raw(raw);
      // The least limit that is accepted comes right after those that are nearly enough.
      for (int64_t limit = 700;; limit += 20) {
        ASSERT_LT(limit, 2300);
        request.set_max_reply_bytes(limit);
        stream.Send(request);
        const absl::Status status = ErrorIn(stream.Receive());
        ASSERT_EQ(server.Call(v1::ListRequest())->tensors_size(), status.ok() ? 1 : 0) << status;
        if (status.ok()) break;
        ASSERT_TRUE(Fails(status, kResourceExhausted, {"max_reply_bytes"}));
      }
      v1::DeleteRequest remove;
      remove.set_name("counts");
      ASSERT_TRUE(IsOk(server.Call(remove)));
    }
  }
}

TEST(Stream, ACallSeesWhatEarlierOnesStored) {
  TestServer server;
  TestStream stream(server.channel());
  server.PauseBatching();
  for (uint64_t i = 0; i < 20; ++i) {
    stream.Send(StoreSum(2 * i, Floats({100, static_cast<float>(i)}), "x"));
    stream.Send(Sum(2 * i + 1, Named("x")));
  }
  server.AwaitQueued(1);
  server.ResumeBatching();
  auto replies = Collect(stream);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(Near(replies[2 * i + 1].reduce().values(), {100. + i}));
}

TEST(Stream, ACallWaitsForANameInAListOfTensors) {
  TestServer server;
  TestStream stream(server.channel());
  v1::StreamRequest group;
  group.set_id(1);
  *group.mutable_reduce_by_key()->mutable_values() = Floats({1, 2, 4});
  *group.mutable_reduce_by_key()->add_key_columns() = Ints({0, 0, 0});
  *group.mutable_reduce_by_key()->add_key_columns() = Named("keys");
  server.PauseBatching();
  stream.Send(StoreSum(0, Ints({7, 8, 7}, {3, 1}), "keys"));
  stream.Send(group);
  server.AwaitQueued(1);
  server.ResumeBatching();
  EXPECT_TRUE(Near(Collect(stream)[1].reduce_by_key().values(), {5, 2}));
}

TEST(Stream, CallsThatStoreOtherNamesDoNotWait) {
  TestServer server;
  TestStream stream(server.channel());
  server.PauseBatching();
  for (uint64_t id = 0; id < 8; ++id) {
    stream.Send(StoreSum(id, Floats({1, 2}), "x" + std::to_string(id)));
  }
  server.AwaitQueued(8);
  server.ResumeBatching();
  EXPECT_EQ(Collect(stream).size(), 8);
}

TEST(Stream, AFastSenderIsSlowedDownRatherThanRefused) {
  constexpr uint64_t kCalls = 400;
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_queue_bytes = 2 << 20;  // less than a tenth of what the calls need
  TestServer server(options);
  TestStream stream(server.channel());
  server.PauseBatching();
  const std::jthread sender([&] {
    for (uint64_t id = 0; id < kCalls; ++id) stream.Send(id, ThreeFour(2000));
  });
  // The stream's window fills. Then the server has a turn for each call that it might read.
  EXPECT_TRUE(Eventually([&] {
    return 8 * server.Metric("vecreduce_queue_bytes") >= options.limits.max_queue_bytes;
  }));
  for (uint64_t i = 0; i < kCalls; ++i) EXPECT_TRUE(IsOk(server.Call(v1::GetInfoRequest())));
  EXPECT_LT(server.Metric("vecreduce_queue_bytes"), options.limits.max_queue_bytes / 4);
  server.ResumeBatching();
  for (uint64_t i = 0; i < kCalls; ++i) ASSERT_TRUE(IsOk(ErrorIn(stream.Receive())));
}

TEST(Stream, CancellingItDropsItsWaitingCalls) {
  TestServer server;
  TestStream stream(server.channel());
  server.PauseBatching();
  for (uint64_t id = 0; id < 10; ++id) stream.Send(id, ThreeFour());
  server.AwaitQueued(10);
  stream.Cancel();
  EXPECT_TRUE(Fails(stream.Receive(), kCancelled));
  EXPECT_TRUE(Eventually([&] { return server.Metric("vecreduce_queue_bytes") == 0; }));
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total"), 0);
}

}  // namespace
}  // namespace vecreduce::test::stream_test
