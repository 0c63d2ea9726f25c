#include "server/service/service.h"

#include <gmock/gmock.h>

#include <future>
#include <string>
#include <thread>
#include <vector>

#include "server/service/options.h"
#include "tests/support/test_device.h"

namespace vecreduce::service::service_test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

v1::PutRequest PutOf(const std::string& name, const std::vector<float>& elements) {
  v1::PutRequest request;
  request.set_name(name);
  request.mutable_rows()->mutable_floats()->Assign(elements.begin(), elements.end());
  return request;
}

v1::ReduceRequest SumOf(const std::string& name) {
  v1::ReduceRequest request;
  request.mutable_input()->set_name(name);
  return request;
}

class ServiceTest : public testing::Test {
 protected:
  StatusCode Put(const v1::PutRequest& request, const Caller& caller = {}) {
    v1::PutResponse response;
    return service_->Call(request, response, caller).code();
  }

  StatusCode Sum(const v1::ReduceRequest& request, const Caller& caller = {}) {
    v1::ReduceResponse response;
    return service_->Call(request, response, caller).code();
  }

  const std::unique_ptr<Service> service_ =
      Service::Open({.device = test::TestDeviceOptions(), .limits = {.max_queue_bytes = 64 << 20}})
          .value();
};

TEST_F(ServiceTest, TheTableHasEveryMethodOfTheProtoAndEveryCallOfAStream) {
  std::vector<const google::protobuf::MethodDescriptor*> expected;
  for (const char* name : {"admin", "peer", "reduction", "table", "tensor"}) {
    const auto* file = google::protobuf::DescriptorPool::generated_pool()->FindFileByName(
        std::string("vecreduce/v1/").append(name).append(".proto"));
    for (int i = 0; i < file->service(0)->method_count(); ++i) {
      expected.push_back(file->service(0)->method(i));
    }
  }
  std::vector<const google::protobuf::MethodDescriptor*> listed;
  int streamable = 0;
  for (const Method& method : service_->methods()) {
    listed.push_back(method.descriptor);
    EXPECT_EQ(&service_->MethodFor(*method.request_type), &method);
    EXPECT_EQ(method.stream_request == nullptr, method.stream_response == nullptr);
    streamable += method.stream_request != nullptr ? 1 : 0;
  }
  EXPECT_THAT(listed, testing::UnorderedElementsAreArray(expected));
  EXPECT_EQ(streamable, v1::StreamRequest::descriptor()->FindOneofByName("call")->field_count());
}

TEST_F(ServiceTest, CallsNeedNoTransportAndAreCounted) {
  ASSERT_EQ(Put(PutOf("a", {1, 2, 4})), StatusCode::kOk);
  v1::ReduceResponse sum;
  ASSERT_TRUE(service_->Call(SumOf("a"), sum).ok());
  EXPECT_THAT(sum.values().floats(), ElementsAre(7));
  v1::GetRequest get;
  get.set_name("a");
  v1::GetResponse rows;
  ASSERT_TRUE(service_->Call(get, rows).ok());
  EXPECT_THAT(rows.rows().floats(), ElementsAre(1, 2, 4));
  EXPECT_EQ(Sum(SumOf("b")), StatusCode::kNotFound);

  const std::string text = service_->metrics().Text();
  const char* not_found = R"(grpc_server_handled_total{grpc_code="NotFound",grpc_method="Reduce",)"
                          R"(grpc_service="vecreduce.v1.ReductionService",grpc_type="unary"} 1)";
  for (const char* line :
       {not_found, R"(vecreduce_batch_requests_bucket{operation="Reduce",le="1"} 1)",
        R"(vecreduce_batch_requests_bucket{operation="Reduce",le="+Inf"} 1)",
        R"(vecreduce_stage_seconds_count{operation="Reduce",stage="encode"} 1)",
        "\nvecreduce_queue_bytes 0"}) {
    EXPECT_TRUE(text.find(std::string(line) + "\n") != std::string::npos) << line;
  }
}

TEST_F(ServiceTest, RightsAreChecked) {
  ASSERT_EQ(Put(PutOf("a", {1})), StatusCode::kOk);
  EXPECT_EQ(Sum(SumOf("a"), {{Access::kNone}}), StatusCode::kUnauthenticated);
  EXPECT_EQ(Sum(SumOf("a"), {{Access::kRead}}), StatusCode::kOk);
  EXPECT_EQ(Put(PutOf("a", {2}), {{Access::kRead}}), StatusCode::kPermissionDenied);
  v1::ReduceRequest stores = SumOf("a");
  (*stores.mutable_output()->mutable_store())["values"] = "b";
  EXPECT_EQ(Sum(stores, {{Access::kRead}}), StatusCode::kPermissionDenied);
  EXPECT_EQ(service_->metrics().rejected.permission_denied.Read(), 2);
}

TEST_F(ServiceTest, WhatDoesNotFitOneCallIsRefused) {
  EXPECT_EQ(Put(PutOf("a", std::vector<float>(17 << 20))), StatusCode::kResourceExhausted);
  ASSERT_EQ(Put(PutOf("a", std::vector<float>(1 << 20))), StatusCode::kOk);
  v1::GetRequest get;
  get.set_name("a");
  v1::GetResponse rows;
  ASSERT_EQ(service_->Call(get, rows).code(), StatusCode::kOk);  // four blocks fit
  EXPECT_EQ(rows.rows().floats_size(), 1 << 20);
  EXPECT_EQ(service_->Call(SumOf("a"), rows).code(), StatusCode::kUnimplemented);
  v1::StreamResponse streamed;
  EXPECT_EQ(service_->Call(v1::StreamRequest(), streamed).code(), StatusCode::kUnimplemented);
}

TEST_F(ServiceTest, AWaitingCallCanBeCancelled) {
  ASSERT_EQ(Put(PutOf("a", {1})), StatusCode::kOk);
  service_->engine().Pause();
  Caller caller;
  auto code = std::async(std::launch::async, [&] { return Sum(SumOf("a"), caller); });
  while (service_->engine().waiting() == 0) std::this_thread::yield();
  caller.cancelled = true;
  EXPECT_EQ(code.get(), StatusCode::kCancelled);
}

TEST_F(ServiceTest, AStoppedServiceTurnsCallsAway) {
  service_->StopServing();
  v1::ListResponse response;
  const absl::Status status = service_->Call(v1::ListRequest(), response);
  EXPECT_EQ(status.code(), StatusCode::kUnavailable);
  EXPECT_TRUE(IsTurnedAway(status));
}

// Each version of the tensor sums to zero.
TEST_F(ServiceTest, ThreadsReadWriteAndScrapeAtOnce) {
  ASSERT_EQ(Put(PutOf("a", {0, 0})), StatusCode::kOk);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([this, thread] {
      for (int i = 0; i < 25; ++i) {
        const auto value = static_cast<float>(thread * 100 + i);
        EXPECT_EQ(Put(PutOf("a", {value, -value})), StatusCode::kOk);
        v1::ReduceResponse sum;
        EXPECT_TRUE(service_->Call(SumOf("a"), sum).ok());
        EXPECT_THAT(sum.values().floats(), ElementsAre(0));
      }
    });
  }
  EXPECT_FALSE(service_->metrics().Text().empty());
  threads.clear();
  EXPECT_EQ(service_->MethodFor(SumOf("a")).operation->batch_requests.sum(), 100);
}

}  // namespace
}  // namespace vecreduce::service::service_test
