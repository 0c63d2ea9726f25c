// What lies around the operations: GetInfo, health, reflection, and the wire itself.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/program/server.h"
#include "tests/support/grpc_calls.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::transport_test {
namespace {

using enum absl::StatusCode;
using testing::HasSubstr;

constexpr const char* kNormalize = "/vecreduce.v1.ReductionService/Normalize";

TEST(Transport, GetInfoGivesTheBackendAndEveryLimit) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_k = 77;
  TestServer server(options);
  const auto info = server.Call(v1::GetInfoRequest());
  ASSERT_TRUE(IsOk(info));
  EXPECT_EQ(info->version(), service::Version());
  EXPECT_EQ(info->backend(), options.backend);
  EXPECT_NE(info->device(), "");
  EXPECT_EQ(info->limits().at("max_k"), 77);
  EXPECT_EQ(info->limits().at("max_message_bytes"), 256 << 20);
  EXPECT_EQ(info->limits().at("max_cluster_rows"), 50'000);
  EXPECT_GT(info->limits().at("max_queue_bytes"), 0);
  EXPECT_GT(info->limits().at("max_resident_bytes"), 0);
}

TEST(Transport, HealthAnswersForTheServerAndEachService) {
  const Channel& channel = TestServer::Shared().channel();
  EXPECT_EQ(HealthOf(channel), "SERVING");
  EXPECT_EQ(HealthOf(channel, "vecreduce.v1.ReductionService"), "SERVING");
  EXPECT_EQ(HealthOf(channel, "vecreduce.v1.TensorService"), "SERVING");
  EXPECT_EQ(HealthOf(channel, "another"), "NOT_FOUND");
}

TEST(Transport, ReflectionListsAndDescribesTheServices) {
  const auto ask = [](char field, const std::string& text) {
    const std::string head = {static_cast<char>(field << 3 | 2), static_cast<char>(text.size())};
    return CallWithBytes(TestServer::Shared().channel(),
                         "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                         head + text)
        .value_or("");
  };
  constexpr char kFileContainingSymbol = 4;
  constexpr char kListServices = 7;
  EXPECT_THAT(ask(kListServices, "*"), HasSubstr("vecreduce.v1.ReductionService"));
  EXPECT_THAT(ask(kListServices, "*"), HasSubstr("vecreduce.v1.TensorService"));
  EXPECT_THAT(ask(kFileContainingSymbol, "vecreduce.v1.ReductionService"),
              HasSubstr("ScoreFeaturesRequest"));
}

TEST(Transport, BytesThatAreNoRequestAreRefused) {
  const Channel& channel = TestServer::Shared().channel();
  const std::string whole = ThreeFour(100).SerializeAsString();
  for (const std::string& bytes : {whole.substr(0, 50), std::string(R"({"input": [3, 4]})")}) {
    EXPECT_TRUE(Fails(CallWithBytes(channel, kNormalize, bytes), kInvalidArgument,
                      {"vecreduce.v1.NormalizeRequest"}));
  }
  EXPECT_TRUE(
      Fails(CallWithBytes(channel, "/vecreduce.v1.ReductionService/Sort", ""), kUnimplemented));
}

TEST(Transport, AnUnparsableCallOnAStreamIsAnsweredById) {
  const auto bytes = CallWithBytes(TestServer::Shared().channel(),
                                   "/vecreduce.v1.ReductionService/Stream", "\x08\x2a\x12\x7f");
  v1::StreamResponse reply;
  ASSERT_TRUE(reply.ParseFromString(bytes.value_or("")));
  EXPECT_EQ(reply.id(), 42);
  EXPECT_TRUE(Fails(ErrorIn(reply), kInvalidArgument));
}

TEST(Transport, MessagesOfEverySizeArriveWholeLarge) {
  for (const int64_t rows : {1, 2700, 2731, 2800, 21'845, 32'768, 40'000, 700'000}) {
    EXPECT_TRUE(IsOk(CallThreeFour(TestServer::Shared().channel(), rows))) << rows;
  }
}

TEST(Transport, MessagesPastTheLimitAreRefused) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_message_bytes = 10'000;
  TestServer server(options);
  EXPECT_TRUE(IsOk(CallThreeFour(server.channel(), 800)));
  EXPECT_TRUE(
      Fails(CallThreeFour(server.channel(), 1000), kResourceExhausted, {"max_message_bytes"}));
  EXPECT_TRUE(Fails(CallThreeFour(server.channel(), 2000), kResourceExhausted));
}

TEST(Transport, CompressedRequestsAreRefused) {
  Context context;
  context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
  EXPECT_TRUE(Fails(CallThreeFour(TestServer::Shared().channel(), context, 1000), kUnimplemented));
}

TEST(Transport, CallsAreCountedByMethodAndCode) {
  TestServer server;
  ASSERT_TRUE(IsOk(server.Call(ThreeFour())));
  ASSERT_FALSE(server.Call(v1::NormalizeRequest()).ok());
  const auto handled = [&](const std::string& code) {
    return server.Metric("grpc_server_handled_total",
                         "grpc_code=\"" + code + R"(",grpc_method="Normalize")");
  };
  EXPECT_EQ(server.Metric("grpc_server_started_total", "Normalize"), 2);
  EXPECT_EQ(handled("OK"), 1);
  EXPECT_EQ(handled("InvalidArgument"), 1);
  EXPECT_EQ(server.Metric("grpc_server_handling_seconds_count", "Normalize"), 2);
  EXPECT_EQ(server.Metric("vecreduce_stage_seconds_count", "decode"), 2);
  EXPECT_EQ(server.Metric("vecreduce_stage_seconds_count", "encode"), 1);
}

TEST(Transport, CallsOnAStreamAreCountedByOperationAndCode) {
  TestServer server;
  TestStream stream(server.channel());
  std::vector<v1::StreamRequest> requests(4);
  *requests[0].mutable_normalize() = ThreeFour();
  requests[1].mutable_normalize();
  requests[2].mutable_reduce()->mutable_input()->set_name("missing");
  for (const v1::StreamRequest& request : requests) {
    ASSERT_TRUE(stream.Send(request));
    ASSERT_TRUE(IsOk(stream.Receive()));
  }
  const auto calls = [&](const std::string& code, const std::string& operation) {
    return server.Metric("vecreduce_stream_calls_total",
                         "grpc_code=\"" + code + "\",operation=\"" + operation + "\"");
  };
  EXPECT_EQ(calls("OK", "Normalize"), 1);
  EXPECT_EQ(calls("InvalidArgument", "Normalize"), 1);
  EXPECT_EQ(calls("NotFound", "Reduce"), 1);
  EXPECT_EQ(calls("InvalidArgument", "unknown"), 1);
  EXPECT_EQ(server.Metric("vecreduce_stream_calls_total"), 4);
}

// gRPC reports a client that has gone in the same way as one that has sent all its rows.
TEST(Transport, APutThatDoesNotEndCleanlyChangesNothing) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_message_bytes = 10'000;
  TestServer server(options);
  const auto stub = v1::TensorService::NewStub(server.channel());
  v1::PutRequest block;
  block.set_name("x");
  *block.mutable_rows() = ThreeFour().input();
  v1::PutRequest too_large;
  *too_large.mutable_rows() = ThreeFour(2000).input();
  for (int round = 0; round < 150; ++round) {
    Context context(std::chrono::milliseconds(round % 3 == 0 ? 3 : 20'000));
    v1::PutResponse response;
    const auto writer = stub->Put(&context, &response);
    writer->Write(block);
    if (round % 3 == 1) {
      usleep(20 * round);
      context.TryCancel();
    } else if (round % 3 == 2) {
      writer->WriteLast(too_large, {});
    }
    EXPECT_FALSE(writer->Finish().ok());
  }
  ASSERT_TRUE(Eventually([&] { return server.Metric("vecreduce_queue_bytes") == 0; }));
  EXPECT_EQ(server.Call(v1::ListRequest())->tensors_size(), 0);
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 0);
}

}  // namespace
}  // namespace vecreduce::test::transport_test
