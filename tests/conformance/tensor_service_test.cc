#include <gmock/gmock.h>
#include <google/protobuf/unknown_field_set.h>
#include <gtest/gtest.h>

#include "tests/support/temp_folder.h"
#include "tests/support/tensor_service.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::tensor_service_test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

class TensorServiceTest : public testing::Test {
 protected:
  TensorServiceTest() { EXPECT_TRUE(IsOk(server_.Call(DeleteOf(name_)))); }

  v1::Tensor Stored() { return GetWhole(server_, name_).value(); }

  TestServer& server_ = TestServer::Shared();
  const std::string name_ = testing::UnitTest::GetInstance()->current_test_info()->name();
};

TEST_F(TensorServiceTest, EveryDTypeAndRankComesBackAsItWasPut) {
  for (const DType dtype : kAllDTypes) {
    for (const Shape& shape : {Shape{7}, Shape{5, 3}, Shape{2, 3, 1, 2}, Shape{0}, Shape{0, 4},
                               Shape{3, 0}, Shape{1, 769}}) {
      const v1::Tensor tensor = Random(dtype, shape, 1);
      SCOPED_TRACE(Describe(tensor));
      for (const v1::Tensor& form : {tensor, AsList(tensor), AsColumnMajor(tensor)}) {
        const auto put = server_.Put(name_, form);
        ASSERT_TRUE(IsOk(put));
        EXPECT_EQ(put->info().name(), name_);
        EXPECT_EQ(put->info().dtype(), tensor.dtype());
        EXPECT_THAT(put->info().shape(), testing::ElementsAreArray(shape));
        EXPECT_EQ(put->info().size_bytes(), ElementsOf(shape) * SizeOf(dtype));
        EXPECT_FALSE(put->info().persistent());
        EXPECT_TRUE(SameBits(Stored(), tensor));
      }
      const auto listed = server_.Get(GetOf(name_, /*raw=*/false));
      ASSERT_TRUE(IsOk(listed));
      ASSERT_EQ(listed->size(), 1U);
      EXPECT_TRUE(listed->front().rows().data().empty());
      EXPECT_TRUE(SameBits(listed->front().rows(), tensor));
    }
  }
}

TEST_F(TensorServiceTest, RowsOfAnySizeAreOverwrittenAndTaken) {
  for (const DType dtype : kAllDTypes) {
    for (const int64_t width : {1, 3, 4, 769}) {
      const v1::Tensor tensor = Random(dtype, {40, width}, 2);
      const v1::Tensor rows = Random(dtype, {2, width}, 3);
      SCOPED_TRACE(Describe(tensor));
      ASSERT_TRUE(IsOk(server_.Put(name_, tensor)));
      ASSERT_TRUE(IsOk(server_.Put({OverwriteOf(name_, {39, 1}, rows)})));
      v1::GetRequest get = GetOf(name_);
      *get.mutable_take() = Ints({39, 1, 2, 39});
      const size_t row = width * SizeOf(dtype);
      EXPECT_EQ(server_.Get(get).value().at(0).rows().data(),
                rows.data() + tensor.data().substr(2 * row, row) + rows.data().substr(0, row));
    }
  }
}

TEST_F(TensorServiceTest, BlocksJoinInTheFirstOnesDType) {
  v1::PutRequest header;
  header.set_name(name_);
  ASSERT_TRUE(
      IsOk(server_.Put({header, PutOf("", Floats({1, 2}, {1, 2})), PutOf(name_, Ints({}, {0, 2})),
                        PutOf("", Ints({3, 4, 5, 6}, {2, 2}))})));
  EXPECT_TRUE(SameBits(Stored(), Floats({1, 2, 3, 4, 5, 6}, {3, 2})));
}

TEST_F(TensorServiceTest, AppendAndAtRowsConvertToTheStoredDType) {
  ASSERT_TRUE(IsOk(server_.Put({AppendOf(name_, Raw(DType::kInt8, {2}, {1, 2}))})));
  EXPECT_THAT(server_.Put({AppendOf(name_, Doubles({3, 4}))}).value().info().shape(),
              ElementsAre(4));
  ASSERT_TRUE(IsOk(server_.Put({OverwriteOf(name_, {3, 0}, Floats({-4})), PutOf("", Ints({-1}))})));
  EXPECT_TRUE(Fails(server_.Put({AppendOf(name_, Ints({5})), PutOf("", Ints({128}))}),
                    StatusCode::kInvalidArgument, {"rows", "128"}));
  EXPECT_TRUE(Fails(server_.Put({OverwriteOf(name_, {0, 1}, Floats({9, 0.5}))}),
                    StatusCode::kInvalidArgument, {"rows", "0.5"}));
  EXPECT_TRUE(SameBits(Stored(), Raw(DType::kInt8, {4}, {-1, 2, 3, -4})));
}

