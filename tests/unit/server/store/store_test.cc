#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>
#include <random>

#include "server/store/memory/allocator.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::store_test {
namespace {

using absl::StatusCode;
using std::chrono::hours;
using std::chrono::milliseconds;
using StoreTest = StoreFixture;

// With its norm, a row of this width costs 1,032 bytes.
constexpr int64_t kWidth = 256;
constexpr int64_t kRowCost = 1032;
constexpr int64_t kRegionRows = kMaxPooledBytes / (kWidth * 4) + 1;

std::vector<int64_t> SomeRows(int64_t rows, std::mt19937& random) {
  std::vector<int64_t> all(rows);
  std::iota(all.begin(), all.end(), 0);
  std::shuffle(all.begin(), all.end(), random);
  all.resize(random() % (std::min<int64_t>(rows, 40) + 1));
  return all;
}

TEST_F(StoreTest, RandomOperationsMatchAModel) {
  options_.data_dir = folder_.path();
  ASSERT_TRUE(Ok(Reopen()));
  // Rows shorter than, equal to and longer than a chunk on disk.
  const std::map<std::string, int64_t> widths = {{"a", 1}, {"b", 25}, {"c", 1008}, {"d", 1300}};
  std::map<std::string, std::optional<Matrix>> model;
  std::map<std::string, bool> persistent;
  std::mt19937 random(1);
  for (int step = 0; step < 300; ++step) {
    SCOPED_TRACE(step);
    const auto& [name, width] = *std::next(widths.begin(), random() % widths.size());
    std::optional<Matrix>& expected = model[name];
    const auto fresh = [&, width = width](int64_t rows) {
      return Matrix::Counting(rows, width, static_cast<float>(random() % 100'000));
    };
    const int64_t rows = random() % (width < 100 ? 700 : 9);
    const unsigned choice = random() % 20;
    if (choice < 3 || !expected) {
      persistent[name] = random() % 3 != 0;
      expected = fresh(rows);
      const auto writer = Begin({.name = name, .persist = persistent[name]});
      const Matrix second = fresh(random() % 3);
      ASSERT_TRUE(Ok(Add(*writer, *expected)) && Ok(Add(*writer, second)) && Ok(Commit(*writer)));
      expected->Append(second);
    } else if (choice < 9) {
      const Matrix more = fresh(rows);
      ASSERT_TRUE(
          Ok(Put({.name = name, .verb = Verb::kAppend, .if_rows = expected->rows()}, more)));
      expected->Append(more);
    } else if (choice < 16) {
      const std::vector<int64_t> at = SomeRows(expected->rows(), random);
      const Matrix with = fresh(std::ssize(at));
      ASSERT_TRUE(Ok(Put({.name = name, .verb = Verb::kOverwrite, .at_rows = at}, with)));
      expected->Overwrite(at, with);
    } else if (choice == 16) {
      ASSERT_TRUE(Ok(Add(*Begin({.name = name, .verb = Verb::kAppend}), fresh(rows))));  // dropped
    } else if (choice == 17) {
      ASSERT_TRUE(Ok(store_->Delete(name)));
      expected.reset();
      persistent[name] = false;
    } else {
      ASSERT_TRUE(Ok(Reopen()));
      for (auto& [other, matrix] : model) {
        if (!persistent[other]) matrix.reset();
        ASSERT_EQ(Read(other), matrix) << other;
      }
    }
    ASSERT_EQ(Read(name), expected) << name;
  }
  for (const auto& [name, width] : widths) ASSERT_TRUE(Ok(store_->Delete(name)));
  EXPECT_EQ(store_->resident_bytes(), 0);
}

TEST_F(StoreTest, APinKeepsItsVersionThroughAppendReplaceAndDelete) {
  const Matrix first = Matrix::Counting(10, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, first)));
  Pin pin = store_->Find("x");
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(90, kWidth, 1))));
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(5, kWidth, 2))));
  ASSERT_TRUE(Ok(store_->Delete("x")));
  EXPECT_EQ(Read(pin), first);
  EXPECT_EQ(store_->resident_bytes(), 100 * kRowCost);
  pin.reset();
  EXPECT_EQ(store_->resident_bytes(), 0);
}

