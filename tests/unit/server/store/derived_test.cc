// Derived data as plans use it. A block here holds a copy of its tensor's rows.
#include <atomic>
#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "server/store/derived_cache.h"
#include "tests/support/engine_rig.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::derived_test {
namespace {

using testing::ElementsAre;
using Use = std::unique_ptr<DerivedCache::Use>;

constexpr int64_t kWidth = 8;
constexpr int64_t kRowBytes = kWidth * sizeof(float);
constexpr int64_t kRowCost = kRowBytes;  // of a tensor, too narrow for norms
constexpr DerivedKind kCopy{.key = 1, .fixed_bytes = 256, .bytes_per_row = kRowBytes};

template <typename T>
bool StillWaiting(const std::future<T>& result) {
  return result.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
}

class DerivedTest : public StoreFixture {
 protected:
  DerivedCache& cache() { return store_->derived(); }

  void Add(const std::string& name, int64_t rows) {
    EXPECT_TRUE(Ok(Put({name, Verb::kAppend}, Matrix::Counting(rows, kWidth, next_ += 1000))));
  }

  void Overwrite(const std::vector<int64_t>& at) {
    EXPECT_TRUE(Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = at},
                       Matrix::Counting(std::ssize(at), kWidth, next_ += 1000))));
  }

  // What a batch is given. It fills what it must, and the test fails unless all is then right.
  struct Seen : Derived {
    std::vector<int64_t> stale;
  };
  Seen Refresh(const Pin& pin) {
    const ReadLease lease({&pin, 1});
    const Use use = cache().Acquire(*pin, kCopy);
    if (!use) return {};
    const Derived& view = use->view();
    std::byte* rows = view.data + kCopy.fixed_bytes;
    EXPECT_TRUE(Ok(store_->OnDevice([&](device::Workspace& workspace) {
      const auto copy = [&](int64_t first, int64_t count) {
        if (count > 0)
          workspace.Copy(rows + first * kRowBytes, pin->data + first * kRowBytes,
                         count * kRowBytes);
      };
      copy(view.current_rows, view.rows - view.current_rows);
      for (const int64_t row : view.stale_rows) copy(row, 1);
      workspace.Wait();
      use->DeclareCurrent();
      const std::byte* derived = workspace.ReadBytes(rows, view.rows * kRowBytes);
      const std::byte* tensor = workspace.ReadBytes(pin->data, view.rows * kRowBytes);
      workspace.Wait();
      EXPECT_EQ(std::memcmp(derived, tensor, view.rows * kRowBytes), 0);
      return absl::OkStatus();
    })));
    return {view, {view.stale_rows.begin(), view.stale_rows.end()}};
  }
  Seen Refresh(const std::string& name = "x") { return Refresh(store_->Find(name)); }

  void Limit(int64_t rows) {
    options_.max_resident_bytes = rows * kRowCost;
    ASSERT_TRUE(Ok(Reopen()));
  }

  float next_ = 0;
};

TEST_F(DerivedTest, OnlyWhatWasWrittenIsFilledAgain) {
  Add("x", 0);
  EXPECT_FALSE(Refresh());
  Add("x", 1000);
  const Seen first = Refresh();
  EXPECT_EQ(first.current_rows, 0);
  EXPECT_EQ(first.rows, 1000);
  EXPECT_EQ(cache().bytes(), 256 + 1280 * kRowBytes);
  EXPECT_EQ(store_->resident_bytes(), 1000 * kRowCost);
  EXPECT_FALSE(Refresh().needs_filling());

  Add("x", 100);
  Overwrite({999, 7, 1050});
  Overwrite({7, 3});
  const Seen second = Refresh();
  EXPECT_EQ(second.data, first.data);
  EXPECT_EQ(second.current_rows, 1000);
  EXPECT_THAT(second.stale, ElementsAre(3, 7, 999));
  EXPECT_FALSE(Refresh().needs_filling());
}

TEST_F(DerivedTest, ItStartsAnewWhenOutgrownMostlyStaleOrReplacedAndGoesWithItsTensor) {
  Add("x", 16);
  Refresh();
  Overwrite({1, 2, 3});
  EXPECT_EQ(Refresh().current_rows, 0);
  Add("x", 241);
  const Seen longer = Refresh();
  EXPECT_EQ(longer.current_rows, 0);
  EXPECT_EQ(longer.capacity_rows, 512);
  ASSERT_TRUE(Ok(Put({"x"}, Matrix::Filled(257, kWidth, 1))));
  EXPECT_EQ(cache().bytes(), 0);
  EXPECT_EQ(Refresh().current_rows, 0);
  ASSERT_TRUE(Ok(store_->Delete("x")));
  EXPECT_EQ(cache().bytes(), 0);
}

TEST_F(DerivedTest, OlderVersionsAndOtherKeysKeepTheirOwnView) {
  Add("x", 10);
  const Pin shorter = store_->Find("x");
  Add("x", 5);
  Refresh();
  EXPECT_EQ(cache().Acquire(*shorter, {2, 0, 1})->view().current_rows, 0);
  ASSERT_TRUE(Ok(Put({"x"}, Matrix::Filled(15, kWidth, 1))));
  Refresh();
  const Seen old = Refresh(shorter);
  EXPECT_EQ(old.rows, 10);
  EXPECT_EQ(old.current_rows, 10);
}

