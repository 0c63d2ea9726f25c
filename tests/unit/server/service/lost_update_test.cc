// A call that reads the tensor which it writes must not undo a write that came in between.
#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include <chrono>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "tests/support/engine_rig.h"

namespace vecreduce::service::lost_update_test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

constexpr const char* kAppend = "append: true rows {ints: 7}";
constexpr const char* kOverwrite = "at_rows {ints: 0} rows {ints: 7}";
constexpr const char* kReplace = "rows {ints: [1, 0]}";  // with what "x" starts as

// Every test is about the tensor "x".
class LostUpdateTest : public testing::Test {
 protected:
  void Put(const std::string& fields, const std::string& name = "x") {
    auto request = Parse<v1::PutRequest>(fields);
    request.set_name(name);
    v1::PutResponse response;
    EXPECT_EQ(service_.Call(request, response), absl::OkStatus()) << fields;
  }

  // Its elements, shape and version, or nothing.
  std::string State(const std::string& name = "x") {
    v1::GetRequest request;
    request.set_name(name);
    v1::GetResponse response;
    return service_.Call(request, response).ok() ? response.ShortDebugString() : "";
  }

  std::vector<int64_t> Elements(const std::string& name = "x") {
    const v1::Tensor rows = Parse<v1::GetResponse>(State(name)).rows();
    return {rows.ints().begin(), rows.ints().end()};
  }

  // Every kind of write, each of which keeps what it left in `left_`.
  std::vector<std::function<void()>> Rivals() {
    std::vector<std::function<void()>> rivals;
    for (const char* fields : {kAppend, kOverwrite, kReplace}) rivals.push_back(Rival(fields));
    rivals.emplace_back([this] {
      EXPECT_TRUE(rig_.store->Delete("x").ok());
      left_ = "";
    });
    return rivals;
  }

  std::function<void()> Rival(const char* fields) {
    return [this, fields] {
      Put(fields);
      left_ = State();
    };
  }

  // A Put of these messages, whose stream ends after `meanwhile`.
  absl::Status PutAround(const std::string& first, const std::function<void()>& meanwhile,
                         const std::string& second = "") {
    const auto request = Parse<v1::PutRequest>("name: 'x' " + first);
    const Caller caller;
    const auto put = service_.OpenSession(service_.MethodFor(request), caller);
    EXPECT_EQ(put->Take(request), absl::OkStatus()) << first;
    meanwhile();
    EXPECT_EQ(put->Take(Parse<v1::PutRequest>(second)), absl::OkStatus()) << second;
    v1::PutResponse response;
    return put->Reply(response).status();
  }

  // A Reduce that waits in the queue during `meanwhile`.
  absl::Status ReduceAround(const std::string& text, const std::function<void()>& meanwhile) {
    rig_.engine->Pause();
    auto status = std::async(std::launch::async, [&] {
      v1::ReduceResponse response;
      return service_.Call(Parse<v1::ReduceRequest>(text), response);
    });
    while (rig_.engine->waiting() == 0 &&
           status.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout) {
    }
    meanwhile();
    rig_.engine->Resume();
    return status.get();
  }

  test::EngineRig rig_;
  Service& service_ = *rig_.service;
  std::string left_;
};

TEST_F(LostUpdateTest, APutThatReadItsOwnTensorYieldsToAnyWrite) {
  Put("rows {ints: [5, 6]}", "other");
  for (const char* first :
       {"rows {name: 'x'}", "rows {name: 'x' take {ints: 1}}", "rows {name: 'x'} append: true",
        "rows {name: 'x'} at_rows {ints: [1, 0]}", "rows {name: 'other' take {name: 'x'}}",
        "rows {ints: [5, 6]} at_rows {name: 'x'}",
        "rows {ints: [5, 6]} at_rows {name: 'order' take {name: 'x'}}"}) {
    SCOPED_TRACE(first);
    Put("rows {ints: [0, 1]}", "order");
    for (const auto& rival : Rivals()) {
      Put(kReplace);
      const absl::Status status = PutAround(first, rival);
      EXPECT_EQ(status.code(), StatusCode::kAborted);
      EXPECT_THAT(std::string(status.message()), HasSubstr("read \"x\" at version"));
      EXPECT_EQ(State(), left_);
    }
    Put(kReplace);
    EXPECT_EQ(PutAround(first, [&] { Put(kAppend, "other"); }), absl::OkStatus());
  }
}

