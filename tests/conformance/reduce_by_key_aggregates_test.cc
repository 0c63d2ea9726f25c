// Lists of operators, order statistics, key columns and `take`.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "tests/support/grouping.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::by_key::reduce_by_key_aggregates_test {
namespace {

using ::testing::ElementsAre;

constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST(AggregatesTest, OneCallGivesEveryOperator) {
  std::vector<Request> requests;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
    for (const Shape& shape : {Shape{0}, Shape{90}, Shape{70, 4}, Shape{9, 0}, Shape{20, 261}}) {
      for (const Request& request : EachGrouping(Random(dtype, shape, 1), 6)) {
        requests.push_back(With(EveryOp(), request));
        requests.back().set_ddof(1);
      }
    }
  }
  CheckTogether(requests);
}

TEST(AggregatesTest, KnownAnswers) {
  Request request = With({v1::OP_ARGMAX, v1::OP_MEDIAN, v1::OP_QUANTILE, v1::OP_STD},
                         ByKeys(Ints({5, 1, 9, 3, 9, 1}), {2, 0, 2, 0, 2, 2}));
  request.set_num_groups(3);
  const auto reply = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(reply));
  const double nan = std::nan("");
  EXPECT_THAT(ToInts(reply->aggregates().at("argmax")), ElementsAre(3, -1, 2));
  EXPECT_TRUE(Near(reply->aggregates().at("median"), {2, nan, 7}));
  EXPECT_TRUE(Near(reply->aggregates().at("quantile"),
                   {2.8, 1, 3, 1.5, nan, nan, nan, nan, 9, 1, 9, 4}, 1e-15));
  EXPECT_TRUE(Near(reply->aggregates().at("std"), {1, nan, std::sqrt(11.0)}));
}

TEST(AggregatesTest, QuantilesOfHugeAndInfiniteElements) {
  const v1::Tensor values = Doubles({1.5e308, 1.7e308, -1.6e308, 1.6e308, 1, kInfinity});
  const auto reply =
      TestServer::Shared().Call(With({v1::OP_MEDIAN, v1::OP_QUANTILE}, BySize(values, 2)));
  ASSERT_TRUE(IsOk(reply));
  EXPECT_TRUE(Near(reply->aggregates().at("median"), {1.6e308, 0, kInfinity}, 1e-15));
  EXPECT_TRUE(Near(reply->aggregates().at("quantile"),
                   {1.68e308, 1.5e308, 1.7e308, 1.55e308, 1.28e308, -1.6e308, 1.6e308, -0.8e308,
                    kInfinity, 1, kInfinity, kInfinity},
                   1e-15));
}

TEST(AggregatesTest, IntegersThatADoubleCannotHold) {
  constexpr int64_t kBig = int64_t{1} << 53;
  const v1::Tensor values = Ints({-kBig, kBig + 1, kLeast, kMost, 100 * kBig, 100 * kBig + 1});
  const auto medians =
      TestServer::Shared().Call(With({v1::OP_MEDIAN, v1::OP_COUNT}, BySize(values, 2)));
  ASSERT_TRUE(IsOk(medians));
  EXPECT_TRUE(Near(medians->aggregates().at("median"), {0.5, -0.5, 100 * 0x1p53}));

  Request request = With({v1::OP_VARIANCE, v1::OP_STD, v1::OP_COUNT},
                         ByKeys(Ints({100 * kBig, 7, 100 * kBig + 4, 7}), {0, 1, 0, 1}));
  *request.mutable_weights() = Doubles({1, 1, 3, 1});
  const auto spreads = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(spreads));
  EXPECT_TRUE(Near(spreads->aggregates().at("variance"), {3, 0}, 1e-12));
  EXPECT_TRUE(Near(spreads->aggregates().at("std"), {std::sqrt(3.0), 0}, 1e-12));
}