TEST_F(StoreTest, ALargeTensorGrowsAndChangesWithoutMoving) {
  Matrix expected = Matrix::Counting(100, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, expected)));
  const std::byte* address = nullptr;
  for (const int64_t rows : {kRegionRows, int64_t{1}, int64_t{3000}}) {
    const Matrix more = Matrix::Counting(rows, kWidth, static_cast<float>(rows));
    ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, more)));
    expected.Append(more);
    if (address == nullptr) address = store_->Find("x")->data;
  }
  const std::vector<int64_t> at = {expected.rows() - 1, 0, 2048};
  ASSERT_TRUE(Ok(
      Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = at}, Matrix::Filled(3, kWidth, -1))));
  expected.Overwrite(at, Matrix::Filled(3, kWidth, -1));
  EXPECT_EQ(store_->Find("x")->data, address);
  EXPECT_EQ(Read("x"), expected);
}

TEST_F(StoreTest, ALargeAppendMovesInPieces) {
  const Matrix block = Matrix::Filled(kRegionRows, kWidth, 3);
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(1, kWidth, 0))));
  const auto writer = Begin({.name = "x", .verb = Verb::kAppend});
  std::vector<int64_t> marked;
  Matrix marks{kWidth};
  for (int i = 0; i < 34; ++i) {  // 272 MiB
    const Matrix mark = Matrix::Counting(1, kWidth, static_cast<float>(i));
    ASSERT_TRUE(Ok(Add(*writer, block)) && Ok(Add(*writer, mark)));
    marked.push_back((i + 1) * (kRegionRows + 1));
    marks.Append(mark);
  }
  ASSERT_TRUE(Ok(Commit(*writer)));
  Reader reader(*store_, store_->Find("x"), marked);
  EXPECT_EQ(Read(reader, marks.rows(), kWidth).value(), marks);
  EXPECT_EQ(store_->resident_bytes(), (marked.back() + 1) * kRowCost);
}

// Both backends share the policy, and the host reserves addresses faster.
TEST(StoreAllocatorTest, ThousandsOfLargeTensorsFindAddresses) {
  const auto device = device::Device::Open({.backend = device::Backend::kCpu}).value();
  Allocator allocator(*device, int64_t{1} << 40);
  std::vector<Extent> extents(10'000);
  for (auto& extent : extents) extent = allocator.Allocate(kMaxPooledBytes + 1);
  EXPECT_GE(extents.front()->capacity(), static_cast<size_t>(device->memory_bytes()));
  EXPECT_GT(extents.back()->capacity(), size_t{kMaxPooledBytes});
}

TEST_F(StoreTest, TheLimitRefusesWhatDoesNotFitAndLosesNothing) {
  options_.max_resident_bytes = 100 * kRowCost;
  ASSERT_TRUE(Ok(Reopen()));
  Matrix expected = Matrix::Counting(60, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, expected)));
  const Matrix too_many = Matrix::Filled(41, kWidth, 1);
  for (const absl::Status& status :
       {Put({.name = "x"}, too_many), Put({.name = "x", .verb = Verb::kAppend}, too_many),
        Put({.name = "y"}, too_many), Produce("y", too_many).status()}) {
    EXPECT_TRUE(Refused(status, StatusCode::kResourceExhausted, "--max_resident_bytes"));
  }
  EXPECT_EQ(store_->resident_bytes(), 60 * kRowCost);

  // An append may take the last byte, and rows of a full store can still be overwritten.
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(40, kWidth, 2))));
  expected.Append(Matrix::Filled(40, kWidth, 2));
  ASSERT_TRUE(Ok(
      Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {7}}, Matrix::Filled(1, kWidth, 3))));
  expected.Overwrite({7}, Matrix::Filled(1, kWidth, 3));
  EXPECT_EQ(Read("x"), expected);
  EXPECT_EQ(store_->resident_bytes(), options_.max_resident_bytes);
}

