// The C++ client against a real server.
#include "vecreduce/client.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::client::client_test {
namespace {

using absl::StatusCode;
using test::Fails;
using test::IsOk;
using test::TestServer;
using testing::ElementsAre;
using testing::FloatEq;

constexpr auto kInvalid = StatusCode::kInvalidArgument;

Client Connect(const ClientOptions& options = {}, TestServer& server = TestServer::Shared()) {
  return Client::Connect(server.address(), options).value();
}

std::vector<float> FloatsOf(const v1::Tensor& tensor) { return ToVector<float>(tensor).value(); }
std::vector<int64_t> IntsOf(const v1::Tensor& tensor) { return ToVector<int64_t>(tensor).value(); }

// Its norm is 5 × `scale`.
v1::NormalizeRequest Triangle(int scale = 1) {
  v1::NormalizeRequest request;
  *request.mutable_input() = MakeTensor({3 * scale, 4 * scale});
  return request;
}

TEST(ClientTensorTest, BuildsWhatAnIndependentReaderExpects) {
  EXPECT_TRUE(test::SameBits(MakeTensor({1.5, 2.5}, {2, 1}),
                             test::Raw(DType::kFloat64, {2, 1}, {1.5, 2.5})));
  const std::array<int8_t, 2> bytes = {-1, 7};
  EXPECT_TRUE(test::SameBits(MakeTensor(bytes, {2}), test::RawInts(DType::kInt8, {2}, {-1, 7})));
  const std::vector floats = {1.0F, -2.0F};
  EXPECT_EQ(Convert(View(floats), v1::DATA_TYPE_FLOAT16)->data(), std::string("\0\x3c\0\xc0", 4));
  EXPECT_EQ(Convert(View(floats), v1::DATA_TYPE_BFLOAT16)->data(),
            std::string("\x80\x3f\0\xc0", 4));
}

TEST(ClientTensorTest, ReadsEveryDTypeRawOrListed) {
  for (const DType dtype : test::kAllDTypes) {
    const v1::Tensor raw = test::Random(dtype, {3, 5}, 1);
    EXPECT_EQ(ToVector<double>(raw).value(), test::ToDoubles(raw)) << NameOf(dtype);
    EXPECT_EQ(ToVector<double>(test::AsList(raw)).value(), test::ToDoubles(raw)) << NameOf(dtype);
  }
  EXPECT_THAT(FloatsOf(test::Raw(DType::kFloat32, {0, 4}, {})), ElementsAre());
}

TEST(ClientTensorTest, RefusesWhatWouldChangeAValue) {
  EXPECT_TRUE(Fails(ToVector<int64_t>(MakeTensor({1.0, 2.5})), kInvalid, {"element 1", "2.5"}));
  EXPECT_TRUE(Fails(ToVector<int64_t>(MakeTensor({0x1p63})), kInvalid, {"INT64"}));
  EXPECT_TRUE(Fails(ToVector<int32_t>(MakeTensor({std::nan("")})), kInvalid));
  EXPECT_TRUE(Fails(ToVector<uint8_t>(MakeTensor({-1})), kInvalid, {"UINT8"}));
  EXPECT_TRUE(Fails(Convert(View(std::vector{7e4F}), v1::DATA_TYPE_FLOAT16), kInvalid));
  EXPECT_THAT(IntsOf(MakeTensor({-0x1p63})), ElementsAre(std::numeric_limits<int64_t>::min()));
}

TEST(ClientTensorTest, SaysWhyThereAreNoElements) {
  EXPECT_TRUE(Fails(ToVector<float>(Resident("docs")), StatusCode::kFailedPrecondition, {"docs"}));
  EXPECT_TRUE(Fails(ToVector<float>(v1::Tensor()), kInvalid, {"not set"}));
  EXPECT_TRUE(Fails(ToVector<float>(MakeTensor({1.0F}, {2, 2})), kInvalid, {"[2, 2]"}));
}

TEST(ClientTest, MakesEveryReductionCall) {
  const Client client = Connect();
  const v1::Tensor rows = MakeTensor({1.0F, 0.0F, 1.0F, 1.0F, 0.0F, 9.0F}, {3, 2});
  EXPECT_THAT(FloatsOf(client.Normalize(Triangle()).value().normalized()),
              ElementsAre(FloatEq(0.6F), FloatEq(0.8F)));
  v1::ReduceRequest reduce;
  *reduce.mutable_input() = rows;
  EXPECT_THAT(FloatsOf(client.Reduce(reduce).value().values()), ElementsAre(1, 2, 9));
  v1::ReduceByKeyRequest by_key;
  *by_key.mutable_values() = rows;
  *by_key.mutable_keys() = MakeTensor({7, 3, 7});
  EXPECT_THAT(FloatsOf(client.ReduceByKey(by_key).value().values()), ElementsAre(1, 1, 1, 9));
  v1::ArgMaxRequest arg_max;
  *arg_max.mutable_input() = rows;
  EXPECT_THAT(IntsOf(client.ArgMax(arg_max).value().indices()), ElementsAre(0, 0, 1));
  EXPECT_THAT(IntsOf(client.Search(MakeTensor({0.0F, 1.0F}), rows, 2).value().indices()),
              ElementsAre(2, 1));
  EXPECT_THAT(client.GetInfo().value().backend(), testing::AnyOf("cpu", "cuda"));
}

TEST(ClientTest, ClustersAndScoresFeatures) {
  const Client client = Connect();
  const v1::Tensor rows = MakeTensor({1.0F, 0.0F, 9.0F, 1.0F, 0.0F, 9.0F}, {3, 2});
  v1::ClusterRequest cluster;
  *cluster.mutable_input() = rows;
  cluster.set_num_clusters(2);
  EXPECT_THAT(IntsOf(client.Cluster(cluster).value().labels()), ElementsAre(0, 0, 1));
  v1::ScoreFeaturesRequest features;
  *features.mutable_samples() = rows;
  *features.mutable_high() = MakeTensor({0, 1}, {2, 1});
  *features.mutable_low() = MakeTensor({1, 0}, {2, 1});
  EXPECT_THAT(IntsOf(client.ScoreFeatures(features).value().errors()), ElementsAre(1, 2));
}

TEST(ClientTest, CarriesMessagesPastGrpcsDefaultLimit) {
  v1::NormalizeRequest request;
  *request.mutable_input() = MakeTensor(std::vector(5 << 18, 3.0F), {5 << 10, 256});
  const Client client = Connect();
  const std::vector expected(5 << 18, 1.0F / 16);
  EXPECT_TRUE(FloatsOf(client.Normalize(request).value().normalized()) == expected);
  Stream stream = client.OpenStream().value();
  EXPECT_TRUE(FloatsOf(stream.Async(request).get().value().normalized()) == expected);
}

TEST(ClientTest, GivesEachAsynchronousCallItsOwnReply) {
  const Client client = Connect();
  std::vector<std::future<Result<v1::NormalizeRequest>>> replies(100);
  for (int i = 0; i < 100; ++i) replies[i] = client.Async(Triangle(i));
  auto bad = client.Async(v1::NormalizeRequest());
  for (int i = 0; i < 100; ++i) {
    EXPECT_THAT(FloatsOf(replies[i].get().value().norms()), ElementsAre(5 * i));
  }
  EXPECT_TRUE(Fails(bad.get(), kInvalid, {"input"}));
}

TEST(ClientTest, ACallbackMayMakeABlockingCall) {
  std::promise<absl::Status> inner;
  const Client client = Connect();
  client.Async(Triangle(),
               [&](const auto&) { inner.set_value(client.Normalize(Triangle()).status()); });
  EXPECT_TRUE(IsOk(inner.get_future().get()));
}

TEST(ClientTest, DeadlinesStopsAndDestructionEndWaitingCalls) {
  TestServer server;
  server.PauseBatching();
  std::future<Result<v1::NormalizeRequest>> abandoned;
  std::future<Result<v1::NormalizeRequest>> streamed;
  {
    const Client client = Connect({}, server);
    std::stop_source stop;
    auto stopped = client.Async(Triangle(), {.stop = stop.get_token()});
    abandoned = client.Async(Triangle());
    Stream stream = client.OpenStream().value();
    streamed = stream.Async(Triangle());
    server.AwaitQueued(3);
    stop.request_stop();
    EXPECT_TRUE(Fails(stopped.get(), StatusCode::kCancelled));
    EXPECT_TRUE(Fails(client.GetInfo({.stop = stop.get_token()}), StatusCode::kCancelled));
    EXPECT_TRUE(Fails(client.Normalize(Triangle(), {.timeout = absl::Milliseconds(20)}),
                      StatusCode::kDeadlineExceeded));
  }
  EXPECT_TRUE(Fails(abandoned.get(), StatusCode::kCancelled));
  EXPECT_TRUE(Fails(streamed.get(), StatusCode::kCancelled));
  server.ResumeBatching();
}

TEST(ClientTest, NamesBadOptions) {
  const std::string address = TestServer::Shared().address();
  EXPECT_TRUE(Fails(Client::Connect("http://" + address), kInvalid, {"HOST:PORT"}));
  EXPECT_TRUE(Fails(Client::Connect(address, {.token = "secret\n"}), kInvalid, {"token"}));
  EXPECT_TRUE(Fails(Connect().GetInfo({.route = "a\r\nb: c"}), kInvalid, {"route"}));
  EXPECT_TRUE(Fails(Client::Connect(address, {.tls = TlsOptions{.ca_file = "missing.pem"}}),
                    StatusCode::kNotFound, {"missing.pem"}));
}

TEST(ClientStoreTest, MovesATensorThatNoMessageCouldHold) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_message_bytes = 3 << 20;
  TestServer server(options);
  const Client client = Connect({}, server);
  std::vector<float> values(size_t{5003} * 384);
  std::iota(values.begin(), values.end(), 0.0F);
  EXPECT_THAT(client.PutAsync("big", View(values, {5003, 384})).get().value().shape(),
              ElementsAre(5003, 384));
  const v1::Tensor back = client.GetAsync("big").get().value();
  EXPECT_THAT(back.shape(), ElementsAre(5003, 384));
  EXPECT_TRUE(FloatsOf(back) == values);
  EXPECT_EQ(client.List().value().at(0).name(), "big");
  EXPECT_TRUE(IsOk(client.Delete("big")));
  EXPECT_TRUE(Fails(client.Get("big"), StatusCode::kNotFound, {"big"}));
}

