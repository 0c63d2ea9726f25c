#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/grouping.h"
#include "tests/support/reference.h"
#include "tests/support/shuffled_batches.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::by_key::reduce_by_key_test {
namespace {

using ::testing::ElementsAre;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();

TEST(ReduceByKeyTest, KeysSortAndRunsDoNot) {
  const v1::Tensor values = Floats({1, 2, 4, 8, 16});
  const auto sorted = TestServer::Shared().Call(ByKeys(values, {7, 7, -3, 7, 5}));
  ASSERT_TRUE(IsOk(sorted));
  EXPECT_THAT(ToInts(sorted->keys()), ElementsAre(-3, 5, 7));
  EXPECT_THAT(ToDoubles(sorted->values()), ElementsAre(4, 16, 11));
  EXPECT_THAT(ToInts(sorted->counts()), ElementsAre(1, 1, 3));
  const auto runs = TestServer::Shared().Call(ByRuns(values, {7, 7, -3, 7, 5}));
  ASSERT_TRUE(IsOk(runs));
  EXPECT_THAT(ToInts(runs->keys()), ElementsAre(7, -3, 7, 5));
  EXPECT_THAT(ToDoubles(runs->values()), ElementsAre(3, 4, 8, 16));
}

TEST(ReduceByKeyTest, EveryOpDTypeAndGrouping) {
  for (const DType dtype : kAllDTypes) {
    for (const Shape& shape : {Shape{61}, Shape{61, 3}}) {
      for (Request& request : EachGrouping(Random(dtype, shape, 1), 30)) {
        for (const v1::Op op : EveryOp()) {
          // These would overflow: IntegersAreExact has integer products.
          if (op == v1::OP_PRODUCT && !IsFloat(dtype)) continue;
          Check(With({op}, request));
        }
      }
    }
  }
}

TEST(ReduceByKeyTest, EveryRowCount) {
  for (const int64_t rows : {0, 1, 2, 25, 31, 32, 33, 400, 511, 512, 513, 769, 4095, 4096, 4097}) {
    for (const Request& request : EachGrouping(Random(DType::kFloat32, {rows}, rows), 10)) {
      Check(request);
    }
  }
}

TEST(ReduceByKeyTest, EveryWidth) {
  for (const int64_t columns : {0, 1, 2, 25, 769}) {
    for (const int64_t rows : {0, 90}) {
      for (Request& request : EachGrouping(Random(DType::kFloat32, {rows, columns}, 1), 4)) {
        Check(request);
        request.set_skip_nan(true);
        *request.mutable_values() = AsColumnMajor(request.values());
        Check(request);
      }
    }
  }
}

TEST(ReduceByKeyTest, Weights) {
  for (const auto& [values, weights] : {std::pair{DType::kFloat32, DType::kFloat32},
                                        {DType::kFloat16, DType::kUint8},
                                        {DType::kInt32, DType::kUint8},
                                        {DType::kInt8, DType::kFloat64}}) {
    for (const auto& [shape, weights_shape] : {std::pair<Shape, Shape>{{200}, {200}},
                                               {{200}, {1}},
                                               {{200, 3}, {200}},
                                               {{200, 3}, {200, 3}},
                                               {{200, 3}, {200, 1}},
                                               {{200, 4}, {200}},
                                               {{200, 4}, {4}},
                                               {{200, 3}, {1, 3}},
                                               {{200, 3}, {1, 1}},
                                               {{8, 8}, {8}}}) {
      for (Request& request : EachGrouping(Random(values, shape, 1), 8)) {
        *request.mutable_weights() = Random(weights, weights_shape, 2, /*mean=*/8);
        request.set_ddof(1);
        Check(With({v1::OP_SUM, v1::OP_MEAN, v1::OP_MAX, v1::OP_VARIANCE, v1::OP_STD, v1::OP_COUNT,
                    v1::OP_ARGMIN},
                   request));
      }
    }
  }
}

TEST(ReduceByKeyTest, NanPropagatesOrIsSkipped) {
  std::vector<double> values = ToDoubles(Random(DType::kFloat32, {120}, 1));
  for (const int64_t at : RandomInts(60, 0, 120, 2))
    values[at] = std::numeric_limits<double>::quiet_NaN();
  for (const Shape& shape : {Shape{120}, Shape{60, 2}}) {
    for (Request& request : EachGrouping(Raw(DType::kFloat32, shape, values), 30)) {
      for (const v1::Op op : EveryOp()) {
        request = With({op}, request);
        for (const bool skip_nan : {false, true}) {
          request.set_skip_nan(skip_nan);
          Check(request);
        }
      }
    }
  }
}

TEST(ReduceByKeyTest, IntegersAreExact) {
  Request request = ByKeys(Ints({kMost, -3, -1, 5, kMost - 1}), {1, 0, 1, 0, 3});
  request.set_num_groups(4);
  const auto values_of = [&](v1::Op op) {
    request.set_op(op);
    const auto reply = TestServer::Shared().Call(request);
    return reply.ok() ? ToInts(reply->values()) : std::vector<int64_t>{};
  };
  EXPECT_THAT(values_of(v1::OP_SUM), ElementsAre(2, kMost - 1, 0, kMost - 1));
  EXPECT_THAT(values_of(v1::OP_PRODUCT), ElementsAre(-15, -kMost, 1, kMost - 1));
  EXPECT_THAT(values_of(v1::OP_MIN), ElementsAre(-3, -1, kMost, kMost - 1));
  EXPECT_THAT(values_of(v1::OP_MAX), ElementsAre(5, kMost, kLeast, kMost - 1));
}

// Alone and together, since a batch's jobs share the bits of one sort key.
TEST(ReduceByKeyTest, KeysOfAnyRange) {
  std::vector<Request> requests;
  const auto add = [&](DType dtype, int64_t low, int64_t high) {
    std::vector<int64_t> distinct = RandomInts(300, low, high, requests.size());
    distinct.insert(distinct.end(), {low, high});
    std::vector<int64_t> keys = {high, low};
    for (const int64_t i : RandomInts(4999, 0, 302, 1)) keys.push_back(distinct[i]);
    requests.push_back(ByKeys(Random(DType::kFloat32, {5001}, requests.size()), keys, dtype));
    Check(requests.back());
  };
  add(DType::kUint8, 0, 255);
  add(DType::kInt8, -128, 127);
  add(DType::kInt64, kMost - 1, kMost);
  add(DType::kInt64, kLeast, kLeast + 100'000);
  CheckTogether(requests);
  add(DType::kInt32, std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max());
  CheckTogether(requests);
  add(DType::kInt64, 0, int64_t{1} << 32);
  add(DType::kInt64, kLeast / 2, kMost / 2);
  requests.push_back(ByKeys(Floats({1, 2, 4, 8}), {kMost, kLeast, 0, kMost}));
  Check(requests.back());
  CheckTogether(requests);
}

TEST(ReduceByKeyTest, SortedAndEqualKeys) {
  std::vector<int64_t> keys = RandomInts(9000, 0, 50, 1);
  std::ranges::sort(keys);
  const v1::Tensor values = Random(DType::kFloat32, {9000}, 2);
  Check(ByKeys(values, keys));
  Check(ByKeys(values, std::vector<int64_t>(9000, -4)));
  // The only fall is where one tile of rows ends and the next begins.
  std::ranges::rotate(keys, keys.end() - 4096);
  Check(ByKeys(values, keys));
}

TEST(ReduceByKeyTest, LargeInputs) {
  const v1::Tensor values = Random(DType::kFloat32, {1'100'003}, 1);
  for (const int64_t keys : {16, 10'000}) Check(ByKeys(values, RandomInts(1'100'003, 0, keys, 2)));
}

TEST(ReduceByKeyTest, LargeGroupCounts) {
  for (const Request& request : EachGrouping(Random(DType::kFloat64, {200'001}, 1), 100'000)) {
    Check(request);
  }
}

TEST(ReduceByKeyTest, EveryDescriptionOfAGroupHasTheSameBits) {
  TestServer& server = TestServer::Shared();
  for (const int64_t size : {25, 769, 20'001}) {
    const std::vector<double> grouped = ToDoubles(Random(DType::kFloat32, {3 * size}, size));
    std::vector<int64_t> runs, keys, interleaving, doubling;
    for (int64_t i = 0; i < 3 * size; ++i) {
      runs.push_back(i / size);
      keys.push_back(i % 3);
      interleaving.push_back(i % 3 * size + i / 3);
      doubling.insert(doubling.end(), 2, interleaving.back());
    }
    const v1::Tensor values = Raw(DType::kFloat32, {3 * size}, grouped);
    const auto expected = server.Call(BySize(values, size));
    ASSERT_TRUE(IsOk(expected));
    for (const Request& request :
         {ByOffsets(values, {0, size, 2 * size, 3 * size}), ByRuns(values, runs),
          ByKeys(values, runs),
          ByKeys(Raw(DType::kFloat32, {3 * size}, Pick(grouped, interleaving)), keys)}) {
      const auto reply = server.Call(request);
      ASSERT_TRUE(IsOk(reply));
      EXPECT_TRUE(SameBits(reply->values(), expected->values())) << request.groups_case();
    }
    const auto wide =
        server.Call(ByKeys(Raw(DType::kFloat32, {3 * size, 2}, Pick(grouped, doubling)), keys));
    ASSERT_TRUE(IsOk(wide));
    EXPECT_EQ(ToDoubles(wide->values()), Pick(ToDoubles(expected->values()), {0, 0, 1, 1, 2, 2}));
  }
}

TEST(ReduceByKeyTest, ResidentInputsAndBatchesChangeNoBits) {
  TestServer& server = TestServer::Shared();
  std::vector<std::pair<Request, v1::ReduceByKeyResponse>> calls;
  for (const Shape& shape : {Shape{1001}, Shape{203, 5}}) {
    for (Request& request : EachGrouping(Random(DType::kFloat32, shape, 1), 6)) {
      const auto alone = server.Call(request);
      ASSERT_TRUE(IsOk(alone));
      calls.emplace_back(request, *alone);
      *request.mutable_values() = Resident(request.values());
      if (request.has_keys()) *request.mutable_keys() = Resident(request.keys());
      if (request.has_run_keys()) *request.mutable_run_keys() = Resident(request.run_keys());
      if (request.has_offsets()) *request.mutable_offsets() = Resident(request.offsets());
      calls.emplace_back(request, *alone);
    }
  }
  CallInShuffledBatches(server, calls, [](const auto& reply, const auto& alone) {
    ASSERT_TRUE(IsOk(reply));
    EXPECT_TRUE(SameBits(reply->values(), alone.values()));
    EXPECT_TRUE(SameBits(reply->counts(), alone.counts()));
  });
}

TEST(ReduceByKeyTest, LaunchesForOffsetsAndSizesDoNotGrowWithRequests) {
  std::vector<Request> requests;
  for (int i = 0; i < 64; ++i) {
    const int64_t rows = 5 + 7 * i;
    const v1::Tensor values = Random(DType::kFloat32, i % 3 == 0 ? Shape{rows, 4} : Shape{rows}, i);
    requests.push_back(i % 2 == 0 ? BySize(values, 25) : ByOffsets(values, {0, 3, 3, rows}));
    requests.back().set_skip_nan(i % 5 == 0);
  }
  // The first six have one of each kind: narrow or wide, and skipping NaN or not.
  EXPECT_EQ(LaunchesFor(requests), LaunchesFor({requests.begin(), requests.begin() + 6}));
}

TEST(ReduceByKeyTest, LaunchesForKeysDoNotGrowWithRequests) {
  const Request request = ByKeys(Random(DType::kFloat32, {100}, 1), RandomInts(100, 0, 9, 2));
  EXPECT_EQ(LaunchesFor(std::vector(64, request)), LaunchesFor({request}));
  const Request everything = With(
      EveryOp(), ByColumns(request.values(), {RandomInts(100, 0, 3, 3), RandomInts(100, 0, 4, 4)}));
  EXPECT_EQ(LaunchesFor(std::vector(64, everything)), LaunchesFor({everything}));
}

TEST(ReduceByKeyTest, RefusesBadRequests) {
  const auto refuses = [](const Request& request, const std::vector<std::string>& words,
                          absl::StatusCode code = kInvalid) {
    return Fails(TestServer::Shared().Call(request), code, words);
  };
  const v1::Tensor three = Floats({1, 2, 3});
  EXPECT_TRUE(refuses(Of(three), {"keys", "group_size"}));
  EXPECT_TRUE(refuses(BySize(three, 0), {"group_size is 0"}));
  EXPECT_TRUE(refuses(BySize(Floats({1}, {1, 1, 1}), 1), {"values", "[1, 1, 1]"}));
  EXPECT_TRUE(refuses(ByKeys(three, {1, 2}), {"keys has 2", "3 rows"}));
  EXPECT_TRUE(refuses(ByRuns(three, {1, 2, 3, 4}), {"run_keys has 4"}));
  EXPECT_TRUE(refuses(ByOffsets(three, {0, 2, 1, 3}), {"offsets"}));
  EXPECT_TRUE(refuses(ByOffsets(three, {0, 2}), {"offsets"}));

  Request request = BySize(three, kMost);
  Check(request);
  request.set_num_groups(2);
  EXPECT_TRUE(refuses(request, {"num_groups is 2", "keys"}));
  *request.mutable_keys() = three;
  EXPECT_TRUE(refuses(request, {"keys", "FLOAT32"}));
  *request.mutable_keys() = Ints({0, 1, 1}, {3, 1});
  Check(request);
  request.set_num_groups(-1);
  EXPECT_TRUE(refuses(request, {"num_groups is -1"}));
  request.set_num_groups(kMost);
  EXPECT_TRUE(refuses(request, {"--max_"}, absl::StatusCode::kResourceExhausted));
  request.clear_num_groups();
  request.set_ddof(1);
  EXPECT_TRUE(refuses(request, {"ddof"}));
  request.clear_ddof();
  *request.mutable_weights() = Floats({1, 2});
  EXPECT_TRUE(refuses(request, {"weights", "[2]", "[3]"}));
}

TEST(ReduceByKeyTest, KeysOutOfRangeFailOnlyTheirOwnCall) {
  std::vector<Request> requests;
  for (const int64_t key : {int64_t{-1}, int64_t{1}, int64_t{3}, kMost}) {
    requests.push_back(ByKeys(Floats({1, 2, 4}), {2, key, 0}));
    requests.back().set_num_groups(3);
  }
  *requests[3].mutable_keys() = Resident(requests[3].keys());
  const auto replies = TestServer::Shared().CallTogether(requests);
  EXPECT_TRUE(Fails(replies[0], kInvalid, {"keys holds -1", "from 0 to 2"}));
  ExpectRight(requests[1], replies[1]);
  EXPECT_TRUE(Fails(replies[2], kInvalid, {"keys holds 3"}));
  EXPECT_TRUE(Fails(replies[3], kInvalid, {absl::StrCat(kMost)}));
}

}  // namespace
}  // namespace vecreduce::test::by_key::reduce_by_key_test
