#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/ranking.h"
#include "tests/support/reference.h"
#include "tests/support/shuffled_batches.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::arg_max_test {
namespace {

using ::testing::ElementsAre;
using Request = v1::ArgMaxRequest;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Request Best(const v1::Tensor& input, int k = 0) {
  Request request;
  *request.mutable_input() = input;
  request.set_k(k);
  request.mutable_output()->set_raw(true);
  return request;
}

Request Ragged(const std::vector<int64_t>& lengths, int k, uint64_t seed) {
  std::vector<int64_t> offsets = {0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
  Request request = Best(Random(DType::kFloat32, {offsets.back()}, seed), k);
  *request.mutable_along()->mutable_offsets() = Ints(offsets);
  return request;
}

void ExpectSame(const Reply<Request>& reply, const v1::ArgMaxResponse& expected) {
  ASSERT_TRUE(IsOk(reply));
  EXPECT_TRUE(SameBits(reply->indices(), expected.indices()));
  EXPECT_TRUE(SameBits(reply->values(), expected.values()));
}

void Check(const Request& request) {
  SCOPED_TRACE(absl::StrCat(Describe(request.input()), " k ", request.k(), " smallest ",
                            request.smallest(), " skip_nan ", request.skip_nan(), " axis ",
                            request.along().axis(), " weights ", request.has_weights()));
  const Reply<Request> reply = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(reply));
  const Ranking expected = ReferenceRanking(request);
  EXPECT_EQ(DTypeOf(reply->values()), expected.dtype);
  EXPECT_EQ(ShapeOf(reply->values()), expected.shape);
  EXPECT_TRUE(SameBits(reply->indices(), RawInts(DType::kInt64, expected.shape, expected.indices)));
  EXPECT_TRUE(Near(reply->values(), expected.values));
}

void CheckEachWay(Request request) {
  for (const bool smallest : {false, true}) {
    for (const bool skip_nan : {false, true}) {
      request.set_smallest(smallest);
      request.set_skip_nan(skip_nan);
      Check(request);
    }
  }
}

TEST(ArgMaxTest, ShapesFollowTheAxisAndK) {
  TestServer& server = TestServer::Shared();
  const auto best = server.Call(Best(Floats({3, 9, 1, 9})));
  ASSERT_TRUE(IsOk(best));
  EXPECT_TRUE(SameBits(best->indices(), Ints({1}, {1})));
  const auto top = server.Call(Best(Floats({3, 9, 1, 9}), 5));
  ASSERT_TRUE(IsOk(top));
  EXPECT_TRUE(SameBits(top->indices(), Ints({1, 3, 0, 2, -1}, {5})));
  EXPECT_TRUE(Near(top->values(), {9, 9, 3, 1, kNan}));
  const auto rows = server.Call(Best(Floats({3, 9, 1, 0}, {2, 2}), 1));
  ASSERT_TRUE(IsOk(rows));
  EXPECT_TRUE(SameBits(rows->indices(), Ints({1, 0}, {2, 1})));
}

TEST(ArgMaxTest, EveryLength) {
  for (const int64_t length : {0,   1,   2,    25,   31,   32,   33,   255,  256,  257,
                               400, 769, 2047, 2048, 2049, 4095, 4096, 4097, 8193, 32'769}) {
    for (const int k : {0, 2, 32, 33, 300, 1024, 1025}) {
      Check(Best(Random(DType::kFloat32, {3, length}, length + k), k));
    }
  }
}

TEST(ArgMaxTest, EveryDType) {
  for (const DType dtype : kAllDTypes) {
    for (const auto& [length, k] :
         {std::pair{769, 0}, {7, 3}, {769, 10}, {9000, 10}, {9000, 100}, {9000, 2500}}) {
      Request request = Best(Random(dtype, {2, length}, k), k);
      request.set_smallest(k == 10);
      Check(request);
    }
  }
}

TEST(ArgMaxTest, NoVectors) {
  for (const int k : {0, 3}) {
    Check(Best(Raw(DType::kFloat32, {0, 5}, {}), k));
    Check(Best(Raw(DType::kInt32, {0}, {}), k));
    Check(Ragged({}, k, 1));
  }
}

TEST(ArgMaxTest, AnyAxisOrderAndWeights) {
  const Shape shape = {3, 41, 5};
  for (const int k : {0, 4}) {
    for (const int axis : {0, 1, -1}) {
      Request request = Best(Random(DType::kFloat32, shape, 1), k);
      request.mutable_along()->set_axis(axis);
      Check(request);
      *request.mutable_weights() = Random(DType::kFloat64, {shape[(axis + 3) % 3]}, 2);
      Check(request);
      *request.mutable_input() = AsColumnMajor(request.input());
      *request.mutable_weights() = Random(DType::kFloat32, shape, 3);
      Check(request);
    }
    Request whole = Best(AsColumnMajor(Random(DType::kFloat16, {40, 7}, 4)), k);
    Check(whole);
    whole.mutable_along()->set_all(true);
    Check(whole);
  }
}

TEST(ArgMaxTest, WeightedIntegers) {
  for (const int k : {0, 5}) {
    for (const DType weights : {DType::kInt8, DType::kFloat32}) {
      Request request = Best(Random(DType::kUint8, {4, 400}, 1), k);
      *request.mutable_weights() = Random(weights, {400}, 2);
      Check(request);
    }
  }
}

TEST(ArgMaxTest, Int64IsRankedExactly) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  for (const int64_t length : {5, 100, 5000}) {
    std::vector<int64_t> values(length, kLeast);
    values[1] = kMost - 1;
    values[3] = kMost;
    for (const int k : {5, 40, 1500}) {
      const auto reply = TestServer::Shared().Call(Best(Ints(values), k));
      ASSERT_TRUE(IsOk(reply));
      const std::vector<int64_t> indices = ToInts(reply->indices());
      const std::vector<int64_t> best = ToInts(reply->values());
      EXPECT_THAT(std::span(indices).first(4), ElementsAre(3, 1, 0, 2));
      EXPECT_THAT(std::span(best).first(3), ElementsAre(kMost, kMost - 1, kLeast));
      EXPECT_EQ(indices.back(), k > length ? -1 : k - 1);
      EXPECT_EQ(best.back(), k > length ? 0 : kLeast);
    }
  }
}

TEST(ArgMaxTest, NanInfinityAndTies) {
  const std::vector<double> choices = {kNan, kInfinity, -kInfinity, 0.0, -0.0, 1, -1, 1e-40};
  for (const auto& [length, k] :
       {std::pair{20, 0}, {9000, 0}, {20, 19}, {40, 32}, {9000, 7}, {900, 850}, {9000, 3000}}) {
    std::vector<double> values = Pick(choices, RandomInts(3 * length, 0, 8, length));
    std::fill_n(values.begin(), length, kNan);
    CheckEachWay(Best(Raw(DType::kFloat32, {3, length}, values), k));
    CheckEachWay(Best(Raw(DType::kFloat64, {3, length}, values), k));
  }
}

TEST(ArgMaxTest, ZerosTieAndKeepTheirSigns) {
  const auto reply = TestServer::Shared().Call(Best(Floats({-0.0F, -1, 0.0F, -0.0F}), 3));
  ASSERT_TRUE(IsOk(reply));
  EXPECT_THAT(ToInts(reply->indices()), ElementsAre(0, 2, 3));
  EXPECT_TRUE(SameBits(reply->values(), Floats({-0.0F, 0.0F, -0.0F}, {3})));
}

TEST(ArgMaxTest, RisingFallingAndEqualVectors) {
  constexpr int64_t kLength = 40'000;
  std::vector<double> values;
  for (const int slope : {1, -1, 0}) {
    for (int64_t i = 0; i < kLength; ++i) values.push_back(static_cast<double>(slope * i));
  }
  for (const int k : {0, 10, 600, 5000}) Check(Best(Raw(DType::kFloat32, {3, kLength}, values), k));
}

TEST(ArgMaxTest, RaggedAndEmptyVectors) {
  for (const int k : {0, 3, 50, 1500}) {
    Request request = Ragged({0, 1, 0, 0, 25, 4096, 4097, 769, 70'001, 2, 33'000, 0}, k, 1);
    Check(request);
    *request.mutable_weights() = Random(DType::kFloat32, ShapeOf(request.input()), 2);
    Check(request);
  }
}

TEST(ArgMaxTest, LargeManyRows) {
  for (const int k : {0, 2}) Check(Best(Random(DType::kFloat32, {70'001, 3}, 1), k));
  Check(Ragged(RandomInts(70'001, 0, 6, 2), 2, 3));
}

TEST(ArgMaxTest, LargeVector) {
  const v1::Tensor input = Random(DType::kFloat32, {2'000'003}, 1);
  for (const int k : {0, 10, 1000, 65'536}) Check(Best(input, k));
}

// A GPU sorts these in tiles, and merges eight runs at a time.
TEST(ArgMaxTest, LargeKOfFewVectors) {
  for (const int k : {9000, 20'000}) {
    Check(Ragged({70'001, 0, 2049, 16'385}, k, 1));
    for (const DType dtype : {DType::kInt8, DType::kFloat64})
      Check(Best(Random(dtype, {2, 40'000}, 2), k));
  }
}

TEST(ArgMaxTest, BestTenAreTheFirstOfMore) {
  const v1::Tensor input = Random(DType::kBFloat16, {50'000}, 1);  // full of ties
  const auto ten = TestServer::Shared().Call(Best(input, 10));
  ASSERT_TRUE(IsOk(ten));
  for (const int k : {100, 10'000}) {
    const auto more = TestServer::Shared().Call(Best(input, k));
    ASSERT_TRUE(IsOk(more));
    std::vector<int64_t> first = ToInts(more->indices());
    first.resize(10);
    EXPECT_EQ(first, ToInts(ten->indices())) << "k " << k;
  }
}

TEST(ArgMaxTest, ResidentEqualsSent) {
  for (const int k : {0, 6}) {
    Request request = Ragged({5, 0, 9000, 25}, k, 1);
    *request.mutable_weights() = Random(DType::kFloat16, {9030}, 2);
    const auto sent = TestServer::Shared().Call(request);
    ASSERT_TRUE(IsOk(sent));
    *request.mutable_input() = Resident(request.input());
    *request.mutable_weights() = Resident(request.weights());
    *request.mutable_along()->mutable_offsets() = Resident(request.along().offsets());
    ExpectSame(TestServer::Shared().Call(request), *sent);
  }
}

TEST(ArgMaxTest, BatchesChangeNoBits) {
  TestServer& server = TestServer::Shared();
  std::vector<std::pair<Request, v1::ArgMaxResponse>> calls;
  for (const int k : {0, 2, 40, 1100}) {
    for (const int64_t length : {3, 769, 5001}) {
      Request request = Best(Random(DType::kFloat16, {2, length}, length), k);
      request.set_smallest(length == 769);
      const auto alone = server.Call(request);
      ASSERT_TRUE(IsOk(alone));
      calls.emplace_back(request, *alone);
    }
  }
  CallInShuffledBatches(server, calls, ExpectSame);
}

TEST(ArgMaxTest, LaunchesDoNotGrowWithRequests) {
  TestServer& server = TestServer::Shared();
  for (const int k : {0, 5}) {
    std::vector<Request> requests;
    for (int i = 0; i < 64; ++i) {
      requests.push_back(Best(Random(DType::kFloat32, {1 + i % 3, 33 + 11 * i}, i), k));
    }
    const double before = server.Metric("vecreduce_kernel_launches_total");
    for (const auto& reply : server.CallTogether(requests)) EXPECT_TRUE(IsOk(reply));
    EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total") - before, 1) << "k " << k;
  }
}

TEST(ArgMaxTest, RefusesBadRequestsAndSparesTheBatch) {
  Request falling = Best(Floats({1, 2, 3}), 2);
  *falling.mutable_along()->mutable_offsets() = Resident(Ints({0, 9, 3}));
  Request huge = Best(Raw(DType::kFloat32, {int64_t{1} << 40, 0}, {}), 65'536);
  const auto replies =
      TestServer::Shared().CallTogether<Request>({Best(Floats({1}), -1), Best(Floats({1}), 65'537),
                                                  falling, huge, Best(Floats({1, 3, 2}), 2)});
  EXPECT_TRUE(Fails(replies[0], absl::StatusCode::kInvalidArgument, {"k is -1"}));
  EXPECT_TRUE(Fails(replies[1], absl::StatusCode::kResourceExhausted, {"65537", "--max_k"}));
  EXPECT_TRUE(Fails(replies[2], absl::StatusCode::kInvalidArgument, {"offsets", "9"}));
  EXPECT_TRUE(Fails(replies[3], absl::StatusCode::kResourceExhausted, {"--max_"}));
  ASSERT_TRUE(IsOk(replies[4]));
  EXPECT_THAT(ToInts(replies[4]->indices()), ElementsAre(1, 2));
}

}  // namespace
}  // namespace vecreduce::test::arg_max_test
