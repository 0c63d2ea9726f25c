#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <random>
#include <thread>

#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::store_race_test {
namespace {

using std::chrono::milliseconds;
using StoreRaceTest = StoreFixture;

constexpr int64_t kWidth = 32;  // so that rows have norms

template <typename T>
bool StillWaiting(const std::future<T>& result) {
  return result.wait_for(milliseconds(50)) == std::future_status::timeout;
}

// Every version that a name has had. The writer adds each one before it can be seen.
class History {
 public:
  void Add(const Matrix& version) {
    const std::lock_guard lock(mutex_);
    versions_.push_back(version);
  }

  bool Has(const Matrix& seen) {
    const std::lock_guard lock(mutex_);
    return std::find(versions_.rbegin(), versions_.rend(), seen) != versions_.rend();
  }

 private:
  std::mutex mutex_;
  std::vector<Matrix> versions_;
};

TEST_F(StoreRaceTest, ReadersSeeOnlyWholeVersions) {
  History history;
  std::atomic<bool> done = false;
  std::atomic<int> reads = 0;
  const auto read_like_a_batch = [&] {
    while (!done) {
      const Pin pin = store_->Find("x");
      std::this_thread::yield();  // a job waits in a queue
      if (pin) {
        ASSERT_TRUE(history.Has(Read(pin)));
        ++reads;
      }
    }
  };
  const auto read_like_get = [&] {
    while (!done) {
      Pin pin = store_->Find("x");
      std::this_thread::yield();
      if (!pin) continue;
      Reader reader(*store_, std::exchange(pin, nullptr), std::nullopt);
      Matrix seen{kWidth};
      while (reader.rows_left() > 0) {
        seen.Append(Read(reader, std::min<int64_t>(reader.rows_left(), 5), kWidth).value());
        std::this_thread::yield();
      }
      ASSERT_TRUE(history.Has(seen));
    }
  };
  std::vector<std::thread> readers;
  for (int i = 0; i < 2; ++i) {
    readers.emplace_back(read_like_a_batch);
    readers.emplace_back(read_like_get);
  }

  std::mt19937 random(2);
  Matrix current;
  for (int step = 0; (step < 400 || reads < 200) && !HasFailure(); ++step) {
    const auto stamp = static_cast<float>(step);
    if (step % 40 == 0) {
      if (step % 80 == 0) {
        EXPECT_TRUE(Ok(store_->Delete("x")));
      }
      current = Matrix::Filled(20, kWidth, stamp);
      history.Add(current);
      EXPECT_TRUE(Ok(Put({.name = "x"}, current)));
    } else if (random() % 3 == 0) {
      const Matrix more = Matrix::Filled(2, kWidth, stamp);
      current.Append(more);
      history.Add(current);
      EXPECT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, more)));
    } else {
      const std::vector<int64_t> at = {0, 1 + static_cast<int64_t>(random() % 18),
                                       current.rows() - 1};
      current.Overwrite(at, Matrix::Filled(3, kWidth, stamp));
      history.Add(current);
      EXPECT_TRUE(Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = at},
                         Matrix::Filled(3, kWidth, stamp))));
    }
  }
  done = true;
  for (std::thread& reader : readers) reader.join();
}

TEST_F(StoreRaceTest, ConcurrentAppendsAllLandWhole) {
  options_.data_dir = folder_.path();
  ASSERT_TRUE(Ok(Reopen()));
  std::vector<std::thread> writers;
  for (int writer = 0; writer < 4; ++writer) {
    writers.emplace_back([this, writer] {
      for (int i = 0; i < 10; ++i) {
        EXPECT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend, .persist = true},
                           Matrix::Filled(3, 1, static_cast<float>(writer * 10 + i)))));
      }
    });
  }
  for (std::thread& writer : writers) writer.join();
  const std::optional<Matrix> landed = Read("x");
  ASSERT_EQ(landed.value().rows(), 120);
  for (int block = 0; block < 40; ++block) {
    const auto first = std::find(landed->values.begin(), landed->values.end(), block);
    ASSERT_GE(landed->values.end() - first, 3);
    EXPECT_EQ(std::count(first, first + 3, block), 3);
  }
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), landed);
}

