// The ways to give a tensor and to get one back, which all calls share.
#include <google/protobuf/unknown_field_set.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

namespace vecreduce::test::tensor_forms_test {
namespace {

using Words = std::vector<std::string>;
using absl::StatusCode;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kHuge = int64_t{1} << 40;

template <typename Request>
testing::AssertionResult Refused(const Request& request, const Words& words,
                                 StatusCode code = StatusCode::kInvalidArgument) {
  return Fails(TestServer::Shared().Call(request), code, words);
}

v1::Tensor Typed(v1::Tensor tensor, DType dtype) {
  tensor.set_dtype(static_cast<v1::DataType>(dtype));
  return tensor;
}

v1::Tensor Viewed(v1::Tensor tensor, const Shape& shape, bool column_major = false) {
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_column_major(column_major);
  return tensor;
}

v1::Tensor Taking(v1::Tensor tensor, const v1::Tensor& rows) {
  *tensor.mutable_take() = rows;
  return tensor;
}

// What the server makes of a column of numbers: each row's maximum is its one element.
v1::Tensor AsSeen(const v1::Tensor& tensor, int64_t count) {
  return Reduced(ReduceOf(Viewed(tensor, {count, 1}), v1::OP_MAX));
}

// Two tensors that the server reads as the same array normalize to the same bits.
testing::AssertionResult ReadAlike(const v1::Tensor& tensor, const v1::Tensor& plain) {
  const v1::Tensor actual = Normalized(NormalizeOf(tensor)).normalized();
  if (ShapeOf(actual) != ShapeOf(plain)) {
    return testing::AssertionFailure() << Describe(actual) << " for " << Describe(plain);
  }
  return SameBits(actual, Normalized(NormalizeOf(plain)).normalized())
         << " for " << Describe(plain);
}

v1::Tensor RowsOf(const v1::Tensor& raw, const std::vector<int64_t>& rows) {
  const size_t row_bytes = raw.data().size() / raw.shape(0);
  v1::Tensor picked = raw;
  picked.set_shape(0, std::ssize(rows));
  picked.clear_data();
  for (const int64_t row : rows)
    picked.mutable_data()->append(raw.data(), row * row_bytes, row_bytes);
  return picked;
}

TEST(TensorFormTest, ListsDefaultToTheirOwnTypeAndOneDimension) {
  EXPECT_EQ(Describe(Reduced(ReduceOf(Floats({1, 2})))), "FLOAT32 [1]");
  EXPECT_EQ(Describe(Reduced(ReduceOf(Doubles({1, 2})))), "FLOAT64 [1]");
  EXPECT_EQ(Describe(Reduced(ReduceOf(Ints({1, 2})))), "INT64 [1]");
  EXPECT_EQ(Describe(Normalized(NormalizeOf(Raw(DType::kFloat16, {}, {1, 2, 3}))).normalized()),
            "FLOAT16 [3]");
  EXPECT_EQ(Describe(Normalized(NormalizeOf({})).normalized()), "FLOAT32 [0]");
}

TEST(TensorFormTest, EveryListConvertsToEveryDType) {
  for (const DType dtype : kAllDTypes) {
    for (const v1::Tensor& list : {Floats({0, 3, 127}), Doubles({0, 3, 127}), Ints({0, 3, 127})}) {
      EXPECT_TRUE(Near(AsSeen(Typed(list, dtype), 3), {0, 3, 127})) << NameOf(dtype);
    }
    const v1::Tensor columns = Viewed(Typed(Ints({1, 4, 2, 5, 3, 6}), dtype), {2, 3}, true);
    EXPECT_TRUE(Near(Reduced(ReduceOf(columns)), {6, 15})) << NameOf(dtype);
  }
}

TEST(TensorFormTest, ConversionsRoundOnceToNearest) {
  // Just above a tie, by less than a float can show.
  EXPECT_TRUE(
      Near(AsSeen(Typed(Doubles({1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-11, 65519, 1e-10, -kInfinity}),
                        DType::kFloat16),
                  5),
           {1 + 0x1p-10, 1, 65504, 0, -kInfinity}));
  EXPECT_TRUE(
      Near(AsSeen(Typed(Doubles({1 + 0x1p-8 + 0x1p-40}), DType::kBFloat16), 1), {1 + 0x1p-7}));
  EXPECT_TRUE(Near(AsSeen(Typed(Doubles({-0x1p63, -0.0}), DType::kInt64), 2), {-0x1p63, 0}));
  EXPECT_TRUE(Near(AsSeen(Typed(Ints({-128, 127}), DType::kInt8), 2), {-128, 127}));
}

TEST(TensorFormTest, RefusesValuesThatTheDTypeCannotHold) {
  const auto refused = [](const v1::Tensor& list, DType dtype, const std::string& value) {
    return Refused(ReduceOf(Typed(list, dtype)), {"element 1 of input is " + value, NameOf(dtype)});
  };
  EXPECT_TRUE(refused(Ints({255, 256}), DType::kUint8, "256"));
  EXPECT_TRUE(refused(Ints({0, -1}), DType::kUint8, "-1"));
  EXPECT_TRUE(refused(Ints({0, -129}), DType::kInt8, "-129"));
  EXPECT_TRUE(refused(Ints({0, 2'147'483'648}), DType::kInt32, "2147483648"));
  EXPECT_TRUE(refused(Ints({0, 65'520}), DType::kFloat16, "65520"));
  EXPECT_TRUE(refused(Floats({0, 1.5}), DType::kInt32, "1.5"));
  EXPECT_TRUE(refused(Floats({0, 0x1p31}), DType::kInt32, "2.1474836e+09"));
  EXPECT_TRUE(refused(Floats({0, 3.4e38}), DType::kBFloat16, "3.4e+38"));
  EXPECT_TRUE(refused(Doubles({0, 0x1p63}), DType::kInt64, "9.2"));
  EXPECT_TRUE(refused(Doubles({0, std::nan("")}), DType::kInt64, "nan"));
  EXPECT_TRUE(refused(Doubles({0, kInfinity}), DType::kInt8, "inf"));
  EXPECT_TRUE(refused(Doubles({0, -1e39}), DType::kFloat32, "-1e+39"));
}

TEST(TensorFormTest, RefusesMalformedTensors) {
  v1::Tensor two_forms = Floats({1});
  two_forms.add_ints(1);
  EXPECT_TRUE(Refused(ReduceOf(two_forms), {"input sets both floats and ints"}));
  v1::Tensor name_and_list = Resident(Floats({1}));
  name_and_list.add_doubles(1);
  EXPECT_TRUE(Refused(ReduceOf(name_and_list), {"doubles and name"}));
  v1::Tensor data;
  data.set_data("12345");
  EXPECT_TRUE(Refused(ReduceOf(data), {"input has data but no dtype"}));
  EXPECT_TRUE(Refused(ReduceOf(Typed(data, DType::kInt32)), {"5 bytes", "multiple of 4"}));
  EXPECT_TRUE(Refused(ReduceOf(Floats({1, 2, 3}, {2, 2})), {"[2, 2]", "4 elements", "are 3"}));
  EXPECT_TRUE(Refused(ReduceOf(Floats({}, {2})), {"[2]", "are 0"}));
  EXPECT_TRUE(Refused(ReduceOf(Floats({1}, {-1, -1})), {"[-1, -1]", "negative"}));
  EXPECT_TRUE(Refused(ReduceOf(Floats({1}, Shape(9, 1))), {"9 dimensions", "8"}));
  EXPECT_TRUE(Refused(ReduceOf(Taking(Floats({1}), Ints({0}))), {"input.take", "name"}));
  // The product of these wraps to 0.
  EXPECT_TRUE(Refused(ReduceOf(Floats({}, {kHuge, kHuge})), {"input", "multiply"}));
  EXPECT_TRUE(Refused(ReduceOf(Floats({}, {0, kHuge, kHuge})), {"input", "multiply"}));
}

// So much `data` arrives in many pieces, and is parsed on a worker.
TEST(TensorFormTest, LongDataReadsLikeAList) {
  for (const DType dtype : {DType::kFloat32, DType::kInt32}) {
    const v1::Tensor raw = Random(dtype, {301, 333}, 1);
    EXPECT_TRUE(ReadAlike(raw, AsList(raw)));
    EXPECT_TRUE(ReadAlike(AsColumnMajor(raw), AsList(raw)));
  }
  const v1::Tensor stored = Resident(Random(DType::kFloat32, {10, 2}, 2));
  const std::vector<int64_t> rows = RandomInts(70'000, 0, 10, 3);
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    EXPECT_TRUE(ReadAlike(Taking(stored, RawInts(dtype, {70'000}, rows)),
                          Taking(Viewed(stored, {70'000, 2}), Ints(rows))));
  }
  v1::Tensor ragged = Random(DType::kFloat32, {70'000}, 4);
  ragged.mutable_data()->push_back(0);
  EXPECT_TRUE(Refused(NormalizeOf(ragged), {"input.data", "280001"}));
}

TEST(TensorFormTest, HugeEmptyShapesCostNothing) {
  const v1::Tensor empty = Floats({}, {kHuge, 0});
  EXPECT_TRUE(Refused(ReduceOf(empty), {"--max_message_bytes"}, StatusCode::kResourceExhausted));
  v1::NormalizeRequest stored = NormalizeOf(empty);
  (*stored.mutable_output()->mutable_store())["norms"] = "huge";
  EXPECT_TRUE(Refused(stored, {"--max_resident_bytes"}, StatusCode::kResourceExhausted));

  EXPECT_TRUE(Near(Reduced(ReduceOf(empty, v1::OP_SUM, AlongAll())), {0}));
  EXPECT_EQ(ShapeOf(Reduced(ReduceOf(empty, v1::OP_SUM, AlongAxis(0)))), Shape{0});
  const v1::Tensor cube = Viewed({}, {kHuge, 5, 0}, true);
  const v1::NormalizeResponse reply = Normalized(NormalizeOf(cube, v1::NORM_L2, AlongAxis(1)));
  EXPECT_EQ(ShapeOf(reply.normalized()), (Shape{kHuge, 5, 0}));
  EXPECT_EQ(ShapeOf(reply.norms()), (Shape{kHuge, 0}));
}

TEST(TensorFormTest, OffsetsOfAnyIntegerDTypeSentOrResident) {
  for (const DType dtype : kIntegerDTypes) {
    const v1::Tensor offsets = RawInts(dtype, {4, 1}, {0, 1, 1, 4});
    for (const v1::Tensor& form : {offsets, Resident(offsets)}) {
      v1::ReduceRequest request = ReduceOf(Floats({1, 2, 3, 4}));
      *request.mutable_along()->mutable_offsets() = form;
      EXPECT_TRUE(Near(Reduced(request), {1, 0, 9})) << NameOf(dtype);
    }
  }
}

TEST(TensorFormTest, RefusesBadOffsetsSentOrResident) {
  std::vector<int64_t> falls_late(70'000, 2);
  falls_late.front() = 0;
  falls_late[66'000] = falls_late[69'000] = 1;
  falls_late.back() = 4;
  const std::pair<v1::Tensor, Words> cases[] = {
      {Ints({1, 4}), {"along.offsets[0] is 1", "start at 0"}},
      {Ints({0, 3}), {"along.offsets[1] is 3", "end at 4"}},
      {Ints({0}), {"along.offsets[0] is 0", "end at 4"}},
      {Ints({0, 5, 4}), {"along.offsets[1] is 5", "end at 4"}},
      {RawInts(DType::kInt8, {3}, {0, -1, 4}), {"along.offsets[1] is -1", "never fall"}},
      {Ints(falls_late), {"along.offsets[66000] is 1", "never fall"}},
      {RawInts(DType::kInt64, {0}, {}), {"along.offsets is empty"}},
      {Floats({0, 4}), {"along.offsets is FLOAT32", "integer"}},
      {Ints({0, 4}, {1, 2}), {"along.offsets", "[1, 2]"}}};
  for (const auto& [offsets, words] : cases) {
    for (const v1::Tensor& form : {offsets, Resident(offsets)}) {
      v1::NormalizeRequest request = NormalizeOf(Floats({1, 2, 3, 4}));
      *request.mutable_along()->mutable_offsets() = form;
      EXPECT_TRUE(Refused(request, words)) << Describe(form);
    }
  }
}

TEST(TensorFormTest, UnknownFieldsAndEnumValuesAreUnimplemented) {
  const auto unimplemented = [](auto change, const Words& words) {
    v1::ReduceRequest request = ReduceOf(Floats({1, 2}), v1::OP_SUM, AlongLengths({2}));
    change(request);
    return Refused(request, words, StatusCode::kUnimplemented);
  };
  const auto extend = [](google::protobuf::Message* message) {
    message->GetReflection()->MutableUnknownFields(message)->AddVarint(99, 1);
  };
  EXPECT_TRUE(unimplemented([&](auto& r) { extend(&r); }, {"the request", "99"}));
  EXPECT_TRUE(unimplemented([&](auto& r) { extend(r.mutable_input()); }, {"input", "99"}));
  EXPECT_TRUE(unimplemented([&](auto& r) { extend(r.mutable_along()->mutable_offsets()); },
                            {"along.offsets"}));
  EXPECT_TRUE(
      unimplemented([&](auto& r) { extend(r.mutable_output()->mutable_ttl()); }, {"output.ttl"}));
  EXPECT_TRUE(unimplemented([](auto& r) { r.set_op(static_cast<v1::Op>(42)); }, {"op", "42"}));
  EXPECT_TRUE(
      unimplemented([](auto& r) { r.mutable_input()->set_dtype(static_cast<v1::DataType>(257)); },
                    {"input.dtype", "257"}));
  EXPECT_TRUE(Refused(NormalizeOf(Floats({1}), static_cast<v1::Norm>(-1)), {"norm", "-1"},
                      StatusCode::kUnimplemented));
}

TEST(TensorViewTest, ANameMustExistAndKeepItsDTypeAndSize) {
  EXPECT_TRUE(
      Refused(ReduceOf(Named("nowhere")), {"input.name", "nowhere"}, StatusCode::kNotFound));
  EXPECT_TRUE(Refused(ReduceOf(Named("../x")), {"input.name"}));
  const v1::Tensor stored = Resident(Floats({1, 2, 3, 4, 5, 6}, {2, 3}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Typed(stored, DType::kFloat32))), {6, 15}));
  EXPECT_TRUE(Refused(ReduceOf(Typed(stored, DType::kInt32)), {"INT32", "FLOAT32"}));
  EXPECT_TRUE(Refused(ReduceOf(Viewed(stored, {2, 2})), {"[2, 2]", "are 6"}));
}

TEST(TensorViewTest, ShapeAndOrderReadTheStoredElementsAnew) {
  const v1::Tensor stored = Resident(Floats({1, 2, 3, 4, 5, 6}, {2, 3}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Viewed(stored, {3, 2}))), {3, 7, 11}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Viewed(stored, {3, 2}, true))), {5, 7, 9}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Viewed(stored, {}, true))), {9, 12}));
  const v1::Tensor taken = Taking(stored, Ints({1, 1, 0}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Viewed(taken, {3, 3}, true))), {9, 12, 15}));
}

TEST(TensorViewTest, TransposesAnyShapeSentOrResident) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kInt8}) {
    for (const Shape& shape : {Shape{2, 3},
                               {32, 64},
                               {33, 65},
                               {257, 130},
                               {2, 5'001},
                               {5'001, 3},
                               {7, 1, 40},
                               {2, 3'000, 2},
                               {5, 6, 7, 8},
                               {2, 3, 2, 3, 2, 3, 2, 3}}) {
      const v1::Tensor plain = Random(dtype, shape, 1);
      const v1::Tensor columns = AsColumnMajor(plain);
      ASSERT_TRUE(ReadAlike(columns, plain));
      ASSERT_TRUE(ReadAlike(Viewed(Resident(Viewed(columns, {})), shape, true), plain));
    }
  }
}

TEST(TensorViewTest, TakesRowsOfAnyWidth) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kInt8}) {
    for (const int64_t width : {1, 2, 3, 8, 769, 2'048, 40'001}) {
      const v1::Tensor plain = Random(dtype, {9, width}, width);
      const std::vector<int64_t> rows = RandomInts(3 + 40'000 / width, 0, 9, 2);
      const v1::Tensor taken = Taking(Resident(plain), Ints(rows));
      ASSERT_TRUE(ReadAlike(taken, RowsOf(plain, rows)));
      ASSERT_TRUE(SameBits(Reduced(ReduceOf(taken)), Reduced(ReduceOf(RowsOf(plain, rows)))));
    }
  }
}

TEST(TensorViewTest, TakeMayBeResidentNestedOrEmpty) {
  const v1::Tensor stored = Resident(Floats({10, 20, 30}, {3, 1}));
  const v1::Tensor rows = Resident(RawInts(DType::kUint8, {3, 1}, {2, 0, 1}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Taking(stored, rows))), {30, 10, 20}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(Taking(stored, Taking(rows, rows)))), {20, 30, 10}));
  EXPECT_EQ(ShapeOf(Reduced(ReduceOf(Taking(stored, {})))), Shape{0});
}

TEST(TensorViewTest, RefusesRowsThatDoNotExist) {
  const v1::Tensor stored = Resident(Floats({10, 20, 30}));
  for (const int64_t row : {int64_t{3}, int64_t{-1}, std::numeric_limits<int64_t>::min()}) {
    for (const v1::Tensor& rows : {Ints({0, row}), Resident(Ints({0, row}))}) {
      EXPECT_TRUE(Refused(ReduceOf(Taking(stored, rows)),
                          {"input.take[1] is " + std::to_string(row), "from 0 to 2"}));
    }
  }
  EXPECT_TRUE(Refused(ReduceOf(Taking(stored, Floats({0}))), {"input.take is FLOAT32"}));
}

TEST(TensorViewTest, ResidentValuesConvertLikeSentOnes) {
  for (const DType input_dtype : {DType::kFloat32, DType::kFloat64, DType::kInt64}) {
    const v1::ReduceRequest request = ReduceOf(Random(input_dtype, {70, 70}, 3));
    for (const DType dtype : kAllDTypes) {
      const v1::Tensor weights = Random(dtype, {70, 70}, 4);
      EXPECT_TRUE(SameBits(Reduced(Weighted(request, Resident(weights))),
                           Reduced(Weighted(request, weights))))
          << NameOf(dtype);
    }
  }
  const v1::Tensor too_large = Resident(Doubles({1, kInfinity, 1e300, 1e301}, {2, 2}));
  const v1::ReduceRequest request = ReduceOf(Floats({1, 2, 3, 4}, {2, 2}));
  for (const v1::Tensor& weights :
       {too_large, Viewed(too_large, {}, true), Taking(too_large, Ints({1, 0}))}) {
    EXPECT_TRUE(Refused(Weighted(request, weights), {"element 2 of weights is 1e+300", "FLOAT32"}));
  }
}

TEST(OutputTest, ListsHoldWhatRawBytesDo) {
  for (const DType dtype : kAllDTypes) {
    v1::NormalizeRequest normalize = NormalizeOf(Random(dtype, {2, 3}, 5));
    v1::ReduceRequest reduce = ReduceOf(normalize.input());
    const v1::Tensor raw[] = {Normalized(normalize).normalized(), Reduced(reduce)};
    normalize.clear_output();
    reduce.clear_output();
    EXPECT_FALSE(raw[0].data().empty());
    EXPECT_EQ(Normalized(normalize).normalized().DebugString(), AsList(raw[0]).DebugString());
    EXPECT_EQ(Reduced(reduce).DebugString(), AsList(raw[1]).DebugString());
  }
}

TEST(OutputTest, AStoredFieldStaysOnTheServer) {
  v1::NormalizeRequest request = NormalizeOf(Floats({3, 4, 0, 2}, {2, 2}));
  (*request.mutable_output()->mutable_store())["normalized"] = "unit-rows";
  const v1::NormalizeResponse reply = Normalized(request);
  v1::Tensor expected = Viewed(Typed(Named("unit-rows"), DType::kFloat32), {2, 2});
  expected.set_version(reply.normalized().version());
  EXPECT_GT(expected.version(), 0U);
  EXPECT_EQ(reply.normalized().DebugString(), expected.DebugString());
  EXPECT_TRUE(Near(reply.norms(), {5, 2}));
  EXPECT_TRUE(Near(Reduced(ReduceOf(reply.normalized())), {1.4, 1}, 1e-6));
}

TEST(OutputTest, RefusesBadStoreOptions) {
  const auto storing = [](const std::string& field, const std::string& name) {
    v1::NormalizeRequest request = NormalizeOf(Floats({1}));
    (*request.mutable_output()->mutable_store())[field] = name;
    return request;
  };
  EXPECT_TRUE(Refused(storing("values", "x"), {"\"values\"", "norms, normalized"}));
  EXPECT_TRUE(Refused(storing("norms", ""), {"output.store"}));
  EXPECT_TRUE(Refused(storing("norms", "a b"), {"output.store"}));

  v1::NormalizeRequest request = storing("normalized", "x");
  request.set_norms_only(true);
  EXPECT_TRUE(Refused(request, {"\"normalized\"", "lacks"}));
  request = storing("normalized", "x");
  (*request.mutable_output()->mutable_store())["norms"] = "x";
  EXPECT_TRUE(Refused(request, {"\"x\" twice"}));
  request = storing("norms", "x");
  request.mutable_output()->mutable_ttl()->set_seconds(0);
  EXPECT_TRUE(Refused(request, {"output.ttl", "positive"}));
  request.mutable_output()->mutable_ttl()->set_seconds(5);
  request.mutable_output()->clear_store();
  EXPECT_TRUE(Refused(request, {"output.ttl", "output.store"}));
}

TEST(OutputTest, TheReplyLimitCountsTheFormAskedFor) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_message_bytes = 100'000;
  TestServer server(options);
  v1::NormalizeRequest request = NormalizeOf(Random(DType::kFloat16, {30'000}, 6));
  EXPECT_TRUE(IsOk(server.Call(request)));
  request.mutable_output()->set_raw(false);
  EXPECT_TRUE(Fails(server.Call(request), StatusCode::kResourceExhausted,
                    {"120004 bytes", "--max_message_bytes is 100000"}));
  (*request.mutable_output()->mutable_store())["normalized"] = "kept";
  EXPECT_TRUE(IsOk(server.Call(request)));
}

}  // namespace
}  // namespace vecreduce::test::tensor_forms_test
