// Long calls beside other calls, and when their caller gives up.
#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <future>
#include <string>
#include <thread>

#include "tests/support/grpc_calls.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::long_calls_test {
namespace {

using Stub = v1::ReductionService::Stub;

// Always two threads of the CPU: a GPU ends any Cluster that a test can afford too soon to be
// caught at it. tests/unit has the plans' slices, on both backends.
ServerOptions SlowServer() {
  ServerOptions options = TestServer::DefaultOptions();
  options.backend = "cpu";
  options.cpu_threads = 2;
  return options;
}

class LongCallsTest : public testing::Test {
 protected:
  // Makes small calls while `request` runs, then cancels it and waits until its batch has ended.
  template <typename Request, typename Response>
  void PassAndCancel(const std::string& operation, const Request& request,
                     grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                  Response*)) {
    const std::string label = "operation=\"" + operation + "\"";
    const auto stub = v1::ReductionService::NewStub(server_.channel());
    Context context(std::chrono::minutes(2));
    Response response;
    server_.PauseBatching();
    auto call = std::async(std::launch::async,
                           [&] { return ToAbsl(((*stub).*method)(&context, request, &response)); });
    server_.AwaitQueued(1);
    server_.ResumeBatching();
    EXPECT_TRUE(Reaches("vecreduce_queue_requests", label, 0));

    for (int i = 0; i < 5; ++i) EXPECT_TRUE(IsOk(CallThreeFour(server_.channel(), 1000)));
    EXPECT_EQ(server_.Metric("vecreduce_batch_requests_count", label), 0) << "the calls waited";

    context.TryCancel();
    EXPECT_EQ(call.get().code(), absl::StatusCode::kCancelled);
    EXPECT_TRUE(Reaches("vecreduce_batch_requests_count", label, 1));
    EXPECT_TRUE(Reaches("vecreduce_queue_bytes", "", 0));
  }

  bool Reaches(const std::string& metric, const std::string& label, double value) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (server_.Metric(metric, label) != value) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return true;
  }

  // Many rows for a short request: a few resident ones, repeated.
  v1::Tensor RepeatedRows(int64_t rows, int64_t width) {
    constexpr int64_t kDistinct = 128;
    EXPECT_TRUE(IsOk(server_.Put("rows", Random(DType::kFloat16, {kDistinct, width}, 1))));
    v1::Tensor tensor = Named("rows");
    *tensor.mutable_take() = Ints(RandomInts(rows, 0, kDistinct, 2));
    return tensor;
  }

  TestServer server_{SlowServer()};
};

TEST_F(LongCallsTest, SmallCallsPassAClusterWhichStopsWhenCancelledLarge) {
  constexpr int64_t kRows = 6000;
  const auto launches = [&] {
    return server_.Metric("vecreduce_kernel_launches_total", "operation=\"Cluster\"");
  };
  v1::ClusterRequest request;
  *request.mutable_input() = RepeatedRows(kRows, 8192);
  PassAndCancel("Cluster", request, &Stub::Cluster);
  const double until_cancelled = launches();

  // Had it gone on, it would have made more launches than as many short rows do.
  *request.mutable_input() = RepeatedRows(kRows, 2);
  ASSERT_TRUE(IsOk(server_.Call(request)));
  EXPECT_LT(until_cancelled, launches() - until_cancelled);
}

TEST_F(LongCallsTest, SmallCallsPassAScoreFeaturesWhichStopsWhenCancelledLarge) {
  const auto zeros = [](int64_t rows) {
    v1::Tensor column = Raw(DType::kUint8, {0, 1}, {});
    column.set_shape(0, rows);
    column.mutable_data()->resize(rows);
    return column;
  };
  // 10^13 verdicts take minutes, so a batch that ends has stopped early.
  v1::ScoreFeaturesRequest request;
  *request.mutable_samples() = zeros(20'000'000);
  *request.mutable_high() = *request.mutable_low() = zeros(500'000);
  PassAndCancel("ScoreFeatures", request, &Stub::ScoreFeatures);
}

TEST_F(LongCallsTest, SmallCallsPassASearchWhichStopsWhenCancelledLarge) {
  // All rows are zero, so none is pruned, and 10^11 pairs take minutes.
  v1::SimilarityRequest request;
  *request.mutable_queries() = Raw(DType::kUint8, {0, 8}, {});
  request.mutable_queries()->set_shape(0, 320'000);
  request.mutable_queries()->mutable_data()->resize(320'000 * 8);
  request.set_top_k(1);
  PassAndCancel("Similarity", request, &Stub::Similarity);
}

}  // namespace
}  // namespace vecreduce::test::long_calls_test
