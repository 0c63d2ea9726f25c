#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

// In loops over many shapes the first failure ends the test: hundreds would hide it.

namespace vecreduce::test::reduce_test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kInt64Min = std::numeric_limits<int64_t>::min();
constexpr int64_t kInt64Max = std::numeric_limits<int64_t>::max();

v1::ReduceRequest RandomReduce(v1::Op op, DType dtype, const Shape& shape,
                               const v1::Along& along = {}) {
  return ReduceOf(ValuesFor(op, dtype, shape, ElementsOf(shape)), op, along);
}

v1::ReduceRequest RaggedReduce(v1::Op op, DType dtype, const std::vector<int64_t>& lengths) {
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  return RandomReduce(op, dtype, {total}, AlongLengths(lengths));
}

TEST(ReduceTest, SumsTheLastAxisByDefault) {
  v1::ReduceRequest request;
  *request.mutable_input() = Floats({1, 2, 3, 4, 5, 6}, {2, 3});
  const v1::Tensor values = Reduced(request);
  EXPECT_EQ(Describe(values), "FLOAT32 [2]");
  EXPECT_EQ(values.floats_size(), 2);
  EXPECT_TRUE(Near(values, {6, 15}));
}

TEST(ReduceTest, EachOpOfAKnownVector) {
  const v1::Tensor input = Floats({2, 0, -4, 10});
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_SUM)), {8}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_MEAN)), {2}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_MIN)), {-4}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_MAX)), {10}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Floats({2, -4, 10}), v1::OP_PRODUCT)), {-80}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_COUNT_NONZERO)), {3}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(input, v1::OP_VARIANCE)), {26}));
}

TEST(ReduceTest, EmptyVectorsGiveTheIdentity) {
  const v1::Tensor floats = Raw(DType::kFloat32, {2, 0}, {});
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_SUM)), {0, 0}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_PRODUCT)), {1, 1}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_COUNT_NONZERO)), {0, 0}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_MEAN)), {kNan, kNan}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_VARIANCE)), {kNan, kNan}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_MIN)), {kInfinity, kInfinity}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(floats, v1::OP_MAX)), {-kInfinity, -kInfinity}));
  const v1::Tensor bytes = Raw(DType::kUint8, {0}, {});
  EXPECT_EQ(ToInts(Reduced(ReduceOf(bytes, v1::OP_MIN))), std::vector{kInt64Max});
  EXPECT_EQ(ToInts(Reduced(ReduceOf(bytes, v1::OP_MAX))), std::vector{kInt64Min});
}

TEST(ReduceTest, EmptyShapesAlongEveryAxis) {
  for (const Shape& shape : {Shape{0}, {0, 5}, {5, 0}, {0, 0}, {3, 0, 4}, {2, 3, 0}}) {
    for (const v1::Op op : kEveryOp) {
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        ASSERT_TRUE(AnswersRight(RandomReduce(op, DType::kFloat32, shape, AlongAxis(axis))));
      }
      ASSERT_TRUE(AnswersRight(RandomReduce(op, DType::kFloat32, shape, AlongAll())));
    }
  }
  EXPECT_TRUE(AnswersRight(RaggedReduce(v1::OP_SUM, DType::kFloat32, {})));
  EXPECT_TRUE(AnswersRight(RaggedReduce(v1::OP_MAX, DType::kFloat32, {0, 0, 0})));
}

TEST(ReduceTest, IntegersAreExact) {
  const auto reduce = [](const std::vector<int64_t>& values, v1::Op op) {
    return ToInts(Reduced(ReduceOf(Ints(values), op))).at(0);
  };
  constexpr int64_t kBig = (int64_t{1} << 60) + 1;
  EXPECT_EQ(reduce({kBig, 2, -kBig + 4}, v1::OP_SUM), 6);
  EXPECT_EQ(reduce({kBig, -7}, v1::OP_PRODUCT), -7 * kBig);
  EXPECT_EQ(reduce({kBig, kBig + 1, kBig - 1}, v1::OP_MAX), kBig + 1);
  EXPECT_EQ(reduce({kBig, kBig + 1, kBig - 1}, v1::OP_MIN), kBig - 1);
  EXPECT_TRUE(Near(Reduced(ReduceOf(Ints({kInt64Max, kInt64Max}), v1::OP_MEAN)), {0x1p63}));
  const v1::Tensor narrow = RawInts(DType::kInt32, {2}, {2'000'000'000, 2'000'000'000});
  EXPECT_TRUE(Near(Reduced(ReduceOf(narrow)), {4e9}));
}

