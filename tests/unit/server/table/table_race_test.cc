#include <atomic>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/api/row_finder.h"
#include "server/table/arrays.h"
#include "server/table/filter.h"
#include "server/table/tables.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::table::table_race_test {
namespace {

using store::Ok;

constexpr int64_t kRows = 48;

std::string IdOf(int64_t number) { return absl::StrCat("row ", number); }

// Each row's columns all tell the same stamp, so a reader can see whether they belong together.
class TableRaceTest : public store::StoreFixture {
 protected:
  void Open(int64_t width, int64_t max_resident_bytes) {
    width_ = width;
    options_.max_resident_bytes = max_resident_bytes;
    options_.make_tables = Tables::Make;
    ASSERT_TRUE(Ok(Reopen()));
  }

  absl::Status Upsert(int64_t first, int64_t count, int64_t stamp) {
    Block block = {{ScalarField("id", Type::kText)},
                   {ScalarField("tags", Type::kTextList)},
                   {{"vector", Type::kVector, DType::kInt64, width_}}};
    const std::vector<int64_t> vector(width_, stamp);
    std::string tags;
    for (int64_t i = 0; i <= stamp % 3; ++i) AppendCell(tags, absl::StrCat(stamp));
    for (int64_t row = first; row < first + count; ++row) {
      block[0].Add(IdOf(row));
      block[1].Add(tags);
      block[2].Add(absl::string_view(reinterpret_cast<const char*>(vector.data()), 8 * width_));
    }
    Write write{.table = "t", .persist = false};
    write.blocks.push_back(std::move(block));
    write.find = [this](const Pin& table, const Question& question) {
      return api::OwnRows(*store_).Find(table, {}, question);
    };
    return store_->tables().Commit(write, false).status();
  }

  static void ExpectWhole(const Values& tags, const Values& vectors) {
    for (int64_t row = 0; row < tags.rows; ++row) {
      absl::string_view run = *tags.At(row);
      EXPECT_EQ(TakeCell(run), absl::StrCat(NumberIn<int64_t>(*vectors.At(row))));
    }
  }

  void ReadLikeABatch() {
    const Pin table = *store_->tables().Find("t");
    std::this_thread::yield();  // a job waits in a queue
    const store::ReadLease lease({&table->died, 1});
    EXPECT_TRUE(Ok(store_->OnDevice([&](device::Workspace& workspace) {
      const std::vector<int64_t> rows = ListRows(workspace, {table});
      EXPECT_EQ(rows.size(), kRows);
      std::vector<Values> read(3);
      for (int i = 0; i < 3; ++i) {
        ReadColumn(workspace, table->columns[i], std::span(rows).first(2), read[i]);
      }
      EXPECT_TRUE(table->ids().dictionary->Find(*read[0].At(0)));
      ExpectWhole(read[1], read[2]);
      return absl::OkStatus();
    })));
  }

  void ReadLikeGet(int64_t number) {
    Values ids{ScalarField("id", Type::kText)};
    ids.Add(IdOf(number));
    const absl::StatusOr<Found> found = api::OwnRows(*store_).Find(
        *store_->tables().Hold("t"), {}, {.ids = &ids, .columns = {0, 1, 2}});
    ASSERT_TRUE(Ok(found.status()));
    ASSERT_EQ(found->rows(), 1);
    EXPECT_EQ(found->columns[0].At(0), IdOf(number));
    ExpectWhole(found->columns[1], found->columns[2]);
  }

  // Until readers have raced with so many compactions.
  void Race(int compactions) {
    ASSERT_TRUE(Ok(Upsert(0, kRows, 0)));
    std::atomic<bool> done = false;
    std::vector<std::jthread> threads;
    const auto repeat = [&](auto step) {
      threads.emplace_back([&done, step] {
        for (int64_t turn = 0; !done && !HasFailure(); ++turn) {
          step(turn);
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
      });
    };
    repeat([this](int64_t /*turn*/) { ReadLikeABatch(); });
    repeat([this](int64_t turn) { ReadLikeGet(turn % kRows); });
    for (int64_t writer = 0; writer < 3; ++writer) {
      repeat([this, writer](int64_t turn) {
        EXPECT_TRUE(Ok(Upsert((turn * 7 + writer) % kRows, 1, 3 * turn + writer)));
      });
    }
    int64_t last_rows = 0;
    EXPECT_TRUE(store::Eventually([&] {
      const int64_t rows = (*store_->tables().Find("t"))->rows;
      if (rows < std::exchange(last_rows, rows)) --compactions;
      return compactions == 0 || HasFailure();
    }));
    done = true;
  }

  int64_t width_ = 0;
};

TEST_F(TableRaceTest, ReadersAndWritersGoOnWhileATableIsCopied) {
  Open(/*width=*/4, int64_t{1} << 30);
  Race(/*compactions=*/3);
}

TEST_F(TableRaceTest, ReadersAndWritersGoOnWhileRowsSlideDown) {
  Open(/*width=*/45'000, int64_t{18} << 20);
  Race(/*compactions=*/2);
}

}  // namespace
}  // namespace vecreduce::table::table_race_test