TEST_F(TensorServiceTest, IfRowsGuardsAnAppendAndAReplacement) {
  v1::PutRequest append = AppendOf(name_, Floats({1, 2}));
  append.set_if_rows(2);
  EXPECT_TRUE(Fails(server_.Put({append}), StatusCode::kFailedPrecondition, {"if_rows", "0 rows"}));
  append.set_if_rows(0);
  EXPECT_TRUE(IsOk(server_.Put({append})));
  EXPECT_TRUE(Fails(server_.Put({append}), StatusCode::kFailedPrecondition, {"if_rows", "2 rows"}));
  append.set_append(false);
  EXPECT_TRUE(Fails(server_.Put({append}), StatusCode::kFailedPrecondition, {"if_rows"}));
  EXPECT_TRUE(SameBits(Stored(), Floats({1, 2})));
}

TEST_F(TensorServiceTest, RowsAndRowNumbersMayBeResident) {
  ASSERT_TRUE(IsOk(server_.Put(name_, Floats({1, 2, 3, 4, 5, 6}, {3, 2}))));
  const v1::Tensor numbers = Resident(RawInts(DType::kInt32, {2, 1}, {2, 0}));
  v1::Tensor taken = Named(name_);
  *taken.mutable_take() = numbers;
  ASSERT_TRUE(IsOk(server_.Put({AppendOf(name_, taken)})));
  v1::PutRequest overwrite = PutOf(name_, Resident(Ints({7, 8, 9, 10}, {2, 2})));
  *overwrite.mutable_at_rows() = numbers;
  ASSERT_TRUE(IsOk(server_.Put({overwrite})));
  EXPECT_TRUE(SameBits(Stored(), Floats({9, 10, 3, 4, 7, 8, 5, 6, 1, 2}, {5, 2})));

  v1::GetRequest get = GetOf(name_);
  *get.mutable_take() = numbers;
  EXPECT_TRUE(SameBits(server_.Get(get).value().at(0).rows(), Floats({7, 8, 9, 10}, {2, 2})));

  v1::Tensor transposed = Named(name_);
  transposed.add_shape(2);
  transposed.add_shape(5);
  transposed.set_column_major(true);
  ASSERT_TRUE(IsOk(server_.Put(name_, transposed)));
  EXPECT_TRUE(SameBits(Stored(), Floats({9, 3, 7, 5, 1, 10, 4, 8, 6, 2}, {2, 5})));
  EXPECT_TRUE(Fails(server_.Get(get), StatusCode::kInvalidArgument, {"take", "2"}));
}

TEST_F(TensorServiceTest, ABadPutIsRefusedAndChangesNothing) {
  const v1::Tensor old = Floats({1, 2, 3, 4}, {2, 2});
  const v1::Tensor row = Floats({9, 9}, {1, 2});
  ASSERT_TRUE(IsOk(server_.Put(name_, old)));
  const auto refused = [&](const std::vector<v1::PutRequest>& messages, const std::string& words,
                           StatusCode code = StatusCode::kInvalidArgument) {
    EXPECT_TRUE(Fails(server_.Put(messages), code, {words}));
    EXPECT_TRUE(SameBits(Stored(), old)) << words;
  };
  const auto with = [](v1::PutRequest request, void (*change)(v1::PutRequest&)) {
    change(request);
    return request;
  };
  const v1::PutRequest put = PutOf(name_, row);

  refused({}, "empty");
  refused({with(put, [](v1::PutRequest& r) { r.clear_rows(); })}, "rows is missing");
  for (const std::string& name : {std::string(), std::string(".a"), std::string("a/b"),
                                  std::string("a\nb"), std::string(129, 'a')}) {
    refused({PutOf(name, row)}, "name is");
  }
  refused({put, PutOf("other", row)}, "name in a later message");
  refused({put, AppendOf("", row)}, "append in a later message");
  refused({put, PutOf("", Floats({1, 2}))}, "after the first axis");
  refused({AppendOf(name_, Floats({1, 2, 3}, {1, 3}))}, "[1, 3]");
  refused({put, PutOf("", Floats({1}, {1, 2}))}, "rows");
  refused({PutOf(name_, Named("no-such"))}, "no-such", StatusCode::kNotFound);

  refused({OverwriteOf(name_, {2}, row)}, "at_rows[0] is 2");
  refused({OverwriteOf(name_, {-1}, row)}, "at_rows[0] is -1");
  refused({OverwriteOf(name_, {1, 1}, old)}, "row 1 more than once");
  refused({OverwriteOf(name_, {0, 1}, row)}, "at_rows has 2 entries");
  refused({OverwriteOf(name_, {0}, row), PutOf("", row)}, "at_rows has 1 entries");
  refused({OverwriteOf("no-such", {0}, row)}, "no-such", StatusCode::kNotFound);
  refused({with(put, [](v1::PutRequest& r) { *r.mutable_at_rows() = Floats({0}); })}, "at_rows");
  refused({with(OverwriteOf(name_, {0}, row), [](v1::PutRequest& r) { r.set_append(true); })},
          "append and at_rows");

  refused({with(put, [](v1::PutRequest& r) { r.set_if_rows(-1); })}, "if_rows is -1");
  refused({with(put, [](v1::PutRequest& r) { r.mutable_ttl(); })}, "ttl");
  refused({with(put, [](v1::PutRequest& r) { r.mutable_ttl()->set_seconds(-1); })}, "ttl");
  const v1::PutRequest persist = with(put, [](v1::PutRequest& r) { r.set_persist(true); });
  refused({persist}, "--data_dir", StatusCode::kFailedPrecondition);
  refused({with(persist, [](v1::PutRequest& r) { r.mutable_ttl()->set_seconds(1); })},
          "persist and ttl");

  v1::PutRequest newer = put;
  newer.GetReflection()->MutableUnknownFields(&newer)->AddVarint(99, 1);
  refused({put, newer}, "99", StatusCode::kUnimplemented);
}

