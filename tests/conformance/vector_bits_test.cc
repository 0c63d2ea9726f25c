// A vector's answer from Normalize and Reduce has the same bits however it gets there.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

namespace vecreduce::test::vector_bits_test {
namespace {

// Elements first, first + stride and so on of a raw tensor.
v1::Tensor Slice(const v1::Tensor& tensor, int64_t first, int64_t count, int64_t stride = 1) {
  const int size = SizeOf(DTypeOf(tensor));
  v1::Tensor slice;
  slice.set_dtype(tensor.dtype());
  for (int64_t i = 0; i < count && !tensor.data().empty(); ++i) {
    slice.mutable_data()->append(tensor.data(), (first + i * stride) * size, size);
  }
  return slice;
}

// One vector within a larger request.
struct Placement {
  std::string name;
  Shape shape;
  v1::Along along;
  int64_t vector;
  int64_t first;
  int64_t stride = 1;
};

std::vector<Placement> PlacementsOf(int64_t length) {
  const int64_t many = 2 + 20'000 / length;
  const int64_t wide = length < 2'000 ? 70 : 5;
  return {
      {"the second row", {3, length}, {}, 1, length},
      {"the last of many rows", {many, length}, {}, many - 1, (many - 1) * length},
      {"a column of two", {length, 2}, AlongAxis(0), 1, 1, 2},
      {"a column of many", {length, wide}, AlongAxis(0), 3, 3, wide},
      {"a middle axis", {2, length, 3}, AlongAxis(1), 4, 3 * length + 1, 3},
      {"offsets", {length + 8}, AlongLengths({3, 0, length, 5}), 2, 3},
      {"offsets after a long vector", {13'001 + length}, AlongLengths({13'001, length}), 1, 13'001},
  };
}

constexpr int64_t kLengths[] = {3, 17, 25, 400, 769, 4'609, 8'705, 40'001};

class VectorBitsTest : public testing::TestWithParam<DType> {};

TEST_P(VectorBitsTest, ReduceWhereverTheVectorLies) {
  for (const int64_t length : kLengths) {
    for (const Placement& place : PlacementsOf(length)) {
      const v1::Tensor input = ValuesFor(v1::OP_PRODUCT, GetParam(), place.shape, length);
      const v1::Tensor weights = WeightsFor(v1::OP_PRODUCT, DType::kFloat32, place.shape, 1);
      const v1::Tensor own = Slice(input, place.first, length, place.stride);
      const v1::Tensor own_weights = Slice(weights, place.first, length, place.stride);
      for (const v1::Op op : {v1::OP_SUM, v1::OP_PRODUCT, v1::OP_VARIANCE}) {
        SCOPED_TRACE(testing::Message()
                     << v1::Op_Name(op) << " of " << length << " as " << place.name);
        const v1::ReduceRequest among = ReduceOf(input, op, place.along);
        ASSERT_TRUE(SameBits(Slice(Reduced(among), place.vector, 1), Reduced(ReduceOf(own, op))));
        if (op == v1::OP_PRODUCT) continue;
        ASSERT_TRUE(SameBits(Slice(Reduced(Weighted(among, weights)), place.vector, 1),
                             Reduced(Weighted(ReduceOf(own, op), own_weights))));
      }
    }
  }
}

TEST_P(VectorBitsTest, NormalizeWhereverTheVectorLies) {
  for (const int64_t length : kLengths) {
    for (const Placement& place : PlacementsOf(length)) {
      SCOPED_TRACE(testing::Message() << length << " as " << place.name);
      const v1::Tensor input = Random(GetParam(), place.shape, length);
      const auto alone = Normalized(NormalizeOf(Slice(input, place.first, length, place.stride)));
      v1::NormalizeRequest request = NormalizeOf(input, v1::NORM_L2, place.along);
      const auto among = Normalized(request);
      ASSERT_TRUE(SameBits(Slice(among.norms(), place.vector, 1), alone.norms()));
      ASSERT_TRUE(SameBits(Slice(among.normalized(), place.first, length, place.stride),
                           alone.normalized()));
      request.set_norms_only(true);
      ASSERT_TRUE(SameBits(Normalized(request).norms(), among.norms()));
    }
  }
}

TEST_P(VectorBitsTest, SentOrResidentInEitherOrder) {
  for (const int64_t length : kLengths) {
    const v1::Tensor input = Random(GetParam(), {3, length}, length);
    const v1::Tensor weights = Random(DType::kFloat64, {length}, 2);
    const v1::Tensor sums = Reduced(Weighted(ReduceOf(input), weights));
    const v1::Tensor normalized = Normalized(Weighted(NormalizeOf(input), weights)).normalized();
    const v1::Tensor resident_weights = Resident(weights);
    for (const v1::Tensor& form : {Resident(input), AsList(input), AsColumnMajor(input)}) {
      ASSERT_TRUE(SameBits(Reduced(Weighted(ReduceOf(form), resident_weights)), sums))
          << Describe(form) << " of length " << length;
      ASSERT_TRUE(SameBits(Normalized(Weighted(NormalizeOf(form), resident_weights)).normalized(),
                           normalized))
          << Describe(form);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, VectorBitsTest,
                         testing::Values(DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                         DType::kInt8),
                         [](const auto& info) { return NameOf(info.param); });

// `count` requests of mixed shapes, axes and dtypes that share an accumulator.
template <typename Make>
auto MixedRequests(int count, int64_t longest, Make make) {
  constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  const std::vector<int64_t> lengths = RandomInts(count, 1, 800, 3);
  std::vector<decltype(make(0, {}, {}))> requests;
  for (int i = 0; i < count; ++i) {
    const int64_t length = i % 16 == 0 ? longest - i : lengths[i];
    const int64_t rows = 1 + i % 5;
    const DType dtype = kDTypes[i % 3];
    if (i % 4 == 1) {
      requests.push_back(make(i, Random(dtype, {length, rows}, i), AlongAxis(0)));
    } else if (i % 4 == 2) {
      requests.push_back(
          make(i, Random(dtype, {length + rows}, i), AlongLengths({rows, 0, length})));
    } else {
      requests.push_back(make(i, Random(dtype, {rows, length}, i), {}));
    }
  }
  return requests;
}

std::vector<v1::ReduceRequest> MixedReduces(int count, int64_t longest) {
  return MixedRequests(count, longest, [](int i, const v1::Tensor& input, const v1::Along& along) {
    return ReduceOf(input, kEveryOp[i % 7], along);
  });
}

std::vector<v1::NormalizeRequest> MixedNormalizes(int count, int64_t longest) {
  return MixedRequests(count, longest, [](int i, const v1::Tensor& input, const v1::Along& along) {
    return NormalizeOf(input, kEveryNorm[i / 3 % 3], along);
  });
}

// Sends random selections of `requests` together, and compares each reply with the one it got
// alone.
template <typename Request>
void ExpectSameInBatches(const std::vector<Request>& requests, int batches, int batch_size) {
  TestServer& server = TestServer::Shared();
  std::vector<std::string> alone;
  for (const Request& request : requests) {
    const auto reply = server.Call(request);
    ASSERT_TRUE(IsOk(reply));
    alone.push_back(reply->SerializeAsString());
  }
  std::vector<int> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(4);
  for (int round = 0; round < batches; ++round) {
    std::shuffle(order.begin(), order.end(), random);
    std::vector<Request> batch;
    for (int i = 0; i < batch_size; ++i) batch.push_back(requests[order[i]]);
    const auto replies = server.CallTogether(batch);
    for (int i = 0; i < batch_size; ++i) {
      ASSERT_TRUE(IsOk(replies[i]));
      ASSERT_TRUE(replies[i]->SerializeAsString() == alone[order[i]])
          << "request " << order[i] << ", " << Describe(batch[i].input()) << ", in batch " << round;
    }
  }
}

template <typename Request>
void ExpectOneLaunch(const std::vector<Request>& requests, const std::string& operation) {
  TestServer& server = TestServer::Shared();
  const std::string label = "operation=\"" + operation + "\"";
  const double before = server.Metric("vecreduce_kernel_launches_total", label);
  for (const auto& reply : server.CallTogether(requests)) ASSERT_TRUE(IsOk(reply));
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total", label) - before, 1);
}

TEST(VectorBatchTest, ReduceHasTheSameBitsIn100ShuffledBatches) {
  ExpectSameInBatches(MixedReduces(40, 20'000), 100, 12);
}

TEST(VectorBatchTest, NormalizeHasTheSameBitsIn100ShuffledBatches) {
  ExpectSameInBatches(MixedNormalizes(40, 20'000), 100, 12);
}

TEST(VectorBatchTest, SixtyFourReducesMakeOneLaunch) {
  ExpectOneLaunch(MixedReduces(64, 1'000), "Reduce");
}

TEST(VectorBatchTest, SixtyFourNormalizesMakeOneLaunch) {
  ExpectOneLaunch(MixedNormalizes(64, 1'000), "Normalize");
}

TEST(VectorBatchTest, LaunchesForResidentRowsDoNotGrowWithTheBatch) {
  TestServer& server = TestServer::Shared();
  v1::Tensor rows = Resident(Random(DType::kInt8, {50, 30}, 5));
  *rows.mutable_take() = Resident(RawInts(DType::kInt32, {3}, {7, 49, 0}));
  const auto launches_for = [&](int count) {
    const double before = server.Metric("vecreduce_kernel_launches_total");
    for (const auto& reply : server.CallTogether(std::vector(count, NormalizeOf(rows)))) {
      EXPECT_TRUE(IsOk(reply));
    }
    return server.Metric("vecreduce_kernel_launches_total") - before;
  };
  const double alone = launches_for(1);
  EXPECT_GT(alone, 0);
  EXPECT_EQ(launches_for(32), alone);
}

TEST(VectorBatchTest, BadRequestsLeaveTheirBatchUnharmed) {
  const v1::Tensor input = Floats({1, 2, 3, 4});
  v1::Along sent_offsets;
  *sent_offsets.mutable_offsets() = Ints({0, 1'000'000'000, 4});
  v1::Along resident_offsets;
  *resident_offsets.mutable_offsets() = Resident(sent_offsets.offsets());
  v1::Tensor missing_row = Resident(input);
  *missing_row.mutable_take() = Resident(Ints({0, -1'000'000'000}));

  const std::vector<v1::ReduceRequest> bad = {
      ReduceOf(input, v1::OP_SUM, sent_offsets), ReduceOf(input, v1::OP_SUM, resident_offsets),
      ReduceOf(missing_row), ReduceOf(input, v1::OP_SUM, AlongAxis(1)),
      Weighted(ReduceOf(input), Resident(Doubles({1, 1, 1e39, 1})))};
  std::vector<v1::ReduceRequest> requests;
  for (const v1::ReduceRequest& request : bad) {
    requests.push_back(request);
    requests.push_back(ReduceOf(Floats({1, static_cast<float>(requests.size())})));
  }
  const auto replies = TestServer::Shared().CallTogether(requests);
  for (size_t i = 0; i < replies.size(); i += 2) {
    EXPECT_TRUE(Fails(replies[i], absl::StatusCode::kInvalidArgument)) << i;
    ASSERT_TRUE(IsOk(replies[i + 1]));
    EXPECT_TRUE(Near(replies[i + 1]->values(), {i + 2.0}));
  }
}

}  // namespace
}  // namespace vecreduce::test::vector_bits_test
