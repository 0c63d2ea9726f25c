// A short request that implies work far beyond its data gets an answer or a refusal. Done in full,
// any of these would outlast the test run.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::work_limit_test {
namespace {

using absl::StatusCode;

constexpr int64_t kHuge = int64_t{1} << 44;

v1::Tensor Empty(const Shape& shape, DType dtype = DType::kFloat32) {
  return Raw(dtype, shape, {});
}

// `count` copies of the only row of a resident tensor.
v1::Tensor Repeated(const v1::Tensor& row, int64_t count) {
  v1::Tensor view = Resident(row);
  *view.mutable_take() = Ints(std::vector<int64_t>(count));
  return view;
}

// So many million zeros, from 2,000 elements for each million at most.
v1::Tensor MillionsOfZeros(int64_t millions) {
  v1::Tensor zeros = Repeated(Ints(std::vector<int64_t>(1000), {1, 1000}), 1000 * millions);
  zeros.add_shape(millions * 1'000'000);
  return zeros;
}

template <typename Request>
Request Storing(Request request, const std::vector<std::string>& fields) {
  for (const std::string& field : fields) {
    (*request.mutable_output()->mutable_store())[field] = "work." + field;
  }
  return request;
}

template <typename Request>
Request With(const v1::Tensor& input) {
  Request request;
  *request.mutable_input() = input;
  return request;
}

class WorkLimitTest : public testing::Test {
 protected:
  template <typename Request>
  testing::AssertionResult TooMuch(const Request& request) {
    return Fails(server_.Call(request), StatusCode::kResourceExhausted, {"steps", "data"});
  }

  // Along each axis of shapes without elements: either there is next to nothing to reply, or the
  // reply is past its limit.
  template <typename Request>
  void ExpectEmptyShapesToEnd(Request request) {
    for (const Shape& shape : {Shape{kHuge, 0}, Shape{0, kHuge}, Shape{1 << 22, 0, 1 << 22}}) {
      for (const bool resident : {false, true}) {
        *request.mutable_input() = resident ? Resident(Empty({0})) : Empty(shape);
        request.mutable_input()->mutable_shape()->Assign(shape.begin(), shape.end());
        for (int axis = 0; axis < std::ssize(shape); ++axis) {
          request.mutable_along()->set_axis(axis);
          EXPECT_EQ(server_.Call(request).status().code(),
                    shape[axis] == 0 ? StatusCode::kResourceExhausted : StatusCode::kOk)
              << ToString(shape) << " along " << axis;
        }
        request.mutable_along()->set_all(true);
        EXPECT_TRUE(IsOk(server_.Call(request))) << ToString(shape);
      }
    }
  }