TEST(ClientStoreTest, SplitsEveryFormOfTensor) {
  const v1::Tensor raw = test::Random(DType::kFloat16, {7, 2, 3}, 1);
  const v1::Tensor empty = test::Raw(DType::kInt32, {0, 4}, {});
  for (const int64_t block_bytes : {1, 40}) {
    const Client client = Connect({.block_bytes = block_bytes});
    for (const v1::Tensor& form : {raw, test::AsList(raw), test::AsColumnMajor(raw)}) {
      ASSERT_TRUE(IsOk(client.Put("client-forms", form)));
      EXPECT_TRUE(test::SameBits(client.Get("client-forms").value(), raw));
    }
    ASSERT_TRUE(IsOk(client.Put("client-forms", empty)));
    EXPECT_TRUE(test::SameBits(client.Get("client-forms").value(), empty));
  }
}

TEST(ClientStoreTest, AppendsUpdatesAndTakes) {
  const Client client = Connect({.block_bytes = 1});
  const std::string name = "client-rows";
  ASSERT_TRUE(IsOk(client.Put(name, MakeTensor({1, 2}), {.ttl = absl::Seconds(90.5)})));
  ASSERT_TRUE(IsOk(client.Put(name, MakeTensor({3, 4}), {.append = true, .if_rows = 2})));
  EXPECT_TRUE(Fails(client.Put(name, MakeTensor({3, 4}), {.append = true, .if_rows = 2}),
                    StatusCode::kFailedPrecondition));
  ASSERT_TRUE(
      IsOk(client.Put(name, MakeTensor({40, 10}), {.at_rows = std::vector<int64_t>{3, 0}})));
  EXPECT_THAT(IntsOf(client.Get(name).value()), ElementsAre(10, 2, 3, 40));
  const std::vector<int64_t> take = {3, 1};
  EXPECT_THAT(IntsOf(client.Get(name, {.take = take}).value()), ElementsAre(40, 2));
  v1::ReduceRequest sum;
  *sum.mutable_input() = Resident(name, take);
  EXPECT_THAT(IntsOf(client.Reduce(sum).value().values()), ElementsAre(42));
}