TEST_F(LostUpdateTest, APutDependsOnTheFirstVersionThatItRead) {
  Put(kReplace);
  EXPECT_EQ(PutAround("rows {name: 'x'}", Rival(kAppend), "rows {name: 'x'}").code(),
            StatusCode::kAborted);
  EXPECT_EQ(PutAround("rows {ints: 5}", Rival(kAppend), "rows {name: 'x'}"), absl::OkStatus());
  EXPECT_THAT(Elements(), ElementsAre(5, 1, 0, 7, 7));
}

TEST_F(LostUpdateTest, AWriteThatDidNotReadItsTensorGoesAhead) {
  Put("rows {ints: [5, 6]}", "other");
  Put(kReplace);
  EXPECT_EQ(PutAround("append: true rows {name: 'other'}", Rival(kAppend)), absl::OkStatus());
  EXPECT_THAT(Elements(), ElementsAre(1, 0, 7, 5, 6));
  EXPECT_EQ(ReduceAround("input {name: 'x'} output {store {key: 'values' value: 'other'}}",
                         [&] {
                           Put(kAppend);
                           Put(kAppend, "other");
                         }),
            absl::OkStatus());
  EXPECT_THAT(Elements("other"), ElementsAre(19));
}

TEST_F(LostUpdateTest, AResultYieldsToAWriteAfterItsCallArrived) {
  Put("rows {ints: [5, 6]}", "other");
  for (const std::string inputs : {"input {name: 'x'}", "input {name: 'other'} weights {name: 'x'}",
                                   "input {name: 'other' take {name: 'x'}}"}) {
    const std::string call = inputs + " output {store {key: 'values' value: 'x'}}";
    for (const char* fields : {kAppend, kReplace}) {
      Put(kReplace);
      EXPECT_EQ(ReduceAround(call, Rival(fields)).code(), StatusCode::kAborted) << inputs;
      EXPECT_EQ(State(), left_);
    }
  }
}

TEST_F(LostUpdateTest, AResultIncludesRowsOverwrittenBeforeItsBatch) {
  Put(kReplace);
  EXPECT_EQ(ReduceAround("input {name: 'x'} output {store {key: 'values' value: 'x'}}",
                         Rival(kOverwrite)),
            absl::OkStatus());
  EXPECT_THAT(Elements(), ElementsAre(7));
}

TEST_F(LostUpdateTest, AResultYieldsToAWriteAfterItsBatchHasRead) {
  for (const auto& rival : Rivals()) {
    Put(kReplace);
    test::EchoJob& job = rig_.NewJob();
    job.pins = {rig_.store->Find("x")};
    job.output.store = {{"counts", "aside"}, {"values", "x"}};
    job.also = [&](ops::Batch& batch) {
      batch.Emit(job, "counts", DType::kInt64, {0});
      batch.DoneReading();
      rival();
    };
    EXPECT_EQ(rig_.Submit(job).Code(), StatusCode::kAborted);
    EXPECT_EQ(State(), left_);
    EXPECT_EQ(State("aside"), "");
  }
}

TEST_F(LostUpdateTest, AnAbortedWriteMayBeMadeAgainUnderItsId) {
  Put(kReplace);
  const std::string doubling = "rows {name: 'x'} append: true write_id: 'double'";
  EXPECT_EQ(PutAround(doubling, Rival(kAppend)).code(), StatusCode::kAborted);
  // Overtaken by its own retry, it has happened, and must not say otherwise.
  EXPECT_EQ(PutAround(doubling, Rival(doubling.c_str())), absl::OkStatus());
  EXPECT_THAT(Elements(), ElementsAre(1, 0, 7, 1, 0, 7));
}

}  // namespace
}  // namespace vecreduce::service::lost_update_test