TEST_F(TensorServiceTest, ALargeGetComesInBlocksThatFitTheDefaultLimit) {
  // As a list, a negative INT8 takes ten bytes.
  const v1::Tensor tensor = Raw(DType::kInt8, {900, 500}, std::vector<double>(450'000, -1));
  ASSERT_TRUE(IsOk(server_.Put(name_, tensor)));
  const auto blocks = server_.Get(GetOf(name_, /*raw=*/false));
  ASSERT_TRUE(IsOk(blocks));
  int64_t rows = 0;
  for (const v1::GetResponse& block : *blocks) {
    EXPECT_LT(block.ByteSizeLong(), 4U << 20);
    EXPECT_EQ(block.rows().ints_size(), block.rows().shape(0) * 500);
    rows += block.rows().shape(0);
  }
  EXPECT_EQ(rows, 900);

  const v1::Tensor wide = Random(DType::kFloat32, {3, 300'000}, 4);
  ASSERT_TRUE(IsOk(server_.Put(name_, wide)));
  EXPECT_TRUE(Stored().data() == wide.data());
}

TEST_F(TensorServiceTest, GetListAndDelete) {
  EXPECT_TRUE(Fails(server_.Get(GetOf(name_)), StatusCode::kNotFound, {name_}));
  EXPECT_TRUE(Fails(server_.Get(GetOf("")), StatusCode::kInvalidArgument, {"name"}));
  EXPECT_TRUE(Fails(server_.Call(DeleteOf("a b")), StatusCode::kInvalidArgument, {"name"}));

  ASSERT_TRUE(IsOk(server_.Put(name_, Floats({1, 2, 3, 4}, {2, 2}))));
  EXPECT_EQ(Listed(server_, name_).value().size_bytes(), 16);
  v1::GetRequest get = GetOf(name_);
  *get.mutable_take() = Ints({});
  EXPECT_EQ(ShapeOf(server_.Get(get).value().at(0).rows()), (Shape{0, 2}));
  *get.mutable_take() = Ints({0, -1});
  EXPECT_TRUE(Fails(server_.Get(get), StatusCode::kInvalidArgument, {"take", "-1"}));

  EXPECT_TRUE(IsOk(server_.Call(DeleteOf(name_))));
  EXPECT_FALSE(Listed(server_, name_));
  EXPECT_TRUE(Fails(server_.Get(GetOf(name_)), StatusCode::kNotFound));
}

TEST_F(TensorServiceTest, AResultMayReplaceItsOwnInput) {
  ASSERT_TRUE(IsOk(server_.Put(name_, Floats({3, 4, 0, 2}, {2, 2}))));
  v1::NormalizeRequest normalize;
  *normalize.mutable_input() = Named(name_);
  auto& store = *normalize.mutable_output()->mutable_store();
  store["values"] = name_;
  EXPECT_TRUE(Fails(server_.Call(normalize), StatusCode::kInvalidArgument, {"values"}));

  store.clear();
  store["normalized"] = name_;
  const auto reply = server_.Call(normalize);
  ASSERT_TRUE(IsOk(reply));
  EXPECT_EQ(reply->normalized().name(), name_);
  EXPECT_EQ(reply->normalized().dtype(), v1::DATA_TYPE_FLOAT32);
  EXPECT_THAT(reply->normalized().shape(), ElementsAre(2, 2));
  EXPECT_THAT(reply->normalized().floats(), ElementsAre());
  EXPECT_TRUE(Near(reply->norms(), {5, 2}, 1e-6));
  ASSERT_TRUE(IsOk(server_.Put({AppendOf(name_, Floats({1, 0}, {1, 2}))})));
  EXPECT_TRUE(Near(Stored(), {0.6, 0.8, 0, 1, 1, 0}, 1e-6));
}

TEST(TensorLimitsTest, PastTheLimitsCallsAreRefusedAndNothingIsLost) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_resident_bytes = 100'000;
  options.limits.max_message_bytes = 50'000;
  TestServer server(options);
  const v1::Tensor block = Random(DType::kInt32, {100, 100}, 5);
  ASSERT_TRUE(IsOk(server.Put({PutOf("x", block), PutOf("", block)})));
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 80'000);

  v1::NormalizeRequest normalize;
  *normalize.mutable_input() = Random(DType::kFloat32, {100, 100}, 6);
  (*normalize.mutable_output()->mutable_store())["normalized"] = "x";
  for (const absl::Status& status :
       {server.Put("x", block).status(), server.Put("y", block).status(),
        server.Put({AppendOf("x", block)}).status(), server.Call(normalize).status()}) {
    EXPECT_TRUE(Fails(status, StatusCode::kResourceExhausted, {"--max_resident_bytes"}));
  }
  EXPECT_TRUE(GetWhole(server, "x").value().data() == block.data() + block.data());

  ASSERT_TRUE(IsOk(server.Call(DeleteOf("x"))));
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 0);
  ASSERT_TRUE(IsOk(server.Put("wide", Random(DType::kFloat16, {1, 20'000}, 7))));
  EXPECT_TRUE(IsOk(server.Get(GetOf("wide"))));
  EXPECT_TRUE(Fails(server.Get(GetOf("wide", /*raw=*/false)), StatusCode::kResourceExhausted,
                    {"--max_message_bytes"}));
}

TEST(TensorLimitsTest, AShortRequestCannotNameAHugeListOrGather) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits = {
      .max_message_bytes = 4 << 20, .max_queue_bytes = 16 << 20, .max_resident_bytes = 64 << 20};
  TestServer server(options);
  v1::Tensor million = RawInts(DType::kUint8, {1}, {0});
  million.set_shape(0, 1'000'000);
  million.mutable_data()->resize(1'000'000);
  ASSERT_TRUE(IsOk(server.Put(std::vector(12, PutOf("zeros", million)))));

  v1::GetRequest get = GetOf("zeros");
  *get.mutable_take() = Named("zeros");
  EXPECT_TRUE(Fails(server.Get(get), StatusCode::kResourceExhausted, {"take has 12000000"}));
  v1::Tensor gathered = Named("zeros");
  *gathered.mutable_take() = Named("zeros");
  EXPECT_TRUE(
      Fails(server.Put("copy", gathered), StatusCode::kResourceExhausted, {"--max_queue_bytes"}));
  EXPECT_TRUE(IsOk(server.Put("copy", Named("zeros"))));
}

TEST(TensorPersistenceTest, WhatIsPersistentComesBack) {
  const TempFolder folder;
  ServerOptions options = TestServer::DefaultOptions();
  options.data_dir = folder.PathOf("new/folder");
  const auto persisting = [](v1::PutRequest request, bool persist = true) {
    request.set_persist(persist);
    return request;
  };
  {
    TestServer server(options);
    ASSERT_TRUE(IsOk(server.Put({persisting(PutOf("kept", Ints({0})), false)})));
    EXPECT_TRUE(Fails(server.Put({persisting(AppendOf("kept", Ints({0})))}),
                      StatusCode::kFailedPrecondition, {"not persistent"}));
    ASSERT_TRUE(IsOk(server.Put({persisting(PutOf("kept", Ints({9})))})));
    ASSERT_TRUE(IsOk(server.Put("kept", Floats({1, 2}))));
    EXPECT_TRUE(server.Put({AppendOf("kept", Floats({3}))}).value().info().persistent());
    ASSERT_TRUE(IsOk(server.Put({OverwriteOf("kept", {1}, Floats({-2}))})));

    ASSERT_TRUE(IsOk(server.Put({persisting(PutOf("volatile", Floats({0})), false)})));
    ASSERT_TRUE(IsOk(server.Put({persisting(AppendOf("deleted", Floats({0})))})));
    ASSERT_TRUE(IsOk(server.Call(DeleteOf("deleted"))));
  }
  TestServer server(options);
  EXPECT_EQ(server.Call(v1::ListRequest()).value().tensors_size(), 1);
  EXPECT_TRUE(Listed(server, "kept").value().persistent());
  EXPECT_TRUE(SameBits(GetWhole(server, "kept").value(), Floats({1, -2, 3})));
}

}  // namespace
}  // namespace vecreduce::test::tensor_service_test