  TestServer& server_ = TestServer::Shared();
};

TEST_F(WorkLimitTest, Reduce) {
  ExpectEmptyShapesToEnd(v1::ReduceRequest());
  v1::ReduceRequest variance;
  variance.set_op(v1::OP_VARIANCE);
  ExpectEmptyShapesToEnd(variance);
  EXPECT_TRUE(TooMuch(Storing(With<v1::ReduceRequest>(Empty({270'000'000, 0})), {"values"})));

  v1::Tensor nested = Resident(Floats(std::vector<float>(1000), {1, 1000}));
  *nested.mutable_take() = MillionsOfZeros(1);
  EXPECT_TRUE(TooMuch(With<v1::ReduceRequest>(nested)));
}

TEST_F(WorkLimitTest, Normalize) {
  ExpectEmptyShapesToEnd(v1::NormalizeRequest());
  EXPECT_TRUE(TooMuch(Storing(With<v1::NormalizeRequest>(Empty({270'000'000, 0})), {"norms"})));
}

TEST_F(WorkLimitTest, ArgMax) {
  v1::ArgMaxRequest request;
  ExpectEmptyShapesToEnd(request);
  request.set_k(65'536);
  ExpectEmptyShapesToEnd(request);

  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_resident_bytes = kHuge;
  *request.mutable_input() = Floats(std::vector<float>(10'000), {10'000, 1});
  EXPECT_TRUE(Fails(TestServer(options).Call(Storing(request, {"indices", "values"})),
                    StatusCode::kResourceExhausted, {"steps"}));
}

TEST_F(WorkLimitTest, ReduceByKey) {
  v1::ReduceByKeyRequest request;
  *request.mutable_values() = Empty({kHuge, 0});
  request.set_group_size(kHuge / 2);
  EXPECT_EQ(ToInts(server_.Call(request).value().counts()), (std::vector{kHuge / 2, kHuge / 2}));
  *request.mutable_offsets() = Ints({0, 1, kHuge});
  EXPECT_EQ(ToInts(server_.Call(request).value().counts()), (std::vector<int64_t>{1, kHuge - 1}));
  request.set_group_size(1);
  EXPECT_TRUE(Fails(server_.Call(request), StatusCode::kResourceExhausted));

  *request.mutable_values() = Empty({0, kHuge});
  EXPECT_TRUE(IsOk(server_.Call(request)));
  *request.mutable_keys() = Empty({0}, DType::kInt64);
  EXPECT_TRUE(IsOk(server_.Call(request)));
  request.set_num_groups(1);
  EXPECT_TRUE(Fails(server_.Call(request), StatusCode::kResourceExhausted));

  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_resident_bytes = kHuge;
  *request.mutable_values() = Floats({1});
  *request.mutable_keys() = Ints({0});
  request.set_num_groups(int64_t{1} << 32);
  EXPECT_TRUE(Fails(TestServer(options).Call(Storing(request, {"values", "keys", "counts"})),
                    StatusCode::kResourceExhausted, {"steps"}));
}

TEST_F(WorkLimitTest, Similarity) {
  v1::SimilarityRequest request;
  request.set_top_k(1);
  *request.mutable_queries() = Empty({100'000, 0});
  EXPECT_TRUE(TooMuch(request));
  *request.mutable_corpus() = Empty({1 << 28, 0});
  EXPECT_TRUE(TooMuch(request));
  request.clear_top_k();
  request.set_threshold(2);
  EXPECT_TRUE(TooMuch(request));

  const v1::Tensor row = Floats(std::vector<float>(1000, 1), {1, 1000});
  *request.mutable_queries() = Repeated(row, 20'000);
  *request.mutable_corpus() = Repeated(row, 20'000);
  EXPECT_TRUE(TooMuch(request));

  *request.mutable_queries() = Empty({0, 0});
  *request.mutable_corpus() = Empty({kHuge, 0});
  EXPECT_TRUE(IsOk(server_.Call(request)));
  *request.mutable_queries() = Empty({0, kHuge});
  *request.mutable_corpus() = Empty({0, kHuge});
  EXPECT_TRUE(IsOk(server_.Call(request)));
}

TEST_F(WorkLimitTest, Cluster) {
  EXPECT_TRUE(TooMuch(With<v1::ClusterRequest>(Empty({50'000, 0}))));
  const v1::Tensor row = Floats(std::vector<float>(1000, 1), {1, 1000});
  EXPECT_TRUE(TooMuch(With<v1::ClusterRequest>(Repeated(row, 20'000))));
  EXPECT_TRUE(IsOk(server_.Call(With<v1::ClusterRequest>(Empty({100, 0})))));
}

TEST_F(WorkLimitTest, ScoreFeatures) {
  v1::ScoreFeaturesRequest request;
  *request.mutable_samples() = Empty({kHuge, 0});
  *request.mutable_high() = *request.mutable_low() = Ints({-1}, {1, 1});
  EXPECT_TRUE(TooMuch(request));
  *request.mutable_high() = *request.mutable_low() = Empty({0, 1}, DType::kInt64);
  EXPECT_TRUE(IsOk(server_.Call(request)));

  *request.mutable_samples() = Repeated(Floats({1}, {1, 1}), 100'000);
  v1::Tensor side = MillionsOfZeros(1);
  side.add_shape(1);
  *request.mutable_high() = *request.mutable_low() = side;
  EXPECT_TRUE(TooMuch(request));
}

TEST_F(WorkLimitTest, PutAndGet) {
  v1::GetRequest get;
  get.set_name("work.empty");
  for (const Shape& shape : {Shape{kHuge, 0}, Shape{0, kHuge}}) {
    ASSERT_TRUE(IsOk(server_.Put(get.name(), Empty(shape))));
    const auto blocks = server_.Get(get);
    ASSERT_TRUE(IsOk(blocks));
    ASSERT_EQ(blocks->size(), 1U);
    EXPECT_EQ(ShapeOf(blocks->front().rows()), shape);
  }

  v1::Tensor rows = Resident(Floats(std::vector<float>(1'000'000), {1, 1'000'000}));
  *rows.mutable_take() = MillionsOfZeros(1);
  EXPECT_TRUE(Fails(server_.Put("work.repeated", rows), StatusCode::kResourceExhausted));

  // 10^12 row numbers.
  v1::Tensor numbers = Resident(Ints(std::vector<int64_t>(1'000'000), {1, 1'000'000}));
  *numbers.mutable_take() = MillionsOfZeros(1);
  numbers.add_shape(1'000'000'000'000);
  get.set_name(rows.name());
  *get.mutable_take() = numbers;
  EXPECT_TRUE(Fails(server_.Get(get), StatusCode::kResourceExhausted));
}

TEST_F(WorkLimitTest, RowsMayStillBeRepeated) {
  auto request =
      With<v1::ReduceRequest>(Repeated(Floats(std::vector<float>(1000, 1), {1, 1000}), 5000));
  request.mutable_along()->set_all(true);
  EXPECT_TRUE(Near(server_.Call(request).value().values(), {5e6}));
}

}  // namespace
}  // namespace vecreduce::test::work_limit_test
