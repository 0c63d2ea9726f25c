// The ParseCost of a request's bytes must agree with what protobuf makes of them.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "server/api/tensor_codec.h"
#include "server/grpc/serialization.h"
#include "tests/support/random_calls.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::parse_cost_test {
namespace {

api::ParseCost CostOf(const std::string& text, const google::protobuf::Descriptor& type) {
  const size_t half = text.size() / 2;
  const grpc::Slice slices[] = {grpc::Slice(text.substr(0, half)), grpc::Slice(text.substr(half))};
  grpc::ByteBuffer bytes(slices, 2);
  return rpc::ParseCostOf(bytes, type);
}

std::string NextCall(RandomCalls& calls, int turn) {
  v1::StreamRequest request;
  request.set_id(turn);
  if (turn % 5 == 0) *request.mutable_normalize() = calls.Next<v1::NormalizeRequest>();
  if (turn % 5 == 1) *request.mutable_reduce_by_key() = calls.Next<v1::ReduceByKeyRequest>();
  if (turn % 5 == 2) *request.mutable_arg_max() = calls.Next<v1::ArgMaxRequest>();
  if (turn % 5 == 3) *request.mutable_similarity() = calls.Next<v1::SimilarityRequest>();
  if (turn % 5 == 4) *request.mutable_reduce() = calls.Next<v1::ReduceRequest>();
  return request.SerializeAsString();
}

TEST(ParseCostTest, TheBoundOnParsingCoversEveryForm) {
  constexpr int kCount = 10'000;
  std::vector<v1::NormalizeRequest> requests(6);
  *requests[0].mutable_input() = Ints(std::vector<int64_t>(kCount, 1));
  *requests[1].mutable_weights()->mutable_take() = Floats(std::vector<float>(kCount));
  *requests[2].mutable_along()->mutable_offsets() = Doubles(std::vector<double>(kCount));
  for (int i = 0; i < kCount; ++i) {
    (*requests[3].mutable_output()->mutable_store())[std::to_string(i)] = "";
    requests[4].GetReflection()->MutableUnknownFields(&requests[4])->AddVarint(9, 0);
  }
  requests[5].mutable_input()->mutable_data()->resize(kCount);
  for (const v1::NormalizeRequest& request : requests) {
    const std::string text = request.SerializeAsString();
    const int64_t bound = CostOf(text, *request.GetDescriptor()).bytes;
    v1::NormalizeRequest parsed;
    ASSERT_TRUE(parsed.ParseFromString(text));
    EXPECT_GE(bound, parsed.SpaceUsedLong());
    EXPECT_LE(bound, 10 * parsed.SpaceUsedLong());
  }
}

TEST(ParseCostTest, ValidCallsAreKnown) {
  RandomCalls calls(1, {.max_length = 8});
  for (int turn = 0; turn < 200; ++turn) {
    EXPECT_TRUE(CostOf(NextCall(calls, turn), *v1::StreamRequest::descriptor()).known) << turn;
  }
}

TEST(ParseCostTest, NothingUnknownPassesAsKnown) {
  RandomCalls calls(2, {.max_length = 2});
  std::mt19937 random(2);
  int unknown = 0;
  for (int turn = 0; turn < 200; ++turn) {
    const std::string valid = NextCall(calls, turn);
    for (int change = 0; change < 100; ++change) {
      std::string text = valid;
      text[random() % text.size()] = static_cast<char>(random());
      const bool known = CostOf(text, *v1::StreamRequest::descriptor()).known;
      v1::StreamRequest parsed;
      if (!parsed.ParseFromString(text) || api::CheckKnown(parsed).ok()) continue;
      ++unknown;
      ASSERT_FALSE(known) << parsed.DebugString();
    }
  }
  EXPECT_GT(unknown, 200);
}

}  // namespace
}  // namespace vecreduce::test::parse_cost_test