TEST(ReduceTest, DdofLowersTheDivisor) {
  v1::ReduceRequest request = ReduceOf(Floats({1, 3, 8}), v1::OP_VARIANCE);
  for (const auto& [ddof, expected] :
       {std::pair{1, 13.0}, {2, 26.0}, {3, kNan}, {4, kNan}, {-1, 6.5}}) {
    request.set_ddof(ddof);
    EXPECT_TRUE(Near(Reduced(request), {expected}, 1e-6)) << "ddof " << ddof;
  }
  request.set_op(v1::OP_MEAN);
  EXPECT_TRUE(Fails(TestServer::Shared().Call(request), absl::StatusCode::kInvalidArgument,
                    {"ddof is -1", "OP_VARIANCE"}));
}

TEST(ReduceTest, WeightedStatistics) {
  const auto reduce = [](v1::Op op, const std::vector<float>& weights, int ddof = 0) {
    v1::ReduceRequest request = Weighted(ReduceOf(Floats({1, 5}), op), Floats(weights));
    request.set_ddof(ddof);
    return Reduced(request);
  };
  EXPECT_TRUE(Near(reduce(v1::OP_MEAN, {3, 1}), {2}));
  EXPECT_TRUE(Near(reduce(v1::OP_VARIANCE, {3, 1}), {3}));
  EXPECT_TRUE(Near(reduce(v1::OP_VARIANCE, {3, 1}, 1), {4}));
  EXPECT_TRUE(Near(reduce(v1::OP_MAX, {3, -1}), {3}));
  EXPECT_TRUE(Near(reduce(v1::OP_COUNT_NONZERO, {0, 1}), {1}));
  EXPECT_TRUE(Near(reduce(v1::OP_MEAN, {1, -1}), {kNan}));
  EXPECT_TRUE(Near(reduce(v1::OP_MEAN, {1, -2}), {kNan}));
  EXPECT_TRUE(Near(reduce(v1::OP_VARIANCE, {0.5, 0.5}, 1), {kNan}));
}

