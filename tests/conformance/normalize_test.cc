#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

// In loops over many shapes the first failure ends the test: hundreds would hide it.

namespace vecreduce::test::normalize_test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

v1::NormalizeRequest RandomNormalize(v1::Norm norm, DType dtype, const Shape& shape,
                                     const v1::Along& along = {}) {
  return NormalizeOf(Random(dtype, shape, ElementsOf(shape)), norm, along);
}

v1::NormalizeRequest RaggedNormalize(v1::Norm norm, DType dtype,
                                     const std::vector<int64_t>& lengths) {
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  return RandomNormalize(norm, dtype, {total}, AlongLengths(lengths));
}

// One random row for each scale.
v1::Tensor ScaledRows(DType dtype, int64_t length, const std::vector<double>& scales) {
  const Shape shape = {std::ssize(scales), length};
  std::vector<double> values = ToDoubles(Random(DType::kFloat64, shape, length));
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / length];
  return Raw(dtype, shape, values);
}

TEST(NormalizeTest, ScalesRowsToUnitL2ByDefault) {
  v1::NormalizeRequest request;
  *request.mutable_input() = Floats({3, 4, 0, 0, 0, -2}, {3, 2});
  const v1::NormalizeResponse reply = Normalized(request);
  EXPECT_EQ(Describe(reply.normalized()), "FLOAT32 [3, 2]");
  EXPECT_TRUE(Near(reply.normalized(), {0.6, 0.8, 0, 0, 0, -1}, 2e-7));
  EXPECT_EQ(Describe(reply.norms()), "FLOAT32 [3]");
  EXPECT_TRUE(Near(reply.norms(), {5, 0, 2}));
}

TEST(NormalizeTest, OtherNormsOfAKnownVector) {
  const v1::NormalizeResponse l1 = Normalized(NormalizeOf(Floats({1, -4, 3}), v1::NORM_L1));
  EXPECT_TRUE(Near(l1.normalized(), {0.125, -0.5, 0.375}));
  EXPECT_TRUE(Near(l1.norms(), {8}));
  const v1::NormalizeResponse max = Normalized(NormalizeOf(Floats({1, -4, 3}), v1::NORM_MAX));
  EXPECT_TRUE(Near(max.normalized(), {0.25, -1, 0.75}));
  EXPECT_TRUE(Near(max.norms(), {4}));
}

TEST(NormalizeTest, WeightsAreMultipliedInFirst) {
  const v1::NormalizeResponse reply =
      Normalized(Weighted(NormalizeOf(Ints({1, 8, 0, 2}, {2, 2})), Doubles({3, 0.5})));
  EXPECT_TRUE(Near(reply.normalized(), {0.6, 0.8, 0, 1}, 2e-7));
  EXPECT_TRUE(Near(reply.norms(), {5, 1}));
}

TEST(NormalizeTest, EmptyShapes) {
  for (const Shape& shape : {Shape{0}, {0, 5}, {5, 0}, {0, 0}, {3, 0, 4}}) {
    for (const v1::Along& along : {AlongAxis(0), AlongAxis(-1), AlongAll()}) {
      EXPECT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat32, shape, along)));
    }
  }
  EXPECT_TRUE(AnswersRight(RaggedNormalize(v1::NORM_MAX, DType::kFloat32, {})));
  EXPECT_TRUE(AnswersRight(RaggedNormalize(v1::NORM_MAX, DType::kFloat32, {0, 0})));
}