TEST(ClientStoreTest, TheCallersErrorEndsATransferAndChangesNothing) {
  const Client client = Connect();
  ASSERT_TRUE(IsOk(client.Put("client-kept", MakeTensor({1, 2}))));
  const auto block = [](int64_t index) -> absl::StatusOr<v1::Tensor> {
    if (index == 2) return absl::DataLossError("bad disk");
    return MakeTensor({9});
  };
  EXPECT_TRUE(Fails(client.PutBlocks("client-kept", 3, block), StatusCode::kDataLoss));
  EXPECT_TRUE(
      Fails(client.GetBlocks("client-kept", [](const auto&) { return absl::AbortedError("no"); }),
            StatusCode::kAborted));
  EXPECT_THAT(IntsOf(client.Get("client-kept").value()), ElementsAre(1, 2));
}

TEST(ClientStreamTest, MatchesRepliesToCallsAndOutlivesAnError) {
  Stream stream = Connect().OpenStream().value();
  auto bad = stream.Async(v1::ArgMaxRequest());
  std::atomic<int> right = 0;
  for (int i = 0; i < 500; ++i) {
    stream.Async(Triangle(i), [&right, i](const Result<v1::NormalizeRequest>& reply) {
      if (reply.ok() && reply->norms().floats(0) == static_cast<float>(5 * i)) ++right;
    });
  }
  EXPECT_TRUE(IsOk(stream.Close()));
  EXPECT_EQ(right, 500);
  EXPECT_TRUE(Fails(bad.get(), kInvalid, {"input"}));
  EXPECT_TRUE(Fails(stream.Async(Triangle()).get(), StatusCode::kFailedPrecondition, {"closed"}));
}

