// Batching makes calls cheaper, and cannot be seen in their answers.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "tests/support/random_calls.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::batching_test {
namespace {

// A call that only the device can find fault with: it takes a row past the end of its input.
v1::Tensor RowPastTheEnd() {
  v1::Tensor tensor = Resident(Random(DType::kFloat32, {4, 8}, 1));
  *tensor.mutable_take() = Resident(Ints({0, 4}));
  return tensor;
}

template <typename Request>
v1::Tensor& MainInput(Request& request) {
  if constexpr (requires { request.mutable_input(); }) {
    return *request.mutable_input();
  } else if constexpr (requires { request.mutable_values(); }) {
    request.set_group_size(1);
    return *request.mutable_values();
  } else {
    return *request.mutable_queries();
  }
}

template <typename Request>
class BatchingTest : public testing::Test {
 protected:
  static std::vector<Request> Requests(int count, const RandomCalls::Options& options) {
    RandomCalls calls(/*seed=*/count, options);
    std::vector<Request> requests;
    for (int i = 0; i < count; ++i) requests.push_back(calls.Next<Request>());
    return requests;
  }

  static std::string Bytes(const Reply<Request>& reply) {
    EXPECT_TRUE(IsOk(reply));
    return reply.ok() ? reply->SerializeAsString() : "";
  }

  static std::vector<std::string> OneByOne(TestServer& server,
                                           const std::vector<Request>& requests) {
    std::vector<std::string> replies;
    for (const Request& request : requests) replies.push_back(Bytes(server.Call(request)));
    return replies;
  }

  TestServer& server_ = TestServer::Shared();
};

struct OperationName {
  template <typename Request>
  static std::string GetName(int /*index*/) {
    const std::string name(Request::descriptor()->name());
    return name.substr(0, name.rfind("Request"));
  }
};

using Operations = testing::Types<v1::NormalizeRequest, v1::ReduceByKeyRequest, v1::ArgMaxRequest,
                                  v1::SimilarityRequest, v1::ReduceRequest>;
TYPED_TEST_SUITE(BatchingTest, Operations, OperationName);

TYPED_TEST(BatchingTest, SixtyFourWaitingRequestsShareTheirLaunches) {
  const auto requests = this->Requests(64, {.one_launch = true});
  const std::string label = "operation=\"" + OperationName::GetName<TypeParam>(0) + "\"";
  const double launches = this->server_.Metric("vecreduce_kernel_launches_total", label);
  const double batches = this->server_.Metric("vecreduce_batch_requests_count", label);
  for (const auto& reply : this->server_.CallTogether(requests)) EXPECT_TRUE(IsOk(reply));
  // On a GPU, exact sums take three, and rows whose width is a multiple of four have their own.
  const int most = std::is_same_v<TypeParam, v1::ReduceByKeyRequest> ? 6 : 1;
  EXPECT_LE(this->server_.Metric("vecreduce_kernel_launches_total", label) - launches, most);
  EXPECT_EQ(this->server_.Metric("vecreduce_batch_requests_count", label) - batches, 1);
}

TYPED_TEST(BatchingTest, PoolsAllocateNothingAfterWarmUp) {
  TestServer server;
  auto requests = this->Requests(64, {.one_launch = true});
  MainInput(requests.emplace_back()) = Random(DType::kFloat32, {60, 4000}, 1);
  server.CallTogether(requests);
  const double warm = server.Metric("vecreduce_pool_allocations_total");
  EXPECT_GT(warm, 0);
  std::mt19937 random(1);
  for (int round = 0; round < 8; ++round) {
    std::ranges::shuffle(requests, random);
    for (const auto& reply : server.CallTogether(requests)) ASSERT_TRUE(IsOk(reply));
    ASSERT_TRUE(IsOk(server.Call(requests.back())));
  }
  EXPECT_EQ(server.Metric("vecreduce_pool_allocations_total"), warm);
}

TYPED_TEST(BatchingTest, MalformedRequestsLeaveTheirBatchUnharmed) {
  auto requests = this->Requests(12, {.one_launch = true});
  const std::vector<std::string> alone = this->OneByOne(this->server_, requests);
  TypeParam wrong_shape;
  MainInput(wrong_shape) = Floats({1, 2, 3}, {2, 2});
  TypeParam wrong_row;
  MainInput(wrong_row) = RowPastTheEnd();
  requests.insert(requests.begin() + 6, {wrong_shape, wrong_row});

  auto replies = this->server_.CallTogether(requests);
  EXPECT_TRUE(Fails(replies[6], absl::StatusCode::kInvalidArgument, {"shape"}));
  EXPECT_TRUE(Fails(replies[7], absl::StatusCode::kInvalidArgument, {"take"}));
  replies.erase(replies.begin() + 6, replies.begin() + 8);
  for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(this->Bytes(replies[i]) == alone[i]) << i;
}

TYPED_TEST(BatchingTest, BitsAreEqualAloneAndInAHundredShuffledBatches) {
  const auto requests = this->Requests(48, {.max_length = 10'000, .place = Resident});
  const std::vector<std::string> alone = this->OneByOne(this->server_, requests);
  std::vector<int> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    std::ranges::shuffle(order, random);
    std::vector<TypeParam> batch(2 + (random() % 15));
    for (size_t i = 0; i < batch.size(); ++i) batch[i] = requests[order[i]];
    const auto replies = this->server_.CallTogether(batch);
    for (size_t i = 0; i < batch.size(); ++i) {
      ASSERT_TRUE(this->Bytes(replies[i]) == alone[order[i]])
          << "request " << order[i] << " in round " << round;
    }
  }
}

// A byte of a reply that no kernel wrote would be poison from the one server, and whatever the last
// call left behind from the other.
TYPED_TEST(BatchingTest, PoisonedBuffersNeverReachAReply) {
  ServerOptions options = TestServer::DefaultOptions();
  options.poison_pools = false;
  TestServer plain(options);
  const auto requests = this->Requests(150, {.max_length = 300});
  const std::vector<std::string> expected = this->OneByOne(plain, requests);
  const auto replies = this->server_.CallTogether(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    const std::string bytes = this->Bytes(replies[i]);
    EXPECT_TRUE(bytes == expected[i]) << "request " << i;
    EXPECT_EQ(bytes.find("\x7f\x7f\x7f\x7f"), std::string::npos) << "request " << i;
  }
}

}  // namespace
}  // namespace vecreduce::test::batching_test