TEST_F(StoreTest, ListsOfRowsShareABoundedAmountOfHostMemory) {
  const auto hold = [this](int64_t count) { return store_->HoldRowNumbers("take", count); };
  EXPECT_TRUE(Refused(hold(12'000'000).status(), StatusCode::kResourceExhausted, "take has"));
  {
    const auto first = hold(10'000'000);
    ASSERT_TRUE(Ok(first.status()));
    EXPECT_TRUE(Refused(hold(2'000'000).status(), StatusCode::kUnavailable, "retry"));
  }
  EXPECT_TRUE(Ok(hold(2'000'000).status()));
}

TEST_F(StoreTest, ADeviceOutOfMemoryFailsOnlyThatPut) {
  const Matrix old = Matrix::Counting(3000, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, old)));
  const Matrix more = Matrix::Filled(1000, kWidth, 1);
  const auto writer = Begin({.name = "x", .verb = Verb::kAppend});
  ASSERT_TRUE(Ok(Add(*writer, more)));
  faults_->max_allocation_bytes = 4 << 20;
  EXPECT_TRUE(Refused(Commit(*writer), StatusCode::kResourceExhausted, "out of memory"));
  faults_->max_allocation_bytes = INT64_MAX;
  EXPECT_EQ(Read("x"), old);
  EXPECT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend, .if_rows = 3000}, more)));
}

TEST_F(StoreTest, NarrowRowsCostOnlyTheirElementsAndNoLaunch) {
  faults_->launches_until_lost = 0;
  ASSERT_TRUE(Ok(Put({.name = "narrow"}, Matrix::Counting(100, 31))));
  EXPECT_EQ(store_->resident_bytes(), 100 * 31 * 4);
  const auto writer = Begin({.name = "empty"});
  ASSERT_TRUE(Ok(writer->AddSent(DType::kFloat64, {int64_t{1} << 40, 0}, {})));
  ASSERT_TRUE(Ok(Commit(*writer)));
  EXPECT_EQ(store_->resident_bytes(), (100 * 31 * 4) + 512);
}

TEST_F(StoreTest, ALostDeviceIsUnavailable) {
  faults_->lost = true;
  EXPECT_TRUE(
      Refused(Put({.name = "x"}, Matrix::Filled(1, kWidth, 1)), StatusCode::kUnavailable, "lost"));
  EXPECT_TRUE(device_->lost());
  EXPECT_EQ(store_->Find("x"), nullptr);
}

TEST_F(StoreTest, ExpiryFreesMemoryByItselfAndListIsNoUse) {
  ASSERT_TRUE(Ok(Put({.name = "long", .ttl = hours(1)}, Matrix::Filled(1, kWidth, 1))));
  ASSERT_TRUE(Ok(Put({.name = "saved", .ttl = milliseconds(20)}, Matrix::Filled(1, kWidth, 1))));
  ASSERT_TRUE(Ok(Put({.name = "saved"}, Matrix::Filled(1, kWidth, 1))));
  ASSERT_TRUE(Ok(Put({.name = "short", .ttl = milliseconds(50)}, Matrix::Filled(9, kWidth, 1))));
  clock_.Advance(milliseconds(49));
  EXPECT_EQ(store_->List().size(), 3U);
  clock_.Advance(milliseconds(1));
  EXPECT_TRUE(Eventually([&] { return store_->resident_bytes() == 2 * kRowCost; }));
  EXPECT_EQ(store_->Find("short"), nullptr);
}

TEST_F(StoreTest, UseRestartsTheTtl) {
  ASSERT_TRUE(Ok(Put({.name = "x", .ttl = hours(3)}, Matrix::Filled(1, 4, 1))));
  for (int i = 0; i < 4; ++i) {
    clock_.Advance(hours(2));
    ASSERT_NE(store_->Find("x"), nullptr);
  }
  clock_.Advance(hours(3));
  EXPECT_EQ(store_->Find("x"), nullptr);
}