TEST_F(DerivedTest, OthersWaitForAFillAndTakeItOverIfItFails) {
  Add("x", 100);
  Refresh();
  Overwrite({5});
  const Pin shorter = store_->Find("x");
  Add("x", 10);
  Use failing = cache().Acquire(*store_->Find("x"), kCopy);
  EXPECT_EQ(cache().Acquire(*shorter, kCopy), nullptr);  // it must not wait for itself
  auto other = std::async(std::launch::async, [&] { return Refresh(); });
  EXPECT_TRUE(StillWaiting(other));
  failing.reset();
  const Seen seen = other.get();
  EXPECT_EQ(seen.current_rows, 100);
  EXPECT_THAT(seen.stale, ElementsAre(5));

  // A version whose rows are all current need not wait.
  Add("x", 10);
  const Use filling = cache().Acquire(*store_->Find("x"), kCopy);
  EXPECT_EQ(std::async(std::launch::async, [&] { return Refresh(shorter); }).get().current_rows,
            100);
}

TEST_F(DerivedTest, ItUsesSpareRoomAndGivesAllOfItBackToTensors) {
  Limit(10'000);
  Add("x", 8000);
  const Seen partial = Refresh();
  EXPECT_EQ(partial.rows, 1536);
  Add("x", 100);
  EXPECT_FALSE(Refresh().needs_filling());
  Add("x", 1900);
  EXPECT_EQ(cache().bytes(), 0);
  EXPECT_FALSE(Refresh());

  ASSERT_TRUE(Ok(store_->Delete("x")));
  Add("x", 1000);
  Add("ballast", 8500);
  EXPECT_EQ(Refresh().rows, 256);
  ASSERT_TRUE(Ok(store_->Delete("ballast")));
  EXPECT_EQ(Refresh().rows, 1000);
}

TEST_F(DerivedTest, ABlockGivesWayToAnotherOnlyOnceItIsIdle) {
  Limit(10'000);
  Add("x", 4000);
  Add("y", 4000);
  ASSERT_TRUE(Refresh("x"));
  EXPECT_FALSE(Refresh("y"));
  clock_.Advance(DerivedCache::kPatience);
  EXPECT_TRUE(Refresh("y"));
  EXPECT_FALSE(Refresh("x"));
}

TEST_F(DerivedTest, AHumbleBlockIsWholeAndKeepsNoOtherFromItsRoom) {
  constexpr DerivedKind kHumble{.key = 2, .bytes_per_row = kRowBytes, .humble = true};
  const auto humble_rows = [&](const std::string& name) -> int64_t {
    const Use use = cache().Acquire(*store_->Find(name), kHumble);
    return use ? use->view().rows : 0;
  };
  Limit(13'000);
  Add("x", 3000);
  Add("y", 5000);
  EXPECT_EQ(humble_rows("y"), 0);
  EXPECT_EQ(humble_rows("x"), 3000);
  EXPECT_EQ(Refresh("x").rows, 3000);
  clock_.Advance(DerivedCache::kPatience);
  EXPECT_EQ(humble_rows("x"), 0);
  EXPECT_FALSE(Refresh("x").needs_filling());
}

TEST_F(DerivedTest, AHumbleBlockIsNotDroppedInVain) {
  constexpr DerivedKind kHumble{.key = 2, .bytes_per_row = 1, .humble = true};
  Limit(10'000);
  Add("x", 6000);
  Add("y", 100);
  ASSERT_LT(Refresh("x").rows, 6000);
  ASSERT_TRUE(cache().Acquire(*store_->Find("y"), kHumble));
  const int64_t bytes = cache().bytes();
  Refresh("x");
  EXPECT_EQ(cache().bytes(), bytes);
}

TEST_F(DerivedTest, ADeviceThatIsShortGivesFewerRows) {
  Add("x", 100'000);
  device_->device_pool().Trim();
  faults_->max_allocation_bytes = 1 << 20;
  const Use use = cache().Acquire(*store_->Find("x"), kCopy);
  EXPECT_EQ(use->view().rows, 31'232);
}

TEST_F(DerivedTest, ATensorThatFindsTheDeviceFullWaitsForABlockInUse) {
  constexpr int64_t kBytes = 6 << 20;
  Add("x", 1);
  Use use = cache().Acquire(*store_->Find("x"),
                            {.key = 2, .fixed_bytes = kBytes / 3, .bytes_per_row = 1});
  device_->device_pool().Trim();
  faults_->max_device_bytes = faults_->device_bytes + kBytes - (1 << 20);
  auto tensor = std::async(std::launch::async,
                           [&] { return store_->Reserve("y", DType::kInt8, {kBytes}).status(); });
  EXPECT_TRUE(StillWaiting(tensor));
  use.reset();
  EXPECT_TRUE(Ok(tensor.get()));
  EXPECT_EQ(cache().bytes(), 0);
  EXPECT_FALSE(Refresh());
  clock_.Advance(DerivedCache::kPatience);
  faults_->max_device_bytes = INT64_MAX;
  EXPECT_TRUE(Refresh());
}

TEST_F(DerivedTest, ACardThatIsReallyFullGivesABlockUpForATensorOrForScratch) {
  if (!device_->on_gpu()) GTEST_SKIP() << "the host promises memory that it does not have";
  const int64_t most = device_->memory_bytes() / 5 * 3;
  Limit(most);  // far more than the card has
  Add("x", 1);
  const auto fill_the_card = [&] {
    clock_.Advance(DerivedCache::kPatience);
    return cache().Acquire(*store_->Find("x"), {2, most, 1}) != nullptr;
  };
  ASSERT_TRUE(fill_the_card());
  EXPECT_TRUE(Ok(store_->Reserve("y", DType::kInt8, {most}).status()));
  ASSERT_TRUE(fill_the_card());
  EXPECT_NO_THROW(device_->device_pool().Take(most));
  EXPECT_EQ(cache().bytes(), 0);
}

TEST_F(DerivedTest, StaysRightForBatchesOnManyStreamsUnderWritesAndPressure) {
  Limit(3000);
  Add("x", 100);
  std::atomic<bool> done = false;
  std::atomic<int> reused = 0;
  std::vector<std::jthread> batches;
  for (int i = 0; i < 3; ++i) {
    batches.emplace_back([&] {
      while (!done) {
        const Pin pin = store_->Find("x");
        std::this_thread::yield();  // a job waits in a queue
        if (Refresh(pin).current_rows > 0) ++reused;
      }
    });
  }
  std::mt19937 random(3);
  for (int step = 1; (step < 300 || reused < 300) && !HasFailure(); ++step) {
    if (step % 50 == 0) {
      EXPECT_TRUE(Ok(Put({"x"}, Matrix::Counting(100, kWidth, next_ += 1000))));
    } else if (step % 20 == 0) {
      store_->Reserve("ballast", DType::kInt8, {2300 * kRowCost}).IgnoreError();
    } else if (random() % 2 == 0) {
      Add("x", 1 + random() % 20);
    } else {
      Overwrite({static_cast<int64_t>(random() % 99), store_->Find("x")->shape[0] - 1});
    }
  }
  done = true;
}

class DerivedInTheEngineTest : public testing::Test {
 protected:
  DerivedInTheEngineTest() {
    const auto writer = Writer::Open(*rig_.store, {"x"}).value();
    EXPECT_TRUE(Ok(writer->AddSent(DType::kInt8, {4}, std::as_bytes(std::span("abc")))));
    EXPECT_TRUE(Ok(writer->Commit(false).status()));
  }

  static device::DeviceOptions With(const std::shared_ptr<test::Faults>& faults) {
    device::DeviceOptions options = test::TestDeviceOptions();
    options.wrap_driver = test::WithFaults(faults);
    return options;
  }

  absl::StatusCode Run(const std::function<void(ops::Batch&, const Derived&)>& plan) {
    test::EchoJob& job = rig_.NewJob();
    job.pins = {rig_.store->Find("x")};
    job.also = [&](ops::Batch& batch) { plan(batch, batch.Derive(job.pins[0], {1, 7 << 20, 1})); };
    return rig_.Submit(job).Code();
  }

  const std::shared_ptr<test::Faults> faults_ = std::make_shared<test::Faults>();
  test::EngineRig rig_{{}, With(faults_)};
};

TEST_F(DerivedInTheEngineTest, OnlyADeclaredFillCounts) {
  std::vector<int64_t> current;
  const auto fail = [&](ops::Batch&, const Derived& derived) {
    current.push_back(derived.current_rows);
    throw device::Error(device::Error::Kind::kRejected, "a bad launch");
  };
  const auto fill = [&](ops::Batch& batch, const Derived& derived) {
    current.push_back(derived.current_rows);
    batch.DeclareCurrent(derived);
  };
  EXPECT_EQ(Run(fail), absl::StatusCode::kInternal);
  EXPECT_EQ(Run(fill), absl::StatusCode::kOk);
  EXPECT_EQ(Run(fill), absl::StatusCode::kOk);
  EXPECT_THAT(current, ElementsAre(0, 0, 4));
  EXPECT_THAT(rig_.service->metrics().Text(),
              testing::HasSubstr("\nvecreduce_sketch_bytes 7340288\n"));
}

TEST_F(DerivedInTheEngineTest, ABatchThatNeedsItsOwnBlocksRoomRunsAgainWithoutIt) {
  rig_.device->device_pool().Trim();
  faults_->max_device_bytes = faults_->device_bytes + (36 << 20);
  std::vector<bool> had_block;
  const auto hungry = [&](ops::Batch& batch, const Derived& derived) {
    had_block.push_back(static_cast<bool>(derived));
    const device::PooledBlock scratch = rig_.device->device_pool().Take(28 << 20);
    batch.DeclareCurrent(derived);
  };
  EXPECT_EQ(Run(hungry), absl::StatusCode::kOk);
  EXPECT_THAT(had_block, ElementsAre(true, false));
}

}  // namespace
}  // namespace vecreduce::store::derived_test