TEST_F(StoreRaceTest, LeasesInEitherOrderAndWritersDoNotDeadlock) {
  std::vector<std::thread> threads;
  for (const char* name : {"a", "b"}) ASSERT_TRUE(Ok(Put({.name = name}, Matrix::Filled(2, 1, 0))));
  for (const auto& names : {std::pair("a", "b"), std::pair("b", "a")}) {
    threads.emplace_back([this, names] {
      for (int i = 1; i <= 200; ++i) {
        EXPECT_TRUE(Ok(Put({.name = names.first, .verb = Verb::kOverwrite, .at_rows = {1}},
                           Matrix::Filled(1, 1, static_cast<float>(i)))));
      }
    });
    threads.emplace_back([this, names] {
      for (int i = 0; i < 500; ++i) {
        const std::vector<Pin> pins = {store_->Find(names.first), store_->Find(names.second),
                                       store_->Find(names.first)};
        const ReadLease lease(pins);
        std::this_thread::yield();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(Read("a"), (Matrix{1, {0, 200}}));
  EXPECT_EQ(Read("b"), (Matrix{1, {0, 200}}));
}

TEST_F(StoreRaceTest, OverwritingWaitsForLeasesAndForShorterVersions) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(2, 1, 0))));
  Pin shorter = store_->Find("x");
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(1, 1, 0))));
  const Pin current = store_->Find("x");
  auto put = std::async(std::launch::async, [this] {
    return Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {0}}, Matrix::Filled(1, 1, 7));
  });
  EXPECT_TRUE(StillWaiting(put));
  EXPECT_EQ(Read(shorter), Matrix::Filled(2, 1, 0));
  ReadLease lease({&current, 1});
  shorter.reset();
  EXPECT_TRUE(StillWaiting(put));
  lease.Release();
  EXPECT_TRUE(Ok(put.get()));
  EXPECT_EQ(Read(current), (Matrix{1, {7, 0, 0}}));
}

TEST_F(StoreRaceTest, AWaitingPutCanBeCancelledAndDoesNotHoldUpResults) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(2, 1, 0))));
  Pin shorter = store_->Find("x");
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(1, 1, 0))));
  std::atomic<bool> cancelled = false;
  const auto overwrite = [&] {
    const auto writer = Begin({.name = "x", .verb = Verb::kOverwrite, .at_rows = {0}});
    EXPECT_TRUE(Ok(Add(*writer, Matrix::Filled(1, 1, 7))));
    return writer->Commit(cancelled).status();
  };
  auto put = std::async(std::launch::async, overwrite);
  EXPECT_TRUE(StillWaiting(put));
  cancelled = true;
  EXPECT_EQ(put.get().code(), absl::StatusCode::kCancelled);
  EXPECT_EQ(Read("x"), Matrix::Filled(3, 1, 0));

  // The job that the Put waits for stores its result under the same name.
  cancelled = false;
  put = std::async(std::launch::async, overwrite);
  EXPECT_TRUE(StillWaiting(put));
  EXPECT_TRUE(Ok(store_->Commit({{Produce("x", Matrix::Filled(1, 1, 7)).value()}}).status()));
  shorter.reset();
  EXPECT_TRUE(Ok(put.get()));
  EXPECT_EQ(Read("x"), Matrix::Filled(1, 1, 7));
}

TEST_F(StoreRaceTest, AStalledPutDelaysNobody) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Filled(1, 1, 0))));
  const auto stalled = Begin({.name = "x", .verb = Verb::kAppend});
  ASSERT_TRUE(Ok(Add(*stalled, Matrix::Filled(1, 1, 3))));
  ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, Matrix::Filled(1, 1, 2))));
  ASSERT_TRUE(
      Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = {0}}, Matrix::Filled(1, 1, 1))));
  EXPECT_EQ(Read("x"), Matrix::Counting(2, 1, 1));
  ASSERT_TRUE(Ok(Commit(*stalled)));
  EXPECT_EQ(Read("x"), Matrix::Counting(3, 1, 1));
}

}  // namespace
}  // namespace vecreduce::store::store_race_test
