#include "server/batch/queues.h"

#include <gmock/gmock.h>

#include <deque>
#include <optional>
#include <vector>

namespace vecreduce::batch::queues_test {
namespace {

using std::chrono::milliseconds;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr Clock::time_point kStart{std::chrono::hours(1)};
constexpr int64_t kHeavy = Policy().heavy_work_bytes;

struct Spec {
  uint32_t space = 0;
  uint64_t caller = 0;
  uint32_t variant = 0;
  const void* scanned = nullptr;
  int64_t bytes = 1;
  int64_t work_bytes = 1;
  int64_t scan_queries = 0;
  bool alone = false;
  Clock::time_point arrival = kStart;
};

// Knows tasks by the order in which they were pushed.
class Line {
 public:
  explicit Line(const Policy& policy = {}) : queues(policy) {}

  Task& Push(const Spec& spec = {}) {
    Numbered& task = tasks_.emplace_back();
    task.number = static_cast<int>(tasks_.size()) - 1;
    task.arrival = spec.arrival;
    task.space = spec.space;
    task.caller = spec.caller;
    task.bytes = spec.bytes;
    task.demand = {.key = {spec.variant, spec.scanned},
                   .work_bytes = spec.work_bytes,
                   .scan_queries = spec.scan_queries,
                   .alone = spec.alone};
    queues.Push(task);
    return task;
  }

  std::vector<int> Start(Clock::time_point now = kStart) {
    std::vector<Task*> batch;
    if (const auto queue = queues.Pop(now, batch, dead)) running_.push_back(*queue);
    return Numbers(batch);
  }

  void FinishOldest(milliseconds device_time = {}) {
    queues.Release(running_.front(), device_time);
    running_.pop_front();
  }

  std::vector<int> Run(Clock::time_point now = kStart) {
    std::vector<int> batch = Start(now);
    if (!batch.empty()) FinishOldest();
    return batch;
  }

  static std::vector<int> Numbers(const std::vector<Task*>& tasks) {
    std::vector<int> numbers;
    for (const Task* task : tasks) {
      numbers.push_back(static_cast<const Numbered*>(task)->number);
    }
    return numbers;
  }

  Queues queues;
  std::vector<Task*> dead;

