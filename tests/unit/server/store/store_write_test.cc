// Write ids, and the store on a database that is not a data folder.
#include <future>
#include <map>
#include <mutex>
#include <semaphore>

#include "base/status_macros.h"
#include "server/store/receipts.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::store_write_test {
namespace {

using absl::StatusCode;

// A second implementation of the interface.
class MapDatabase final : public Database {
 public:
  absl::StatusOr<Contents> List() override {
    Contents contents{.receipts = receipts_, .noted = noted_};
    for (const auto& [name, stored] : tensors_) contents.tensors.push_back(stored.info);
    return contents;
  }

  absl::Status Read(const std::string& name, ByteSink sink) override {
    return sink(tensors_.at(name).bytes);
  }

  absl::StatusOr<std::string> BeginWriting() override { return "map"; }

  absl::StatusOr<uint64_t> Commit(std::span<const Edit> edits, std::span<const Receipt> receipts,
                                  uint64_t least_version) override {
    VR_RETURN_IF_ERROR(before_commit());
    const std::lock_guard lock(mutex_);
    version_ = std::max(version_ + 1, least_version);
    for (const Edit& edit : edits) VR_RETURN_IF_ERROR(Apply(edit));
    for (const Receipt& receipt : receipts) {
      uint64_t& version = receipts_.emplace_back(receipt).tensor.version;
      if (version == 0) version = version_;
    }
    return version_;
  }

  absl::Status ReadTable(const std::string& name, Share /*share*/, RowSink /*sink*/) override {
    return absl::NotFoundError(name);
  }

  absl::StatusOr<uint64_t> CommitTable(const TableEdit& /*edit*/,
                                       std::span<const Receipt> /*receipts*/,
                                       uint64_t /*least_version*/) override {
    return absl::UnimplementedError("this database keeps only tensors");
  }

  void Note(const Receipt& receipt) override {
    const std::lock_guard lock(mutex_);
    noted_.push_back(receipt);
  }

  std::function<absl::Status()> before_commit = absl::OkStatus;

 private:
  struct Stored {
    TensorInfo info;
    std::vector<std::byte> bytes;
  };

  absl::Status Apply(const Edit& edit) {
    if (edit.verb == Verb::kDelete || edit.verb == Verb::kReplace) tensors_.erase(edit.tensor.name);
    if (edit.verb == Verb::kDelete) return absl::OkStatus();
    Stored& stored = tensors_[edit.tensor.name];
    stored.info = edit.tensor;
    stored.info.version = version_;
    if (stored.info.first_version == 0) stored.info.first_version = version_;
    std::vector<std::byte> rows;
    VR_RETURN_IF_ERROR(edit.new_rows([&](std::span<const std::byte> piece) {
      rows.insert(rows.end(), piece.begin(), piece.end());
      return absl::OkStatus();
    }));
    if (edit.verb != Verb::kOverwrite)
      stored.bytes.insert(stored.bytes.end(), rows.begin(), rows.end());
    for (size_t i = 0; i < edit.at_rows.size(); ++i) {
      const size_t size = rows.size() / edit.at_rows.size();
      std::copy_n(&rows[i * size], size, &stored.bytes[edit.at_rows[i] * size]);
    }
    return absl::OkStatus();
  }

  std::mutex mutex_;
  std::map<std::string, Stored> tensors_;
  std::vector<Receipt> receipts_;
  std::vector<Receipt> noted_;
  uint64_t version_ = uint64_t{1} << 60;  // ahead of the store's own
};

class StoreWriteTest : public StoreFixture {
 protected:
  absl::StatusOr<TensorInfo> PutAs(const std::string& id, Change change, const Matrix& block) {
    VR_ASSIGN_OR_RETURN(const auto writer, Writer::Open(*store_, std::move(change)));
    VR_RETURN_IF_ERROR(Add(*writer, block));
    return writer->Commit(false, id);
  }