TEST(ClientStreamTest, KeepsTheOrderOfCallsThatStore) {
  Stream stream = Connect().OpenStream().value();
  v1::NormalizeRequest first = Triangle();
  (*first.mutable_output()->mutable_store())["normalized"] = "client-unit";
  v1::ReduceRequest second;
  *second.mutable_input() = Resident("client-unit");
  stream.Async(first);
  EXPECT_THAT(FloatsOf(stream.Async(second).get().value().values()), ElementsAre(FloatEq(1.4F)));
}

TEST(ClientWriteTest, WhatOneServerDescribedIsNotTakenForAnothersTensor) {
  TestServer other_server;
  const Client client = Connect();
  const Client other = Connect({}, other_server);
  const v1::TensorInfo info =
      client.Put("described", MakeTensor({3, 4}, {1, 2}), {.columns = {"x", "y"}}).value();
  EXPECT_THAT(info.columns(), ElementsAre("x", "y"));
  EXPECT_TRUE(Fails(other.Put("described", MakeTensor({1}), {.append = true, .if_exists = true}),
                    StatusCode::kNotFound));
  ASSERT_TRUE(IsOk(other.Put("described", MakeTensor({1}))));

  EXPECT_TRUE(Fails(other.Put("described", ResidentAsOf(info)), StatusCode::kAborted, {"version"}));
  EXPECT_TRUE(Fails(other.Get("described", {.version = info.version()}), StatusCode::kAborted));
  EXPECT_THAT(IntsOf(client.Get("described", {.version = info.version()}).value()),
              ElementsAre(3, 4));
  const PutOptions same_tensor{.append = true, .if_not_replaced_since = info.version()};
  EXPECT_TRUE(IsOk(client.Put("described", ResidentAsOf(info))));
  EXPECT_TRUE(Fails(client.Put("described", MakeTensor({5, 6}, {1, 2}), same_tensor),
                    StatusCode::kNotFound, {"another has taken its name"}));
}