TEST(ReduceTest, NanAndInfinityAtAnyPlace) {
  for (const DType dtype : kFloatDTypes) {
    for (const int64_t length : {1, 7, 300, 20'000}) {
      for (const v1::Op op : kEveryOp) {
        // Rows: NaN first, amid and last; each infinity; both; all NaN; nothing special.
        std::vector<double> values = ToDoubles(ValuesFor(op, dtype, {8, length}, 1));
        values[0] = values[length + length / 2] = values[3 * length - 1] = kNan;
        values[3 * length + length / 3] = values[5 * length] = kInfinity;
        values[4 * length + length / 3] = values[6 * length - 1] = -kInfinity;
        std::fill_n(values.begin() + 6 * length, length, kNan);
        v1::ReduceRequest request = ReduceOf(Raw(dtype, {8, length}, values), op);
        if (length == 300) *request.mutable_input() = AsColumnMajor(request.input());
        ASSERT_TRUE(AnswersRight(request));
        request.set_skip_nan(true);
        ASSERT_TRUE(AnswersRight(request));
      }
    }
  }
}

TEST(ReduceTest, SkipNanAlsoSkipsNanWeights) {
  for (const v1::Op op : kEveryOp) {
    v1::ReduceRequest request =
        Weighted(ReduceOf(Doubles({1, kNan, 4, 9}), op), Doubles({2, 100, kNan, 1}));
    request.set_skip_nan(true);
    EXPECT_TRUE(AnswersRight(request));
  }
}

TEST(ReduceTest, VarianceFarFromTheOrigin) {
  for (const int64_t length : {2, 25, 769, 50'000}) {
    for (const auto& [dtype, mean] :
         {std::pair{DType::kFloat32, 1e3}, {DType::kFloat32, -1e6}, {DType::kFloat64, 1e12}}) {
      const v1::Tensor input = Random(dtype, {3, length}, 2, mean);
      EXPECT_TRUE(AnswersRight(ReduceOf(input, v1::OP_VARIANCE))) << "around " << mean;
      EXPECT_TRUE(AnswersRight(ReduceOf(AsColumnMajor(input), v1::OP_VARIANCE)));
    }
  }
}

TEST(ReduceTest, VarianceOfEqualValuesIsNeverNegative) {
  for (const int64_t length : {3, 769, 50'000}) {
    const v1::Tensor input = Raw(DType::kFloat32, {length}, std::vector(length, 98765.4321));
    const double variance = ToDoubles(Reduced(ReduceOf(input, v1::OP_VARIANCE))).at(0);
    EXPECT_GE(variance, 0) << length;
    EXPECT_LT(variance, 1e-9) << length;
  }
}

TEST(ReduceTest, EveryAxisOfManyDimensions) {
  for (const Shape& shape : {Shape{3, 4, 5}, {2, 700, 3}, {1, 6, 1}, {2, 1, 3, 2, 2, 1, 3, 2}}) {
    const v1::Tensor input = Random(DType::kFloat32, shape, 3);
    const auto rank = static_cast<int>(shape.size());
    for (const v1::Tensor& form : {input, AsColumnMajor(input)}) {
      for (int axis = -rank; axis < rank; ++axis) {
        ASSERT_TRUE(AnswersRight(ReduceOf(form, v1::OP_SUM, AlongAxis(axis))));
      }
      ASSERT_TRUE(AnswersRight(ReduceOf(form, v1::OP_VARIANCE, AlongAll())));
    }
  }
}

TEST(ReduceTest, RefusesBadAlongAndWeights) {
  const auto refused = [](const v1::ReduceRequest& request, const std::vector<std::string>& words) {
    return Fails(TestServer::Shared().Call(request), absl::StatusCode::kInvalidArgument, words);
  };
  const v1::Tensor matrix = Floats({1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_TRUE(refused(ReduceOf(matrix, v1::OP_SUM, AlongAxis(2)), {"along.axis is 2", "-2 to 1"}));
  EXPECT_TRUE(refused(ReduceOf(matrix, v1::OP_SUM, AlongAxis(-3)), {"along.axis is -3"}));
  v1::Along not_all;
  not_all.set_all(false);
  EXPECT_TRUE(refused(ReduceOf(matrix, v1::OP_SUM, not_all), {"along.all is false"}));
  EXPECT_TRUE(refused(ReduceOf(matrix, v1::OP_SUM, AlongLengths({6})), {"[2, 3]", "offsets"}));
  EXPECT_TRUE(refused(Weighted(ReduceOf(matrix), Floats({1, 2})), {"weights", "[2]", "[3]"}));
  EXPECT_TRUE(refused(Weighted(ReduceOf(matrix), Floats({1, 2, 3}, {3, 1})), {"weights"}));
  EXPECT_TRUE(
      refused(Weighted(ReduceOf(matrix, v1::OP_SUM, AlongAll()), Floats({1, 2, 3, 4, 5, 6})),
              {"weights", "[6]", "[2, 3]"}));
  EXPECT_TRUE(refused(Weighted(ReduceOf(matrix), Doubles({1, 1e300, 3})),
                      {"element 1 of weights", "1e+300", "FLOAT32"}));
  EXPECT_TRUE(refused({}, {"input is missing"}));
}

class ReduceDTypeTest : public testing::TestWithParam<DType> {};

TEST_P(ReduceDTypeTest, EveryOp) {
  for (const v1::Op op : kEveryOp) {
    for (const int64_t length : {0, 1, 4, 25, 400, 769, 20'001}) {
      ASSERT_TRUE(AnswersRight(RandomReduce(op, GetParam(), {5, length})));
      ASSERT_TRUE(AnswersRight(RandomReduce(op, GetParam(), {length, 5}, AlongAxis(0))));
    }
  }
}

TEST_P(ReduceDTypeTest, BoundaryLengths) {
  for (const int64_t length : BoundaryLengths()) {
    const v1::Tensor input = Random(GetParam(), {3, length}, length);
    ASSERT_TRUE(AnswersRight(ReduceOf(input, v1::OP_SUM)));
    ASSERT_TRUE(AnswersRight(ReduceOf(input, v1::OP_VARIANCE)));
  }
}

TEST_P(ReduceDTypeTest, Ragged) {
  for (const v1::Op op : kEveryOp) {
    ASSERT_TRUE(AnswersRight(RaggedReduce(op, GetParam(), RaggedLengths(2'000, 40'000, op))));
  }
  EXPECT_TRUE(AnswersRight(RaggedReduce(v1::OP_SUM, GetParam(), BoundaryLengths())));
}

TEST_P(ReduceDTypeTest, WeightsOfEveryDType) {
  for (const DType weights : kAllDTypes) {
    for (const v1::Op op : kEveryOp) {
      ASSERT_TRUE(AnswersRight(
          Weighted(RandomReduce(op, GetParam(), {3, 11}), WeightsFor(op, weights, {11}, 4))));
    }
  }
}

TEST_P(ReduceDTypeTest, WeightsOfEveryShape) {
  const DType dtype = GetParam();
  for (const v1::Op op : {v1::OP_SUM, v1::OP_MIN, v1::OP_VARIANCE}) {
    for (const Shape& shape : {Shape{300, 25}, {3, 15'001}, {4, 37, 6}}) {
      const v1::Tensor like_input = WeightsFor(op, dtype, shape, 5);
      for (const int axis : {0, 1}) {
        const v1::ReduceRequest request = RandomReduce(op, dtype, shape, AlongAxis(axis));
        ASSERT_TRUE(AnswersRight(Weighted(request, like_input)));
        ASSERT_TRUE(AnswersRight(Weighted(request, WeightsFor(op, dtype, {shape[axis]}, 6))));
      }
      ASSERT_TRUE(AnswersRight(Weighted(RandomReduce(op, dtype, shape, AlongAll()), like_input)));
    }
    const v1::ReduceRequest ragged = RaggedReduce(op, dtype, RaggedLengths(500, 30'000, 7));
    ASSERT_TRUE(AnswersRight(Weighted(ragged, WeightsFor(op, dtype, ShapeOf(ragged.input()), 8))));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, ReduceDTypeTest, testing::ValuesIn(kAllDTypes),
                         [](const auto& info) { return NameOf(info.param); });

TEST(ReduceShapeTest, InputAndWeightsInDifferentOrders) {
  const v1::Tensor input = Random(DType::kFloat32, {37, 70}, 9);
  const v1::Tensor weights = WeightsFor(v1::OP_SUM, DType::kFloat64, {37, 70}, 10);
  for (const v1::Along& along : {AlongAxis(0), AlongAxis(1), AlongAll()}) {
    for (const v1::Tensor& form : {input, AsColumnMajor(input)}) {
      EXPECT_TRUE(AnswersRight(Weighted(ReduceOf(form, v1::OP_SUM, along), weights)));
      EXPECT_TRUE(
          AnswersRight(Weighted(ReduceOf(form, v1::OP_SUM, along), AsColumnMajor(weights))));
    }
  }
  const v1::ReduceRequest by_column = ReduceOf(AsColumnMajor(input), v1::OP_MEAN, AlongAxis(0));
  EXPECT_TRUE(AnswersRight(Weighted(by_column, WeightsFor(v1::OP_MEAN, DType::kInt8, {37}, 11))));
}

TEST(ReduceShapeTest, ColumnsOfBoundaryLengths) {
  for (const int64_t length : BoundaryLengths()) {
    const int64_t width = length < 2'500 ? 33 : 3;
    ASSERT_TRUE(
        AnswersRight(RandomReduce(v1::OP_SUM, DType::kFloat32, {length, width}, AlongAxis(0))));
    ASSERT_TRUE(
        AnswersRight(RandomReduce(v1::OP_VARIANCE, DType::kFloat64, {length, 2}, AlongAxis(0))));
  }
}

TEST(ReduceShapeTest, RowsThatFillSeveralTiles) {
  for (const int64_t length : {1, 2, 3, 4, 16, 17, 25, 33, 34, 48, 128, 400, 769, 4'096}) {
    const Shape shape = {50'000 / length, length};
    ASSERT_TRUE(AnswersRight(RandomReduce(v1::OP_SUM, DType::kFloat32, shape)));
    ASSERT_TRUE(AnswersRight(RandomReduce(v1::OP_MAX, DType::kFloat16, shape)));
    ASSERT_TRUE(AnswersRight(RandomReduce(v1::OP_MEAN, DType::kUint8, shape)));
  }
}

TEST(ReduceShapeTest, MoreThan65535Vectors) {
  EXPECT_TRUE(AnswersRight(RandomReduce(v1::OP_SUM, DType::kFloat32, {70'001, 3})));
  EXPECT_TRUE(AnswersRight(RandomReduce(v1::OP_MIN, DType::kInt32, {3, 70'001}, AlongAxis(0))));
  EXPECT_TRUE(
      AnswersRight(RandomReduce(v1::OP_MAX, DType::kFloat32, {70'001, 2, 2}, AlongAxis(1))));
  EXPECT_TRUE(AnswersRight(RandomReduce(v1::OP_PRODUCT, DType::kFloat32, {70'001, 0})));
  std::vector<int64_t> mostly_empty(70'001);
  mostly_empty[3] = mostly_empty[69'000] = 5;
  EXPECT_TRUE(AnswersRight(RaggedReduce(v1::OP_MAX, DType::kFloat32, mostly_empty)));
}

TEST(ReduceShapeTest, LargeRagged) {
  EXPECT_TRUE(AnswersRight(
      RaggedReduce(v1::OP_SUM, DType::kFloat32, RaggedLengths(70'001, 1'000'003, 12))));
}

// Positive terms, whose rounding errors do not cancel.
TEST(ReduceShapeTest, LargeSumsKeepTheirAccuracy) {
  constexpr int64_t kLength = 4'000'037;
  EXPECT_TRUE(AnswersRight(ReduceOf(Raw(DType::kFloat32, {kLength}, std::vector(kLength, 0.1)))));
  EXPECT_TRUE(AnswersRight(ReduceOf(Random(DType::kFloat64, {kLength}, 13, 100), v1::OP_MEAN)));
  EXPECT_TRUE(AnswersRight(ReduceOf(Random(DType::kFloat32, {kLength}, 14, 1e4), v1::OP_VARIANCE)));
}

TEST(ReduceShapeTest, LargeNarrowColumns) {
  const v1::Tensor input = Random(DType::kFloat32, {1'000'003, 3}, 15, 100);
  EXPECT_TRUE(AnswersRight(ReduceOf(input, v1::OP_SUM, AlongAxis(0))));
  EXPECT_TRUE(AnswersRight(ReduceOf(input, v1::OP_VARIANCE, AlongAxis(0))));
}

constexpr int64_t kSides[] = {1, 2, 7, 42, 666, 2'048};

class ReduceLargeMatrixTest : public testing::TestWithParam<int64_t> {};

TEST_P(ReduceLargeMatrixTest, EitherAxisInEitherOrder) {
  for (const int64_t columns : kSides) {
    v1::Tensor input = Random(DType::kFloat32, {GetParam(), columns}, columns, 1);
    for (const bool column_major : {false, true}) {
      input.set_column_major(column_major);
      for (const v1::Along& along : {AlongAxis(0), AlongAxis(1), AlongAll()}) {
        ASSERT_TRUE(AnswersRight(ReduceOf(input, v1::OP_SUM, along)));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Rows, ReduceLargeMatrixTest, testing::ValuesIn(kSides),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace vecreduce::test::reduce_test