  const std::shared_ptr<MapDatabase> map_ = std::make_shared<MapDatabase>();
  const Matrix one_ = Matrix::Filled(1, 2, 1);
  const Matrix other_ = Matrix::Counting(3, 2, 5);
};

// On a data folder, or not.
class EitherDatabaseTest : public StoreWriteTest, public testing::WithParamInterface<bool> {
 protected:
  EitherDatabaseTest() {
    if (GetParam()) {
      options_.data_dir = folder_.path();
    } else {
      options_.database = map_;
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, EitherDatabaseTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Folder" : "Map"; });

TEST_P(EitherDatabaseTest, RowsVersionsColumnsAndTheIdSurviveARestart) {
  const std::vector<std::string> columns = {"", std::string("a\n\\n\0'é", 8)};
  std::vector<uint64_t> versions;
  for (const Change& change :
       {Change{.name = "x", .columns = columns}, Change{"x", Verb::kAppend},
        Change{.name = "x", .verb = Verb::kOverwrite, .at_rows = {5, 0, 3}}}) {
    versions.push_back(PutAs("", change, other_).value().version);
  }
  EXPECT_LT(versions[0], versions[1]);
  EXPECT_LT(versions[1], versions[2]);
  const std::string id = store_->id();

  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(store_->id(), id);
  EXPECT_EQ(Read("x"), (Matrix{2, {7, 8, 7, 8, 9, 10, 9, 10, 7, 8, 5, 6}}));
  EXPECT_EQ(store_->List().at(0).version, versions[2]);
  EXPECT_EQ(*store_->List().at(0).columns, columns);
  EXPECT_GT(PutAs("", {.name = "x", .persist = false}, one_).value().version, versions[2]);
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), std::nullopt);
}

TEST_P(EitherDatabaseTest, ARepeatNeverUndoesALaterWriteEvenAfterARestart) {
  const std::vector<std::function<absl::Status(const std::string&)>> writes = {
      [&](auto& id) { return PutAs(id, {"x"}, one_).status(); },
      [&](auto& id) { return PutAs(id, {.name = "x", .persist = false}, one_).status(); },
      [&](auto& id) { return PutAs(id, {"x", Verb::kAppend}, one_).status(); },
      [&](auto& id) {
        return PutAs(id, {.name = "x", .verb = Verb::kOverwrite, .at_rows = {0}}, one_).status();
      },
      [&](auto& id) { return store_->Commit({{Produce("x", one_).value()}, id}).status(); },
      [&](auto& id) { return store_->Delete("x", false, id); }};
  int count = 0;
  for (const bool persist : {true, false}) {
    for (const auto& write : writes) {
      const std::string id = std::to_string(++count);
      SCOPED_TRACE(id);
      ASSERT_TRUE(Ok(Put({.name = "x", .persist = persist}, Matrix::Filled(2, 2, 0))));
      ASSERT_TRUE(Ok(write(id)) && Ok(Put({"x"}, other_)));
      for (int restarts = 0; restarts < 2; ++restarts) {
        EXPECT_TRUE(Ok(write(id)));
        EXPECT_EQ(Read("x"), other_);
        ASSERT_TRUE(Ok(Reopen()));
      }
    }
  }
}

TEST_P(EitherDatabaseTest, ARepeatGetsTheFirstAnswerAndAnotherWriteIsRefused) {
  ASSERT_TRUE(Ok(Put({"x"}, other_)));
  const TensorInfo first = PutAs("id", {"x", Verb::kAppend}, one_).value();
  ASSERT_TRUE(Ok(Put({"x", Verb::kAppend}, other_)) && Ok(Reopen()));
  const TensorInfo again = PutAs("id", {"x", Verb::kAppend}, one_).value();
  EXPECT_EQ(again.shape, (Shape{4, 2}));
  EXPECT_EQ(again.version, first.version);
  EXPECT_TRUE(again.persistent);
  EXPECT_TRUE(Refused(store_->Delete("x", false, "id"), StatusCode::kAlreadyExists, "\"id\""));
  EXPECT_TRUE(Refused(PutAs("id", {"y", Verb::kAppend}, one_).status(), StatusCode::kAlreadyExists,
                      "applied"));
  EXPECT_EQ(Read("x").value().rows(), 7);
}

TEST_F(StoreWriteTest, AWriteThatTheDatabaseRefusesLeavesNoTraceAndCanBeRetried) {
  options_.database = map_;
  ASSERT_TRUE(Ok(Reopen()));
  const uint64_t version = PutAs("", {"x"}, other_).value().version;
  map_->before_commit = [] { return absl::UnavailableError("away"); };
  for (const Change& change : {Change{"x"}, Change{"x", Verb::kAppend},
                               Change{.name = "x", .verb = Verb::kOverwrite, .at_rows = {0}}}) {
    EXPECT_TRUE(Refused(PutAs("id", change, one_).status(), StatusCode::kUnavailable, "away"));
  }
  EXPECT_TRUE(Refused(store_->Delete("x"), StatusCode::kUnavailable, "away"));
  EXPECT_EQ(Read("x"), other_);
  EXPECT_EQ(store_->Find("x")->number, version);
  map_->before_commit = absl::OkStatus;
  EXPECT_EQ(PutAs("id", {"x", Verb::kAppend}, one_).value().shape, (Shape{4, 2}));
}

TEST_F(StoreWriteTest, WhileAWriteIsAtTheDiskItIsUnseenAndOnlyWritesOfItsNameOrIdWait) {
  options_.database = map_;
  ASSERT_TRUE(Ok(Reopen()) && Ok(Put({"x"}, other_)));
  std::binary_semaphore arrived(0);
  std::binary_semaphore go_on(0);
  map_->before_commit = [&] {
    arrived.release();
    go_on.acquire();
    return absl::OkStatus();
  };
  const auto append = [&] { return PutAs("id", {"x", Verb::kAppend}, one_); };
  auto first = std::async(std::launch::async, append);
  arrived.acquire();
  auto repeat = std::async(std::launch::async, append);
  std::atomic<bool> cancelled = false;
  auto removal = std::async(std::launch::async, [&] { return store_->Delete("x", cancelled); });

  EXPECT_EQ(Read("x"), other_);
  Write onto_it{{Produce("x", one_).value()}};
  EXPECT_FALSE(store_->TryCommit(onto_it).has_value());
  Write beside_it{{Produce("y", one_).value()}};
  EXPECT_TRUE(Ok(store_->TryCommit(beside_it).value().status()));
  cancelled = true;
  EXPECT_EQ(removal.get().code(), StatusCode::kCancelled);

  go_on.release();
  EXPECT_EQ(first.get().value().version, repeat.get().value().version);
  EXPECT_EQ(Read("x").value().rows(), 4);
}

TEST_F(StoreWriteTest, SentRowsReachTheDiskWithoutComingBackFromTheDevice) {
  options_.data_dir = folder_.path();
  ASSERT_TRUE(Ok(Reopen()));
  const auto copies = [&](const Change& change) {
    faults_->copies = 0;
    EXPECT_TRUE(Ok(Put(change, other_)));
    return faults_->copies.load();
  };
  for (Change change : {Change{"x"}, Change{"x", Verb::kAppend},
                        Change{.name = "x", .verb = Verb::kOverwrite, .at_rows = {2, 1, 0}}}) {
    const int64_t durable = copies(change);
    change.name = "in-memory";
    change.persist = false;
    EXPECT_EQ(durable, copies(change));
    EXPECT_GT(durable, 0);
  }
}

TEST(ReceiptsTest, TheOldestAreForgottenAndWritesInMemoryDoNotPushOutDurableOnes) {
  Receipts receipts;
  receipts.Add({.id = "saved later"}, /*saved=*/false);
  receipts.Add({.id = "saved later"}, /*saved=*/true);
  for (int64_t i = 0; i <= kMaxReceipts; ++i) receipts.Add({.id = std::to_string(i)}, false);
  EXPECT_FALSE(receipts.Find("0"));
  EXPECT_TRUE(receipts.Find("1"));
  EXPECT_TRUE(receipts.Find("saved later"));
}

}  // namespace
}  // namespace vecreduce::store::store_write_test