TEST(ClientTest, WritesSearchesAndReadsATableInBlocks) {
  constexpr int64_t kRows = 1200;  // of 4 KiB, so that the download has several blocks too
  constexpr int64_t kWidth = 1024;
  std::vector<int64_t> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<float> vectors(kRows * kWidth);
  std::vector<std::string> tenants;
  for (const int64_t id : ids) {
    vectors[id * kWidth] = static_cast<float>(id);
    tenants.emplace_back(id % 2 == 0 ? "even" : "odd");
  }
  Rows rows = {{"id", Integers(ids)},
               {"v", Vectors(View(vectors, {kRows, kWidth}))},
               {"tenant", Texts(tenants)}};
  for (const int64_t row : {1, 1199}) rows["tenant"].add_missing(row);
  const Client client = Connect({.block_bytes = 1 << 20});
  ASSERT_TRUE(IsOk(client.Upsert("cpp", rows)));
  const auto all = client.GetRows("cpp").value().columns();
  EXPECT_EQ(FloatsOf(all.at("v").tensor()), vectors);
  EXPECT_THAT(all.at("tenant").missing(), ElementsAre(1, 1199));

  const absl::Time now = absl::FromUnixMicros(1'700'000'000'000'001);
  ASSERT_TRUE(IsOk(client.Update("cpp", {{"id", Integers({3, 4})},
                                         {"tags", TextLists({{"a", "b"}, {}})},
                                         {"seen", Timestamps({now, now})},
                                         {"ok", Booleans({true, false})},
                                         {"price", Numbers({0.5, 2})}})));
  const auto count = [&](const v1::Condition& where) {
    return client.CountRows("cpp", where).value();
  };
  EXPECT_EQ(count(All({Contains("tags", "b"), Eq("seen", now), Eq("ok", true), Lt("price", 0.6)})),
            1);
  EXPECT_EQ(count(Any({Exists("tenant", false), Not(Gt("id", 0))})), 3);
  EXPECT_EQ(count(Any({})), 0);

  const v1::Tensor query = MakeTensor(std::vector(kWidth, 1.0F));
  const v1::Condition where = All({Eq("tenant", "odd"), NotIn("id", Integers({1197}))});
  EXPECT_THAT(
      client.Search(query, ColumnOf("cpp", "v"), 2, where, v1::METRIC_DOT).value().ids().integers(),
      ElementsAre(1195, 1193));

  EXPECT_TRUE(Fails(client.Upsert("cpp", {{"id", Integers({1})}, {"tenant", Texts({"a", "b"})}}),
                    kInvalid, {"tenant"}));
  EXPECT_TRUE(Fails(client.DeleteRows("cpp", All({})), kInvalid));
  EXPECT_EQ(client.DeleteRows("cpp", Integers({0, 5000})).value(), 1);
  EXPECT_EQ(client.DeleteRows("cpp", Gte("id", 100)).value(), 1100);
  EXPECT_EQ(client.ListTables().value().at(0).rows(), 99);
  EXPECT_TRUE(IsOk(client.DropTable("cpp")));
}

}  // namespace
}  // namespace vecreduce::client::client_test
