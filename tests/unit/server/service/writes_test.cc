// Lifetimes, versions, write ids and column names, as callers see them.
#include <gmock/gmock.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/service/options.h"
#include "tests/support/engine_rig.h"
#include "tests/support/manual_clock.h"
#include "tests/support/temp_folder.h"

namespace vecreduce::service::writes_test {
namespace {

using absl::StatusCode;
using std::chrono::minutes;
using std::chrono::seconds;
using testing::ElementsAre;
using testing::IsEmpty;

// Rows of two.
v1::PutRequest PutOf(const std::string& name, const std::vector<float>& elements) {
  v1::PutRequest request;
  request.set_name(name);
  request.mutable_rows()->mutable_floats()->Assign(elements.begin(), elements.end());
  request.mutable_rows()->add_shape(std::ssize(elements) / 2);
  request.mutable_rows()->add_shape(2);
  return request;
}

v1::PutRequest AppendOf(const std::string& name, const std::vector<float>& elements) {
  v1::PutRequest request = PutOf(name, elements);
  request.set_append(true);
  return request;
}

v1::PutRequest WithTtl(v1::PutRequest request, seconds ttl) {
  request.mutable_ttl()->set_seconds(ttl.count());
  return request;
}

v1::PutRequest WithColumns(v1::PutRequest request, const std::vector<std::string>& columns) {
  request.mutable_columns()->Assign(columns.begin(), columns.end());
  return request;
}

v1::NormalizeRequest NormalizeOf(const std::string& input, const std::string& stored_as) {
  v1::NormalizeRequest request;
  request.mutable_input()->set_name(input);
  (*request.mutable_output()->mutable_store())["normalized"] = stored_as;
  return request;
}

class WritesTest : public testing::Test {
 protected:
  WritesTest() { Restart(); }

  void Restart() {
    service_.reset();
    service_ = Service::Open({.device = test::TestDeviceOptions(),
                              .store = {.data_dir = folder_.path(), .clock = &clock_},
                              .limits = {.max_resident_bytes = 1 << 20}})
                   .value();
  }

  StatusCode Call(const v1::PutRequest& request) { return service_->Call(request, put_).code(); }
  StatusCode Call(const v1::GetRequest& request) { return service_->Call(request, got_).code(); }
  StatusCode Call(const v1::NormalizeRequest& request) {
    return service_->Call(request, normalized_).code();
  }
  StatusCode Delete(const std::string& name, const std::string& write_id = "") {
    v1::DeleteRequest request;
    request.set_name(name);
    request.set_write_id(write_id);
    v1::DeleteResponse response;
    return service_->Call(request, response).code();
  }

  std::vector<float> Elements(const std::string& name) {
    v1::GetRequest request;
    request.set_name(name);
    Call(request);
    return {got_.rows().floats().begin(), got_.rows().floats().end()};
  }

  // Without a name if there is none.
  v1::TensorInfo Info(const std::string& name) {
    v1::ListRequest request;
    request.add_names(name);
    v1::ListResponse response;
    EXPECT_TRUE(service_->Call(request, response).ok());
    EXPECT_LE(response.tensors_size(), 1);
    return response.tensors().empty() ? v1::TensorInfo() : response.tensors(0);
  }

  bool Exists(const std::string& name) { return Info(name).name() == name; }