TEST(AggregatesTest, OrderStatisticsOfUnequalGroups) {
  for (const DType dtype : {DType::kFloat16, DType::kInt64}) {
    Check(With({v1::OP_MEDIAN, v1::OP_ARGMIN},
               ByOffsets(Random(dtype, {20'000, 2}, 1), {0, 1, 1, 19'000, 19'002, 20'000})));
  }
}

TEST(AggregatesTest, LargeOnesAreSentAndStoredUnderTheirNames) {
  const v1::Tensor values = Random(DType::kFloat64, {40'000}, 1);
  Request request = With({v1::OP_SUM, v1::OP_MAX, v1::OP_SUM}, BySize(values, 1));
  (*request.mutable_output()->mutable_store())["max"] = "aggregates.max";
  const auto reply = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(reply));
  ASSERT_EQ(reply->aggregates().size(), 2);
  EXPECT_TRUE(SameBits(reply->aggregates().at("sum"), values));
  const auto stored = TestServer::Shared().Call(BySize(reply->aggregates().at("max"), 1));
  ASSERT_TRUE(IsOk(stored));
  EXPECT_TRUE(SameBits(stored->values(), values));
}

// Columns too wide to be joined as they are go through their ranks: the first, a later one, or all.
TEST(KeyColumnsTest, ColumnsOfAnyRange) {
  const auto column = [](const std::vector<int64_t>& choices, uint64_t seed) {
    std::vector<int64_t> keys = RandomInts(300, 0, std::ssize(choices), seed);
    for (int64_t& key : keys) key = choices[key];
    return keys;
  };
  const auto narrow = [&](uint64_t seed) { return column({-2, 0, 1}, seed); };
  const auto wide = [&](uint64_t seed) { return column({0, 5, int64_t{1} << 40}, seed); };
  const auto widest = [&](uint64_t seed) { return column({kLeast, -1, kMost}, seed); };
  const v1::Tensor values = Random(DType::kFloat32, {300}, 1);
  std::vector<Request> requests = {
      ByColumns(values, {widest(1)}),
      ByColumns(values, {widest(1), column({kMost}, 2)}),
      ByColumns(values, {narrow(1), widest(2)}),
      ByColumns(values, {wide(1), narrow(2), wide(3), wide(4)}),
      ByColumns(values, {widest(1), widest(2), widest(3), widest(4), widest(5), widest(6),
                         widest(7), widest(8), widest(9)}),
      ByColumns(values, {narrow(1), narrow(2)})};
  *requests.back().mutable_key_columns(1) = RawInts(DType::kInt8, {300}, narrow(2));
  for (const Request& request : requests) Check(request);
  CheckTogether(requests);
}

TEST(TakeTest, RowsAreReadInPlaceWithTheSameAnswers) {
  TestServer& server = TestServer::Shared();
  const std::vector<int64_t> take = RandomInts(150, 0, 40, 2);
  for (const int64_t width : {1, 3, 384}) {
    const v1::Tensor table = Random(DType::kFloat16, {40, width}, 1);
    std::vector<int64_t> places;
    for (const int64_t row : take) {
      for (int64_t column = 0; column < width; ++column) places.push_back(row * width + column);
    }
    v1::Tensor view = Resident(table);
    *view.mutable_take() = Ints(take);
    const v1::Tensor taken = Raw(DType::kFloat16, {150, width}, Pick(ToDoubles(table), places));
    for (Request sent : EachGrouping(taken, 6)) {
      for (const bool weighted : {false, true}) {
        sent = With({v1::OP_MEAN, v1::OP_STD, weighted ? v1::OP_SUM : v1::OP_MEDIAN}, sent);
        if (weighted) *sent.mutable_weights() = Random(DType::kFloat32, {150}, 3, /*mean=*/8);
        Request request = sent;
        *request.mutable_values() = view;
        ExpectRight(sent, server.Call(request));
      }
    }
    if (width == 1) continue;
    const double sent_launches = LaunchesFor({BySize(taken, 25)});
    const double before = server.Metric("vecreduce_kernel_launches_total");
    ASSERT_TRUE(IsOk(server.Call(BySize(view, 25))));
    EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total") - before, sent_launches)
        << "no gather";

    *view.mutable_take() = Resident(Ints({0, 40}));
    EXPECT_TRUE(Fails(server.Call(BySize(view, 2)), absl::StatusCode::kInvalidArgument, {"40"}));
  }
}

TEST(AggregatesTest, RefusesBadRequests) {
  const auto refuses = [](const Request& request, const std::vector<std::string>& words,
                          absl::StatusCode code = absl::StatusCode::kInvalidArgument) {
    return Fails(TestServer::Shared().Call(request), code, words);
  };
  const v1::Tensor three = Floats({1, 2, 3});
  Request request = With({v1::OP_SUM, v1::OP_MEDIAN}, BySize(three, 2));
  request.set_op(v1::OP_MAX);
  EXPECT_TRUE(refuses(request, {"op and ops"}));
  request.clear_op();
  request.add_quantiles(1.5);
  EXPECT_TRUE(refuses(request, {"quantiles is set", "OP_QUANTILE"}));
  request.add_ops(v1::OP_QUANTILE);
  EXPECT_TRUE(refuses(request, {"quantiles holds 1.5"}));
  request.set_quantiles(0, std::nan(""));
  EXPECT_TRUE(refuses(request, {"quantiles holds nan"}));
  request.clear_quantiles();
  EXPECT_TRUE(refuses(request, {"needs quantiles"}));
  *request.mutable_weights() = three;
  EXPECT_TRUE(refuses(request, {"OP_MEDIAN", "weights"}));
  request.mutable_ops()->Add(99);
  EXPECT_TRUE(refuses(request, {"ops has the value 99"}, absl::StatusCode::kUnimplemented));

  EXPECT_TRUE(refuses(ByColumns(three, {{1, 2, 3}, {1, 2}}), {"key_columns[1] has 2"}));
  EXPECT_TRUE(refuses(ByColumns(three, Positions(33, {1, 2, 3})), {"33", "32"}));
  request = ByColumns(three, {{1, 2, 3}});
  request.set_num_groups(4);
  EXPECT_TRUE(refuses(request, {"num_groups"}));
  request.set_group_size(1);
  EXPECT_TRUE(refuses(request, {"key_columns", "only one"}));
}

}  // namespace
}  // namespace vecreduce::test::by_key::reduce_by_key_aggregates_test
