// Whatever the bytes, DataLeftInPlace must agree with protobuf's own parser.
#include "server/grpc/parse_in_place.h"

#include <gtest/gtest.h>

#include <atomic>
#include <deque>
#include <random>
#include <string>
#include <vector>

namespace vecreduce::rpc {
namespace {

std::string RandomText(size_t size, std::mt19937& random) {
  std::string text(size, '\0');
  for (size_t i = 0; i < size; i += 61) text[i] = static_cast<char>(random());
  return text;
}

grpc::ByteBuffer Sliced(const std::string& wire, size_t longest, std::mt19937& random) {
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < wire.size(); at += slices.back().size()) {
    // The shortest slices hold their bytes inside themselves.
    slices.emplace_back(wire.substr(at, 1 + random() % (random() % 4 == 0 ? 8 : longest)));
  }
  return {slices.data(), slices.size()};
}

// Returns how many tensors had been left in place, or -1 if the bytes are no request.
int ExpectAgreement(const std::string& wire, size_t longest_slice, std::mt19937& random) {
  v1::StreamRequest expected;
  const bool valid = expected.ParseFromString(wire);
  v1::StreamRequest parsed;
  std::atomic<int64_t> total = 0;
  DataLeftInPlace in_place(total, INT64_MAX);
  {
    grpc::ByteBuffer bytes = Sliced(wire, longest_slice, random);
    EXPECT_EQ(in_place.Parse(bytes, parsed).ok(), valid);
  }
  if (!valid) return -1;
  for (const auto& [tensor, fragments] : in_place.data()) {
    std::string& data = *const_cast<v1::Tensor*>(tensor)->mutable_data();
    data.resize(TotalSize(fragments));
    FragmentReader(fragments).Read(reinterpret_cast<std::byte*>(data.data()), data.size());
  }
  EXPECT_TRUE(parsed.SerializeAsString() == expected.SerializeAsString());
  return static_cast<int>(in_place.data().size());
}

v1::StreamRequest Search(size_t query_bytes, size_t corpus_bytes, std::mt19937& random) {
  v1::StreamRequest request;
  request.set_id(random());
  v1::SimilarityRequest& search = *request.mutable_similarity();
  search.set_top_k(3);
  search.mutable_queries()->set_dtype(v1::DATA_TYPE_FLOAT32);
  search.mutable_queries()->set_data(RandomText(query_bytes, random));
  search.mutable_queries()->set_column_major(true);
  search.mutable_corpus()->mutable_take()->set_data(RandomText(corpus_bytes, random));
  return request;
}

TEST(ParseInPlaceTest, LongDataStaysWhereItIs) {
  std::mt19937 random(1);
  EXPECT_EQ(ExpectAgreement(Search(300'000, 400'000, random).SerializeAsString(), 30'000, random),
            2);
  EXPECT_EQ(ExpectAgreement(Search(300'000, 400, random).SerializeAsString(), 30'000, random), 1);
  EXPECT_EQ(ExpectAgreement(Search(200'000, 200'000, random).SerializeAsString(), 30'000, random),
            0);
}

TEST(ParseInPlaceTest, TinySlicesAreNotKept) {
  std::mt19937 random(2);
  EXPECT_EQ(ExpectAgreement(Search(300'000, 0, random).SerializeAsString(), 200, random), 0);
}

TEST(ParseInPlaceTest, RequestsPastTheLimitAreCopied) {
  std::mt19937 random(5);
  const std::string wire = Search(300'000, 0, random).SerializeAsString();
  std::atomic<int64_t> total = 0;
  std::deque<DataLeftInPlace> held;
  const auto data_bytes_after_parsing = [&] {
    grpc::ByteBuffer bytes = Sliced(wire, 30'000, random);
    v1::StreamRequest parsed;
    EXPECT_TRUE(held.emplace_back(total, 700'000).Parse(bytes, parsed).ok());
    return parsed.similarity().queries().data().size();
  };
  EXPECT_EQ(data_bytes_after_parsing(), 1U);
  EXPECT_EQ(data_bytes_after_parsing(), 1U);
  EXPECT_EQ(data_bytes_after_parsing(), 300'000U);
  held.pop_front();
  EXPECT_EQ(data_bytes_after_parsing(), 1U);
  held.clear();
  EXPECT_EQ(total, 0);
}

TEST(ParseInPlaceTest, APaddedTagIsJudgedByProtobuf) {
  std::mt19937 random(6);
  v1::StreamRequest request = Search(300'000, 0, random);
  request.clear_id();
  const std::string wire = request.SerializeAsString();
  const auto padded = [&](int zeros) {
    return static_cast<char>(wire[0] | 0x80) + std::string(zeros, '\x80') + '\0' + wire.substr(1);
  };
  EXPECT_EQ(ExpectAgreement(padded(0), 30'000, random), 0);
  EXPECT_EQ(ExpectAgreement(padded(6), 30'000, random), -1);
}

// Joined messages merge, and a later field or member of a oneof replaces an earlier one.
TEST(ParseInPlaceTest, AMessageMayComeInParts) {
  std::mt19937 random(3);
  v1::StreamRequest other_call;
  other_call.mutable_normalize()->mutable_input()->set_data(RandomText(300'000, random));
  const std::vector<std::string> parts = {Search(300'000, 0, random).SerializeAsString(),
                                          Search(8, 270'000, random).SerializeAsString(),
                                          Search(8, 8, random).SerializeAsString(),
                                          other_call.SerializeAsString(),
                                          "\xf8\x07\x01",       // an unknown integer
                                          "\xfa\x07\x01x",      // an unknown string
                                          "\xfb\x07\xfc\x07"};  // an unknown group
  for (const std::string& first : parts) {
    for (const std::string& second : parts) {
      EXPECT_GE(ExpectAgreement(first + second, 30'000, random), 0);
    }
  }
}

TEST(ParseInPlaceTest, DamagedRequestsAreJudgedAsProtobufJudgesThem) {
  std::mt19937 random(4);
  const std::string whole = Search(270'000, 0, random).SerializeAsString();
  int refused = 0;
  int in_place = 0;
  for (int round = 0; round < 600; ++round) {
    // All the framing lies at the two ends.
    std::string wire = whole;
    const size_t offset = random() % 24;
    wire[round % 2 == 0 ? offset : wire.size() - 1 - offset] = static_cast<char>(random());
    if (round % 10 == 0) wire.resize(wire.size() - offset);
    const int found = ExpectAgreement(wire, 30'000, random);
    refused += found < 0 ? 1 : 0;
    in_place += found > 0 ? 1 : 0;
  }
  EXPECT_GT(refused, 100);
  EXPECT_GT(in_place, 100);
}

}  // namespace
}  // namespace vecreduce::rpc