TEST(NormalizeTest, TinyAndHugeElements) {
  const std::vector<double> single = {1e-30, 1, 1e38, 0, 1e-19, 1e19, 1e-23, 1e-42};
  const std::vector<double> wide = {1e-300, 1, 1e300, 0, 1e-154, 1e154, 5e307, 1e-320};
  for (const int64_t length : {1, 3, 25, 769, 30'001}) {
    for (const v1::Tensor& input :
         {ScaledRows(DType::kFloat32, length, single), ScaledRows(DType::kBFloat16, length, single),
          ScaledRows(DType::kFloat64, length, wide),
          ScaledRows(DType::kFloat16, length, {2e4, 1e-7, 0, 1})}) {
      for (const v1::Norm norm : kEveryNorm) ASSERT_TRUE(AnswersRight(NormalizeOf(input, norm)));
      v1::Tensor columns = AsColumnMajor(input);
      columns.set_column_major(false);
      columns.mutable_shape()->SwapElements(0, 1);
      ASSERT_TRUE(AnswersRight(NormalizeOf(columns, v1::NORM_L2, AlongAxis(0))));
    }
  }
}

TEST(NormalizeTest, PartsOfOneVectorAtDifferentScales) {
  for (const int64_t part : {2, 200, 20'000}) {
    for (const v1::Norm norm : kEveryNorm) {
      const v1::Tensor huge_amid = ScaledRows(DType::kFloat32, part, {1, 1e30, 1e-30, 1e29});
      ASSERT_TRUE(AnswersRight(NormalizeOf(huge_amid, norm, AlongAll())));
      const v1::Tensor tiny_last = ScaledRows(DType::kFloat32, part, {0, 0, 1e-32, 1e-30});
      ASSERT_TRUE(AnswersRight(NormalizeOf(tiny_last, norm, AlongAll())));
    }
  }
}

TEST(NormalizeTest, ANormTooLargeIsInfinityAndItsVectorStillRight) {
  const v1::NormalizeResponse reply = Normalized(NormalizeOf(Floats({3e38, -3e38, 3e38, 3e38})));
  EXPECT_TRUE(Near(reply.norms(), {kInfinity}));
  EXPECT_TRUE(Near(reply.normalized(), {0.5, -0.5, 0.5, 0.5}, 2e-7));
}

TEST(NormalizeTest, NanAndInfinityStayInTheirVector) {
  for (const DType dtype : kFloatDTypes) {
    for (const int64_t length : {2, 300, 20'000}) {
      // Rows: NaN first; NaN last; an infinity; an infinity and NaN; nothing special.
      std::vector<double> values = ToDoubles(Random(dtype, {5, length}, 1));
      values[0] = values[2 * length - 1] = values[4 * length - 1] = kNan;
      values[2 * length + length / 2] = values[3 * length] = -kInfinity;
      for (const v1::Norm norm : kEveryNorm) {
        ASSERT_TRUE(AnswersRight(NormalizeOf(Raw(dtype, {5, length}, values), norm)));
      }
    }
  }
}

TEST(NormalizeTest, EveryAxisInEitherOrder) {
  for (const Shape& shape : {Shape{70, 45}, {3, 4, 5}, {2, 700, 3}, {2, 1, 3, 2, 2, 1, 3, 2}}) {
    const v1::Tensor input = Random(DType::kFloat32, shape, 2);
    for (const v1::Tensor& form : {input, AsColumnMajor(input)}) {
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        v1::NormalizeRequest request = NormalizeOf(form, v1::NORM_L2, AlongAxis(axis));
        ASSERT_TRUE(AnswersRight(request));
        request.set_norms_only(true);
        ASSERT_TRUE(AnswersRight(request));
      }
      ASSERT_TRUE(AnswersRight(NormalizeOf(form, v1::NORM_L1, AlongAll())));
    }
  }
}

class NormalizeDTypeTest : public testing::TestWithParam<DType> {};

TEST_P(NormalizeDTypeTest, EveryNorm) {
  for (const v1::Norm norm : kEveryNorm) {
    for (const int64_t length : {0, 1, 4, 25, 400, 769, 20'001}) {
      for (const bool norms_only : {false, true}) {
        for (v1::NormalizeRequest request :
             {RandomNormalize(norm, GetParam(), {5, length}),
              RandomNormalize(norm, GetParam(), {length, 5}, AlongAxis(0))}) {
          request.set_norms_only(norms_only);
          ASSERT_TRUE(AnswersRight(request));
        }
      }
    }
  }
}

TEST_P(NormalizeDTypeTest, BoundaryLengths) {
  for (const int64_t length : BoundaryLengths()) {
    ASSERT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, GetParam(), {3, length})));
  }
}

TEST_P(NormalizeDTypeTest, Ragged) {
  for (const v1::Norm norm : kEveryNorm) {
    ASSERT_TRUE(
        AnswersRight(RaggedNormalize(norm, GetParam(), RaggedLengths(2'000, 40'000, norm))));
  }
  EXPECT_TRUE(AnswersRight(RaggedNormalize(v1::NORM_L2, GetParam(), BoundaryLengths())));
}

TEST_P(NormalizeDTypeTest, Weights) {
  const DType dtype = GetParam();
  for (const Shape& shape : {Shape{300, 25}, {3, 15'001}, {4, 37, 6}}) {
    for (const int axis : {0, 1}) {
      const auto request = RandomNormalize(v1::NORM_L2, dtype, shape, AlongAxis(axis));
      ASSERT_TRUE(AnswersRight(Weighted(request, Random(dtype, shape, 3))));
      ASSERT_TRUE(AnswersRight(Weighted(request, Random(DType::kFloat64, {shape[axis]}, 4))));
    }
  }
  const auto ragged = RaggedNormalize(v1::NORM_L1, dtype, RaggedLengths(500, 30'000, 5));
  EXPECT_TRUE(AnswersRight(Weighted(ragged, Random(dtype, ShapeOf(ragged.input()), 6))));
}

INSTANTIATE_TEST_SUITE_P(Each, NormalizeDTypeTest, testing::ValuesIn(kAllDTypes),
                         [](const auto& info) { return NameOf(info.param); });

TEST(NormalizeShapeTest, ColumnsOfBoundaryLengths) {
  for (const int64_t length : BoundaryLengths()) {
    const Shape shape = {length, length < 2'500 ? 33 : 3};
    ASSERT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat32, shape, AlongAxis(0))));
  }
}

TEST(NormalizeShapeTest, RowsThatFillSeveralTiles) {
  for (const int64_t length : {1, 2, 3, 4, 16, 17, 25, 33, 34, 48, 128, 400, 769, 4'096}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kFloat64}) {
      ASSERT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, dtype, {50'000 / length, length})));
    }
  }
}

TEST(NormalizeShapeTest, MoreThan65535Vectors) {
  EXPECT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat32, {70'001, 5})));
  EXPECT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat64, {70'001, 3})));
  EXPECT_TRUE(
      AnswersRight(RandomNormalize(v1::NORM_L1, DType::kFloat32, {3, 70'001}, AlongAxis(0))));
}

TEST(NormalizeShapeTest, LargeRagged) {
  EXPECT_TRUE(AnswersRight(
      RaggedNormalize(v1::NORM_L2, DType::kFloat32, RaggedLengths(70'001, 1'000'003, 7))));
}

TEST(NormalizeShapeTest, LargeVectors) {
  EXPECT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat32, {4'000'037})));
  EXPECT_TRUE(AnswersRight(RandomNormalize(v1::NORM_L1, DType::kFloat64, {2, 1'000'003})));
  EXPECT_TRUE(
      AnswersRight(RandomNormalize(v1::NORM_L2, DType::kFloat32, {1'000'003, 2}, AlongAxis(0))));
}

}  // namespace
}  // namespace vecreduce::test::normalize_test