  const test::TempFolder folder_;
  test::ManualClock clock_;
  std::unique_ptr<Service> service_;
  // The last replies.
  v1::PutResponse put_;
  v1::GetResponse got_;
  v1::NormalizeResponse normalized_;
};

TEST_F(WritesTest, AnUploadIsDurableUnlessItSaysOtherwise) {
  v1::PutRequest in_memory = PutOf("in-memory", {1, 2});
  in_memory.set_persist(false);
  for (const v1::PutRequest& request :
       {PutOf("plain", {0, 0}), PutOf("plain", {1, 2}), AppendOf("appended", {3, 4}), in_memory,
        PutOf("brief", {0, 0}), WithTtl(PutOf("brief", {1, 2}), seconds(5))}) {
    ASSERT_EQ(Call(request), StatusCode::kOk);
  }
  EXPECT_EQ(Info("brief").ttl().seconds(), 5);
  EXPECT_FALSE(Info("plain").has_ttl());
  const std::string id = service_->info().store_id();
  Restart();
  EXPECT_THAT(Elements("plain"), ElementsAre(1, 2));
  EXPECT_THAT(Elements("appended"), ElementsAre(3, 4));
  EXPECT_FALSE(Exists("in-memory"));
  EXPECT_FALSE(Exists("brief"));
  EXPECT_EQ(service_->info().store_id(), id);
  EXPECT_NE(test::EngineRig().service->info().store_id(),
            test::EngineRig().service->info().store_id());
}

TEST_F(WritesTest, AResultKeepsTheLifetimeOfWhatItReplaces) {
  ASSERT_EQ(Call(PutOf("docs", {0, 2})), StatusCode::kOk);
  ASSERT_EQ(Call(WithTtl(PutOf("hourly", {0, 2}), minutes(60))), StatusCode::kOk);
  for (const char* name : {"docs", "hourly", "new"}) {
    ASSERT_EQ(Call(NormalizeOf("docs", name)), StatusCode::kOk);
    EXPECT_EQ(normalized_.normalized().version(), Info(name).version());
  }
  v1::NormalizeRequest brief = NormalizeOf("docs", "brief");
  brief.mutable_output()->mutable_ttl()->set_seconds(3);
  ASSERT_EQ(Call(brief), StatusCode::kOk);

  for (const auto& [name, left] : {std::pair("brief", 3), {"new", 597}, {"hourly", 3000}}) {
    clock_.Advance(seconds(left - 1));
    EXPECT_TRUE(Exists(name)) << name;
    clock_.Advance(seconds(1));
    EXPECT_FALSE(Exists(name)) << name;
  }
  Restart();
  EXPECT_THAT(Elements("docs"), ElementsAre(0, 1));
}

TEST_F(WritesTest, AnAppendSetsOrKeepsTheTtlAndNeedNotStartAnew) {
  ASSERT_EQ(Call(WithTtl(PutOf("x", {1, 2}), seconds(5))), StatusCode::kOk);
  ASSERT_EQ(Call(WithTtl(AppendOf("x", {3, 4}), seconds(60))), StatusCode::kOk);
  v1::PutRequest append = AppendOf("x", {5, 6});
  append.set_if_exists(true);
  clock_.Advance(seconds(59));
  ASSERT_EQ(Call(append), StatusCode::kOk);
  clock_.Advance(seconds(60));
  EXPECT_EQ(Call(append), StatusCode::kNotFound);
  EXPECT_FALSE(Exists("x"));

  ASSERT_EQ(Call(PutOf("x", {1, 2})), StatusCode::kOk);
  EXPECT_EQ(Call(WithTtl(append, seconds(5))), StatusCode::kFailedPrecondition);
  append.set_persist(false);
  EXPECT_EQ(Call(append), StatusCode::kFailedPrecondition);
  EXPECT_THAT(Elements("x"), ElementsAre(1, 2));
}

TEST_F(WritesTest, EveryWayOfReadingCanInsistOnAVersion) {
  ASSERT_EQ(Call(PutOf("x", {3, 4})), StatusCode::kOk);
  v1::PutRequest overwrite = PutOf("x", {6, 8});
  overwrite.mutable_at_rows()->add_ints(0);
  for (const v1::PutRequest& write : {overwrite, AppendOf("x", {0, 1}), PutOf("x", {3, 4})}) {
    const uint64_t version = Info("x").version();
    v1::GetRequest get;
    get.set_name("x");
    get.set_version(version);
    v1::NormalizeRequest normalize = NormalizeOf("x", "y");
    normalize.mutable_input()->set_version(version);
    v1::PutRequest copy;
    copy.set_name("y");
    *copy.mutable_rows() = normalize.input();
    const auto read = [&] { return std::vector{Call(get), Call(normalize), Call(copy)}; };

    EXPECT_THAT(read(), testing::Each(StatusCode::kOk));
    EXPECT_EQ(got_.rows().version(), version);
    ASSERT_EQ(Call(write), StatusCode::kOk);
    EXPECT_GT(put_.info().version(), version);
    EXPECT_THAT(read(), testing::Each(StatusCode::kAborted));
  }
}

TEST(WritesInTheEngineTest, RowsOverwrittenWhileAJobWaitsAbortItAlone) {
  test::EngineRig rig;
  v1::PutResponse put;
  v1::PutRequest request = PutOf("x", {3, 4});
  ASSERT_TRUE(rig.service->Call(request, put).ok());
  test::EchoJob& strict = rig.NewJob();
  test::EchoJob& easy = rig.NewJob();
  strict.pins = easy.pins = {rig.store->Find("x")};
  strict.versions = {{strict.pins[0], put.info().version()}};
  rig.engine->Pause();
  rig.Submit(strict);
  rig.Submit(easy);
  request.mutable_at_rows()->add_ints(0);
  ASSERT_TRUE(rig.service->Call(request, put).ok());
  rig.engine->Resume();
  EXPECT_EQ(strict.Code(), StatusCode::kAborted);
  EXPECT_TRUE(easy.Echoed());
}

TEST_F(WritesTest, ARepeatedPutSucceedsThoughItsFirstAttemptBrokeItsConditions) {
  ASSERT_EQ(Call(PutOf("x", {1, 2, 3, 4})), StatusCode::kOk);
  v1::PutRequest swap;
  swap.set_name("x");
  swap.mutable_rows()->set_name("x");
  swap.mutable_rows()->mutable_take()->add_ints(1);
  swap.set_write_id("keep the second");
  v1::PutRequest append = AppendOf("x", {5, 6});
  append.set_if_rows(1);
  append.set_write_id("append");
  v1::PutRequest large = PutOf("large", std::vector<float>(80'000));  // no room for it twice
  large.set_write_id("large");
  for (const v1::PutRequest& request : {swap, append, large}) {
    ASSERT_EQ(Call(request), StatusCode::kOk);
    const std::string first = put_.DebugString();
    Restart();
    ASSERT_EQ(Call(request), StatusCode::kOk);
    EXPECT_EQ(put_.DebugString(), first);
  }
  EXPECT_THAT(Elements("x"), ElementsAre(3, 4, 5, 6));

  ASSERT_EQ(Delete("x", "delete"), StatusCode::kOk);
  ASSERT_EQ(Call(PutOf("x", {7, 8})), StatusCode::kOk);
  EXPECT_EQ(Delete("x", "delete"), StatusCode::kOk);
  EXPECT_EQ(Delete("x", std::string(65, 'i')), StatusCode::kInvalidArgument);
  append.set_write_id(std::string(65, 'i'));
  EXPECT_EQ(Call(append), StatusCode::kInvalidArgument);
  EXPECT_THAT(Elements("x"), ElementsAre(7, 8));
}

TEST_F(WritesTest, ARepeatedStoreGivesTheSameReplyOrSaysThatItCannot) {
  ASSERT_EQ(Call(PutOf("x", {0, 2})), StatusCode::kOk);
  v1::NormalizeRequest aside = NormalizeOf("x", "y");
  aside.mutable_output()->set_write_id("aside");
  ASSERT_EQ(Call(aside), StatusCode::kOk);
  const std::string first = normalized_.DebugString();
  ASSERT_EQ(Call(PutOf("y", {9, 9})), StatusCode::kOk);
  ASSERT_EQ(Call(aside), StatusCode::kOk);
  EXPECT_EQ(normalized_.DebugString(), first);
  EXPECT_THAT(Elements("y"), ElementsAre(9, 9));

  // Computed again, the norm would be 1 and not 2.
  v1::NormalizeRequest in_place = NormalizeOf("x", "x");
  in_place.mutable_output()->set_write_id("in place");
  ASSERT_EQ(Call(in_place), StatusCode::kOk);
  EXPECT_EQ(Call(in_place), StatusCode::kAlreadyExists);
  ASSERT_EQ(Delete("x"), StatusCode::kOk);
  EXPECT_EQ(Call(in_place), StatusCode::kAlreadyExists);

  aside.mutable_input()->set_name("y");
  aside.mutable_output()->set_write_id("nothing stored");
  aside.mutable_output()->clear_store();
  EXPECT_EQ(Call(aside), StatusCode::kInvalidArgument);
}

TEST_F(WritesTest, RowsMustComeInTheTensorsOwnColumns) {
  ASSERT_EQ(Call(WithColumns(PutOf("t", {1, 2}), {"x", "y"})), StatusCode::kOk);
  ASSERT_EQ(Call(WithColumns(PutOf("swapped", {2, 1}), {"y", "x"})), StatusCode::kOk);
  Restart();
  v1::PutRequest copy = AppendOf("t", {});
  copy.mutable_rows()->Clear();
  copy.mutable_rows()->set_name("swapped");
  EXPECT_EQ(Call(copy), StatusCode::kFailedPrecondition);
  EXPECT_EQ(Call(WithColumns(AppendOf("t", {4, 3}), {"y", "x"})), StatusCode::kFailedPrecondition);
  for (const auto& columns :
       {std::vector<std::string>{"x"}, {"x", "y", "z"}, {"x", std::string(1025, 'y')}}) {
    EXPECT_EQ(Call(WithColumns(AppendOf("t", {3, 4}), columns)), StatusCode::kInvalidArgument);
    EXPECT_EQ(Call(WithColumns(PutOf("t", {3, 4}), columns)), StatusCode::kInvalidArgument);
  }
  EXPECT_EQ(Call(WithColumns(AppendOf("t", {3, 4}), {"x", "y"})), StatusCode::kOk);
  EXPECT_EQ(Call(AppendOf("t", {5, 6})), StatusCode::kOk);
  EXPECT_THAT(Elements("t"), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(Call(NormalizeOf("t", "t")), StatusCode::kOk);
  EXPECT_THAT(Info("t").columns(), ElementsAre("x", "y"));
  EXPECT_EQ(Call(PutOf("t", {1, 2})), StatusCode::kOk);
  EXPECT_THAT(Info("t").columns(), IsEmpty());
}

TEST_F(WritesTest, AResultHasItsOwnColumnsAndNeverThoseOfWhatItReplaces) {
  ASSERT_EQ(Call(WithColumns(PutOf("in", {1, 2, 3, 4}), {"x", "y"})), StatusCode::kOk);
  const auto columns = [&](v1::NormalizeRequest request) {
    (*request.mutable_output()->mutable_store())["norms"] = "norms";
    EXPECT_EQ(Call(WithColumns(PutOf("out", {1, 2, 3, 4}), {"old", "older"})), StatusCode::kOk);
    EXPECT_EQ(Call(request), StatusCode::kOk);
    EXPECT_THAT(Info("norms").columns(), IsEmpty());
    Restart();
    return Info("out").columns();
  };
  v1::NormalizeRequest request = NormalizeOf("in", "out");
  EXPECT_THAT(columns(request), ElementsAre("x", "y"));
  request.mutable_input()->mutable_take()->add_ints(1);
  EXPECT_THAT(columns(request), ElementsAre("x", "y"));
  request = NormalizeOf("in", "out");
  request.mutable_input()->set_column_major(true);
  EXPECT_THAT(columns(request), IsEmpty());
  request = NormalizeOf("in", "out");
  request.mutable_input()->add_shape(4);
  EXPECT_THAT(columns(request), IsEmpty());
  *request.mutable_input() = PutOf("", {2, 1, 4, 3}).rows();
  EXPECT_THAT(columns(request), IsEmpty());

  auto& given = *request.mutable_output()->mutable_columns();
  given["normalized"].add_names("y");
  EXPECT_EQ(Call(request), StatusCode::kInvalidArgument);
  given["normalized"].add_names("x");
  EXPECT_THAT(columns(request), ElementsAre("y", "x"));
  given["norms"].add_names("not stored");
  EXPECT_EQ(Call(request), StatusCode::kInvalidArgument);
}

TEST_F(WritesTest, RowsCanBeKeptFromAnotherTensorOfTheSameName) {
  v1::PutRequest append = AppendOf("x", {0, 1});
  v1::PutRequest overwrite = PutOf("x", {0, 1});
  overwrite.mutable_at_rows()->add_ints(0);
  v1::NormalizeRequest picked = NormalizeOf("x", "x");
  picked.mutable_input()->mutable_take()->add_ints(0);
  ASSERT_EQ(Call(PutOf("y", {1, 2})), StatusCode::kOk);
  const std::vector<std::function<StatusCode()>> replacements = {
      [&] { return Delete("x"); },
      [&] {
        return Delete("x") == StatusCode::kOk ? Call(AppendOf("x", {9, 9})) : StatusCode::kUnknown;
      },
      [&] { return Call(PutOf("x", {9, 9})); }, [&] { return Call(picked); },
      [&] { return Call(NormalizeOf("y", "x")); }};
  for (const auto& replace : replacements) {
    ASSERT_EQ(Call(PutOf("x", {3, 4})), StatusCode::kOk);
    append.set_if_not_replaced_since(put_.info().version());
    overwrite.set_if_not_replaced_since(put_.info().version());
    const auto amend = [&] { return std::vector{Call(append), Call(overwrite)}; };
    EXPECT_THAT(amend(), testing::Each(StatusCode::kOk));
    ASSERT_EQ(Call(NormalizeOf("x", "x")), StatusCode::kOk);
    EXPECT_THAT(amend(), testing::Each(StatusCode::kOk));
    Restart();
    EXPECT_THAT(amend(), testing::Each(StatusCode::kOk));

    ASSERT_EQ(replace(), StatusCode::kOk);
    const uint64_t version = Info("x").version();
    EXPECT_THAT(amend(), testing::Each(StatusCode::kNotFound));
    Restart();
    EXPECT_THAT(amend(), testing::Each(StatusCode::kNotFound));
    EXPECT_EQ(Info("x").version(), version);
  }
}

TEST_F(WritesTest, AWriteThatChangedNothingDurableIsNotRepeatedAfterARestart) {
  ASSERT_EQ(Call(PutOf("in", {0, 2})), StatusCode::kOk);
  v1::PutRequest scratch = WithTtl(PutOf("z", {1, 2}), seconds(5));
  scratch.set_write_id("put\t\n\\");
  v1::NormalizeRequest result = NormalizeOf("in", "z");
  result.mutable_output()->set_write_id("result");
  const auto writes = [&] {
    const std::vector codes = {Delete("z", "of nothing"), Call(scratch), Call(result),
                               Delete("z", "of a result")};
    EXPECT_THAT(codes, testing::Each(StatusCode::kOk));
    return put_.DebugString() + normalized_.DebugString();
  };
  const std::string replies = writes();
  Restart();
  ASSERT_EQ(Call(PutOf("z", {7, 8})), StatusCode::kOk);
  EXPECT_EQ(writes(), replies);
  EXPECT_THAT(Elements("z"), ElementsAre(7, 8));
}

TEST_F(WritesTest, ALaterMessageMayRepeatTheOptionsButNotChangeThem) {
  v1::PutRequest first = WithColumns(PutOf("x", {1, 2}), {"x", "y"});
  first.set_write_id("a");
  first.set_persist(false);
  std::vector<v1::PutRequest> changed(4, first);
  changed[0].set_write_id("b");
  changed[1].set_persist(true);
  changed[2].set_if_exists(true);
  changed[3].set_columns(1, "z");
  const Caller caller;
  for (const v1::PutRequest& later : changed) {
    const auto put = service_->OpenSession(service_->MethodFor(first), caller);
    ASSERT_TRUE(put->Take(first).ok() && put->Take(first).ok());
    EXPECT_THAT(put->Take(later).ToString(), testing::HasSubstr("in a later message differs"));
  }
}

}  // namespace
}  // namespace vecreduce::service::writes_test