 private:
  struct Numbered : Task {
    int number;
  };
  std::deque<Numbered> tasks_;
  std::deque<QueueId> running_;
};

TEST(QueuesTest, EqualKeysShareABatchAtOnce) {
  Line line;
  for (const uint32_t variant : {0, 1, 0, 1, 0}) line.Push({.variant = variant});
  EXPECT_THAT(line.Run(), ElementsAre(0, 2, 4));
  EXPECT_THAT(line.Run(), ElementsAre(1, 3));
  EXPECT_EQ(line.queues.waiting(), 0);
  EXPECT_EQ(line.queues.NextDue(), Clock::time_point::max());
}

TEST(QueuesTest, CallersTakeTurns) {
  Line line({.max_requests = 3});
  for (const uint64_t caller : {1, 1, 1, 1, 1, 2, 3, 2}) line.Push({.caller = caller});
  EXPECT_THAT(line.Run(), ElementsAre(0, 5, 6));
  EXPECT_THAT(line.Run(), ElementsAre(1, 7, 2));
  EXPECT_THAT(line.Run(), ElementsAre(3, 4));
}

TEST(QueuesTest, ANamespaceGainsNothingFromMoreCallersOrKeys) {
  Line line({.max_requests = 1});
  for (const uint32_t i : {0, 1, 2, 3}) line.Push({.caller = i, .variant = i});
  line.Push({.space = 1});
  line.Push({.space = 1});
  for (const int next : {0, 4, 1, 5, 2}) EXPECT_THAT(line.Run(), ElementsAre(next));
}

TEST(QueuesTest, AFreeSlotGoesToTheNamespaceWithFewestBatches) {
  Line line({.max_requests = 1});
  for (int i = 0; i < 6; ++i) line.Push();
  for (const int next : {0, 1, 2, 3}) EXPECT_THAT(line.Start(), ElementsAre(next));
  for (int i = 0; i < 3; ++i) line.Push({.space = 1});
  for (const int next : {6, 7, 4}) {
    line.FinishOldest();
    EXPECT_THAT(line.Start(), ElementsAre(next));
  }
}

TEST(QueuesTest, KeysTakeTurns) {
  Line line({.max_requests = 1});
  for (const uint32_t variant : {0, 0, 0, 1}) line.Push({.variant = variant});
  EXPECT_THAT(line.Run(), ElementsAre(0));
  EXPECT_THAT(line.Run(), ElementsAre(3));
  EXPECT_THAT(line.Run(), ElementsAre(1));
}

TEST(QueuesTest, BytesAndWorkBoundABatchButNotItsFirstTask) {
  Line line({.max_bytes = 100, .max_work_bytes = 100});
  for (const int64_t bytes : {60, 40, 500, 1}) line.Push({.bytes = bytes});
  line.Push({.work_bytes = 100});
  EXPECT_THAT(line.Run(), ElementsAre(0, 1));
  EXPECT_THAT(line.Run(), ElementsAre(2));
  EXPECT_THAT(line.Run(), ElementsAre(3));
  EXPECT_THAT(line.Run(), ElementsAre(4));
}

TEST(QueuesTest, ABatchHasNoMoreQueriesThanOneReadingServes) {
  const int corpus = 0;
  Line line({.max_scan_queries = 256});
  for (const int64_t queries : {200, 56, 1, 255, 1}) {
    line.Push({.scanned = &corpus, .scan_queries = queries});
  }
  EXPECT_THAT(line.Run(), ElementsAre(0, 1));
  EXPECT_THAT(line.Run(), ElementsAre(2, 3));
  EXPECT_THAT(line.Run(), ElementsAre(4));
}

TEST(QueuesTest, AScanIsWideOnlyIfEnoughQueriesWait) {
  const int corpus = 0;
  const auto first_batch = [&](const std::vector<int64_t>& waiting) {
    Line line({.max_scan_queries = 256});
    for (const int64_t queries : waiting) line.Push({.scanned = &corpus, .scan_queries = queries});
    return line.Run();
  };
  EXPECT_THAT(first_batch({100, 28, 63}), ElementsAre(0, 1));
  EXPECT_THAT(first_batch({100, 28, 64}), ElementsAre(0, 1, 2));
  EXPECT_THAT(first_batch({129, 1}), ElementsAre(0, 1));
}

TEST(QueuesTest, AFullScanDoesNotWaitForCompany) {
  const int corpus = 0;
  Line line({.max_scan_queries = 256, .max_delay = milliseconds(5)});
  line.Push({.scanned = &corpus, .scan_queries = 255});
  EXPECT_THAT(line.Start(), IsEmpty());
  for (int i = 0; i < 2; ++i) line.Push({.scanned = &corpus, .scan_queries = 1});
  EXPECT_THAT(line.Run(), ElementsAre(0, 1));
  EXPECT_THAT(line.Start(), IsEmpty());
}

TEST(QueuesTest, SomeTasksRunAlone) {
  Line line;
  for (const bool alone : {false, true, false, false}) line.Push({.alone = alone});
  EXPECT_THAT(line.Run(), ElementsAre(0));
  EXPECT_THAT(line.Run(), ElementsAre(1));
  EXPECT_THAT(line.Run(), ElementsAre(2, 3));
}

TEST(QueuesTest, OneScanOfACorpusIsInFlight) {
  const int corpus = 0;
  const int other = 0;
  Line line;
  line.Push({.scanned = &corpus});
  EXPECT_THAT(line.Start(), ElementsAre(0));
  line.Push({.scanned = &corpus});
  line.Push({.scanned = &other});
  EXPECT_THAT(line.Start(), ElementsAre(2));
  line.Push({.scanned = &corpus});
  EXPECT_THAT(line.Start(), IsEmpty());
  EXPECT_EQ(line.queues.NextDue(), Clock::time_point::max());
  line.FinishOldest();
  EXPECT_THAT(line.Start(), ElementsAre(1, 3));
}

TEST(QueuesTest, LightSearchesPassAHeavyOneOfTheSameCorpus) {
  const int corpus = 0;
  Line line;
  line.Push({.scanned = &corpus, .work_bytes = kHeavy});
  line.Push({.scanned = &corpus});
  EXPECT_THAT(line.Start(), ElementsAre(0));
  EXPECT_THAT(line.Start(), ElementsAre(1));
}

TEST(QueuesTest, ALargeScanIsPackedWhileTheLastOneRuns) {
  const int corpus = 0;
  Line line({.min_overlapped_requests = 2});
  const auto push = [&](int count) {
    for (int i = 0; i < count; ++i) line.Push({.scanned = &corpus});
  };
  push(1);
  EXPECT_THAT(line.Start(), ElementsAre(0));
  push(2);
  EXPECT_EQ(line.queues.NextDue(), Clock::time_point::max());  // no scan has been timed yet
  line.FinishOldest(milliseconds(5));
  EXPECT_THAT(line.Start(), ElementsAre(1, 2));

  push(1);
  EXPECT_EQ(line.queues.NextDue(), Clock::time_point::max());  // too few
  push(1);
  EXPECT_EQ(line.queues.NextDue(), kStart + milliseconds(5));
  EXPECT_THAT(line.Start(kStart + milliseconds(4)), IsEmpty());
  EXPECT_THAT(line.Start(kStart + milliseconds(5)), ElementsAre(3, 4));

  push(2);
  EXPECT_EQ(line.queues.NextDue(), Clock::time_point::max());  // never a third
  line.FinishOldest(milliseconds(6));
  EXPECT_EQ(line.queues.NextDue(), kStart + milliseconds(11));
}

TEST(QueuesTest, HeavyTasksAndScansLeaveASlotForSmallCalls) {
  const int corpora[2] = {};
  Line line({.slots = 4});
  for (int i = 0; i < 3; ++i) line.Push({.work_bytes = kHeavy, .alone = true});
  EXPECT_THAT(line.Start(), ElementsAre(0));
  EXPECT_THAT(line.Start(), ElementsAre(1));
  EXPECT_THAT(line.Start(), IsEmpty());
  for (const int& corpus : corpora) line.Push({.scanned = &corpus});
  EXPECT_THAT(line.Start(), ElementsAre(3));
  EXPECT_THAT(line.Start(), IsEmpty());
  line.Push();
  EXPECT_THAT(line.Start(), ElementsAre(5));
}

TEST(QueuesTest, OneSlotStillRunsEveryKind) {
  const int corpus = 0;
  Line line({.slots = 1});
  line.Push({.scanned = &corpus, .work_bytes = kHeavy});
  EXPECT_THAT(line.Run(), ElementsAre(0));
}

TEST(QueuesTest, ADelayEndsWhenItIsOverOrTheBatchIsFull) {
  Line line({.max_requests = 2, .max_delay = milliseconds(5)});
  line.Push();
  EXPECT_EQ(line.queues.NextDue(), kStart + milliseconds(5));
  EXPECT_THAT(line.Run(kStart + milliseconds(1)), IsEmpty());
  line.Push({.arrival = kStart + milliseconds(2)});
  line.Push({.arrival = kStart + milliseconds(3)});
  EXPECT_THAT(line.Run(kStart + milliseconds(3)), ElementsAre(0, 1));
  EXPECT_THAT(line.Run(kStart + milliseconds(7)), IsEmpty());
  EXPECT_THAT(line.Run(kStart + milliseconds(8)), ElementsAre(2));
}

TEST(QueuesTest, DeadTasksNeverJoinABatch) {
  Line line;
  line.Push({.variant = 1}).cancelled = true;
  line.Push().deadline = kStart;
  line.Push();
  EXPECT_THAT(line.Run(), ElementsAre(2));
  EXPECT_THAT(Line::Numbers(line.dead), ElementsAre(0, 1));
}

TEST(QueuesTest, DeadTasksLeaveWhileTheRestWait) {
  Line line;
  line.Push({.caller = 1}).cancelled = true;
  line.Push({.caller = 2});
  line.Push({.caller = 2}).deadline = kStart + milliseconds(1);
  line.Push({.caller = 2});
  line.queues.RemoveDead(kStart + milliseconds(1), line.dead);
  EXPECT_THAT(Line::Numbers(line.dead), ElementsAre(0, 2));
  EXPECT_EQ(line.queues.waiting(), 2);
  EXPECT_THAT(line.Run(), ElementsAre(1, 3));
}

}  // namespace
}  // namespace vecreduce::batch::queues_test
