// Runs tests/data/reported-faults.json, whose format tests/data/README.md describes.
#include <google/protobuf/util/json_util.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::reported_faults_test {
namespace {

using Json = nlohmann::json;

// Outside the repository's root there are none, which GoogleTest reports as a failure.
const Json& Cases() {
  static const Json cases = Json::parse(std::ifstream("tests/data/reported-faults.json"), nullptr,
                                        /*allow_exceptions=*/false);
  return cases;
}

void ExpandTiles(Json& json) {
  if (!json.is_object()) return;
  if (!json.contains("tile")) {
    for (Json& member : json) ExpandTiles(member);
    return;
  }
  const Json& tile = json["tile"];
  Json::array_t list(json["count"].get<size_t>());
  for (size_t i = 0; i < list.size(); ++i) list[i] = tile[i % tile.size()];
  for (const auto& item : json["set"].items()) list.at(std::stoul(item.key())) = item.value();
  json = std::move(list);
}

void ExpectField(const v1::Tensor& actual, const Json& expected, const Json& fault) {
  const auto shape = expected.at("shape").get<std::vector<int64_t>>();
  EXPECT_EQ(ShapeOf(actual), Shape(shape.begin(), shape.end()));
  if (!IsFloat(DTypeOf(actual))) {
    EXPECT_EQ(ToInts(actual), expected.at("values").get<std::vector<int64_t>>());
    return;
  }
  std::vector<double> values;
  for (const Json& value : expected.at("values")) {
    values.push_back(value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>());
  }
  EXPECT_TRUE(Near(actual, values, fault.at("rtol"), fault.at("atol")));
}

template <typename Request>
void RunCase(const Json& fault) {
  Json json = fault.at("request");
  ExpandTiles(json);
  Request request;
  ASSERT_TRUE(google::protobuf::util::JsonStringToMessage(json.dump(), &request).ok());
  const auto reply = TestServer::Shared().Call(request);

  const Json& expect = fault.at("expect");
  if (expect.contains("code")) {
    EXPECT_EQ(absl::StatusCodeToString(reply.status().code()), expect["code"].get<std::string>());
    return;
  }
  ASSERT_TRUE(IsOk(reply));
  for (const auto& item : expect.items()) {
    SCOPED_TRACE(item.key());
    const auto* field = reply->GetDescriptor()->FindFieldByName(item.key());
    ASSERT_NE(field, nullptr);
    ExpectField(static_cast<const v1::Tensor&>(reply->GetReflection()->GetMessage(*reply, field)),
                item.value(), fault);
  }
}

class ReportedFaultTest : public testing::TestWithParam<size_t> {};

TEST_P(ReportedFaultTest, GetsTheRightAnswer) {
  const Json& fault = Cases()[GetParam()];
  SCOPED_TRACE(fault.at("kind").get<std::string>());
  const std::string rpc = fault.at("rpc");
  if (rpc == "Normalize") return RunCase<v1::NormalizeRequest>(fault);
  if (rpc == "Reduce") return RunCase<v1::ReduceRequest>(fault);
  if (rpc == "ReduceByKey") return RunCase<v1::ReduceByKeyRequest>(fault);
  if (rpc == "ArgMax") return RunCase<v1::ArgMaxRequest>(fault);
  if (rpc == "Similarity") return RunCase<v1::SimilarityRequest>(fault);
  if (rpc == "Cluster") return RunCase<v1::ClusterRequest>(fault);
  FAIL() << "no runner for " << rpc;
}

INSTANTIATE_TEST_SUITE_P(Each, ReportedFaultTest,
                         testing::Range<size_t>(0, Cases().is_array() ? Cases().size() : 0),
                         [](const auto& info) {
                           std::string name = Cases()[info.param].at("name");
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

}  // namespace
}  // namespace vecreduce::test::reported_faults_test