TEST_F(StoreTest, ResultsAreStoredTogetherOrNotAtAll) {
  options_.data_dir = folder_.path();
  ASSERT_TRUE(Ok(Reopen()));
  const Matrix result = Matrix::Counting(3, 5);
  const auto store_both = [&](int64_t if_rows) {
    Write write{{Produce("a", result).value(), Produce("b", result).value()}};
    write.changes[1].if_rows = if_rows;
    return store_->Commit(std::move(write)).status();
  };
  ASSERT_TRUE(Ok(Put({.name = "b"}, Matrix::Filled(1, 5, 9))));
  EXPECT_TRUE(Refused(store_both(2), StatusCode::kFailedPrecondition, "has 1 rows"));
  EXPECT_EQ(Read("a"), std::nullopt);
  EXPECT_EQ(Read("b"), Matrix::Filled(1, 5, 9));

  EXPECT_TRUE(Ok(store_both(1)));
  EXPECT_EQ(Read("a"), result);
  EXPECT_EQ(store_->Find("a")->number, store_->Find("b")->number);
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("a"), std::nullopt);
  EXPECT_EQ(Read("b"), result);
}

TEST_F(StoreTest, APutIsCheckedAgainAgainstWhatItMeetsAtCommit) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(5, 4, 1))));
  const auto guarded = Begin({.name = "x", .verb = Verb::kAppend, .if_rows = 5});
  const auto plain = Begin({.name = "x", .verb = Verb::kAppend});
  const auto update = Begin({.name = "x", .verb = Verb::kOverwrite, .at_rows = {4}});
  for (Writer* writer : {guarded.get(), plain.get(), update.get()}) {
    ASSERT_TRUE(Ok(Add(*writer, Matrix::Filled(1, 4, 2))));
  }
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(2, 3, 3))));
  EXPECT_TRUE(Refused(Commit(*guarded), StatusCode::kFailedPrecondition, "has 2 rows"));
  EXPECT_TRUE(Refused(Commit(*plain), StatusCode::kInvalidArgument, "[2, 3]"));
  EXPECT_TRUE(Refused(Commit(*update), StatusCode::kInvalidArgument, "at_rows[0] is 4"));
  EXPECT_EQ(Read("x"), Matrix::Filled(2, 3, 3));
}

TEST_F(StoreTest, ASlowReaderSeesItsOwnVersion) {
  const Matrix old = Matrix::Counting(6, 3);
  ASSERT_TRUE(Ok(Put({.name = "x"}, old)));
  Reader all(*store_, store_->Find("x"), std::nullopt);
  Reader some(*store_, store_->Find("x"), {{5, 0, 5}});
  Matrix seen = Read(all, 2, 3).value();

  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {5, 0, 2}},
                     Matrix::Filled(3, 3, -1))));
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(1, 3, -2))));
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {6, 5, 3}},
                     Matrix::Filled(3, 3, -3))));
  ASSERT_TRUE(Ok(store_->Delete("x")));

  seen.Append(Read(all, all.rows_left(), 3).value());
  EXPECT_EQ(seen, old);
  EXPECT_EQ(Read(some, 3, 3).value(), (Matrix{3, {15, 16, 17, 0, 1, 2, 15, 16, 17}}));
}

TEST_F(StoreTest, AReaderThatWouldNeedTooManyOldRowsFailsAndTheWriterDoesNot) {
  options_.max_saved_row_bytes = 3 * kRowCost;
  ASSERT_TRUE(Ok(Reopen()));
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Counting(9, kWidth))));
  Reader behind(*store_, store_->Find("x"), std::nullopt);
  Reader ahead(*store_, store_->Find("x"), std::nullopt);
  ASSERT_TRUE(Ok(ahead.Next(8).status()));
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {1, 2, 3, 8}},
                     Matrix::Filled(4, kWidth, -1))));
  EXPECT_TRUE(Refused(behind.Next(1).status(), StatusCode::kUnavailable, "retry"));
  EXPECT_EQ(Read(ahead, 1, kWidth).value(), Matrix::Counting(1, kWidth, 8 * kWidth));
}

}  // namespace
}  // namespace vecreduce::store::store_test
