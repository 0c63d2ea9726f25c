#include "server/engine/engine.h"

#include <gmock/gmock.h>

#include <future>
#include <random>
#include <thread>
#include <vector>

#include "tests/support/engine_rig.h"
#include "tests/support/faulty_driver.h"

namespace vecreduce::engine::engine_test {
namespace {

using absl::StatusCode;
using batch::Clock;
using std::chrono::milliseconds;
using test::EchoJob;
using test::EngineRig;
using testing::HasSubstr;

// Submits the jobs so that they are all waiting when a slot first looks.
void SubmitTogether(EngineRig& rig, const std::vector<EchoJob*>& jobs) {
  rig.engine->Pause();
  for (EchoJob* job : jobs) rig.Submit(*job);
  rig.engine->Resume();
}

TEST(EngineTest, WaitingJobsShareALaunchAndADelivery) {
  EngineRig rig;
  std::vector<EchoJob*> jobs;
  for (int i = 0; i < 64; ++i) jobs.push_back(&rig.NewJob(i));
  SubmitTogether(rig, jobs);
  for (EchoJob* job : jobs) EXPECT_TRUE(job->Echoed());
  EXPECT_EQ(rig.deliveries, 1);
  EXPECT_GT(jobs[0]->kernel_time.count(), 0);
  const std::string text = rig.service->metrics().Text();
  for (const char* line : {"vecreduce_kernel_launches_total{operation=\"Reduce\"} 1\n",
                           "vecreduce_batch_requests_sum{operation=\"Reduce\"} 64\n",
                           "vecreduce_queue_requests{operation=\"Reduce\"} 0\n",
                           "_seconds_count{operation=\"Reduce\",stage=\"queue\"} 64\n",
                           "_seconds_count{operation=\"Reduce\",stage=\"kernel\"} 1\n"}) {
    EXPECT_NE(text.find(line), std::string::npos) << line;
  }
}

TEST(EngineTest, OnlyATinyJobRunsOnItsCallersThread) {
  for (const bool tiny : {true, false}) {
    EngineRig rig;
    EchoJob& job = rig.NewJob(tiny ? 768 : 100'000);
    std::thread::id ran_on;
    job.also = [&](ops::Batch&) { ran_on = std::this_thread::get_id(); };
    EXPECT_TRUE(rig.Submit(job).Echoed());
    EXPECT_EQ(ran_on == std::this_thread::get_id(), tiny);
  }
}

TEST(EngineTest, DeadJobsComeBackWithoutASlot) {
  EngineRig rig;
  rig.engine->Pause();
  EchoJob& late = rig.NewJob();
  late.deadline = Clock::now() + milliseconds(5);
  rig.Submit(late);
  EchoJob& cancelled = rig.Submit(rig.NewJob());
  EchoJob& patient = rig.Submit(rig.NewJob());
  cancelled.cancelled = true;
  EXPECT_EQ(late.Code(), StatusCode::kDeadlineExceeded);
  EXPECT_EQ(cancelled.Code(), StatusCode::kCancelled);
  EXPECT_EQ(rig.engine->waiting(), 1);
  rig.engine->Resume();
  EXPECT_TRUE(patient.Echoed());
}

TEST(EngineTest, SmallJobsPassLongOnesWhichStopWhenCancelled) {
  EngineRig rig;
  std::vector<EchoJob*> endless;
  for (int i = 0; i < 6; ++i) {
    EchoJob& job = rig.NewJob();
    job.demand.work_bytes = int64_t{1} << 40;
    job.also = [](ops::Batch& batch) {
      while (batch.Continue()) std::this_thread::sleep_for(milliseconds(1));
    };
    endless.push_back(&rig.Submit(job));
  }
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(rig.Submit(rig.NewJob()).Echoed());
  for (EchoJob* job : endless) job->cancelled = true;
  for (EchoJob* job : endless) {
    EXPECT_EQ(job->Code(), StatusCode::kCancelled);
    EXPECT_TRUE(job->results.empty());
  }
}

TEST(EngineTest, ADelayGathersJobsAndDrainingEndsIt) {
  EngineRig rig({.max_batch_delay = std::chrono::hours(1)});
  EchoJob& first = rig.Submit(rig.NewJob());
  EchoJob& second = rig.Submit(rig.NewJob());
  // A slot has passed them over by the time it answers a later job that waits for nobody.
  EchoJob& later = rig.NewJob();
  later.demand = {.key = {.variant = 1}, .alone = true};
  EXPECT_TRUE(rig.Submit(later).Echoed());
  EXPECT_EQ(rig.engine->waiting(), 2);
  EXPECT_TRUE(rig.engine->Drain(Clock::now() + std::chrono::seconds(30)));
  EXPECT_EQ(rig.deliveries, 2);
  EXPECT_TRUE(first.Echoed() && second.Echoed());
}

TEST(EngineTest, ADelayRunsOut) {
  EngineRig rig({.max_batch_delay = milliseconds(10)});
  const Clock::time_point start = Clock::now();
  EXPECT_TRUE(rig.Submit(rig.NewJob()).Echoed());
  EXPECT_GE(Clock::now() - start, milliseconds(10));
}

TEST(EngineTest, StoppingAnswersWhoeverWaits) {
  EngineRig rig;
  rig.engine->Pause();
  EchoJob& job = rig.Submit(rig.NewJob());
  EXPECT_FALSE(rig.engine->Drain(Clock::now()));
  rig.service->StopEngine();
  EXPECT_EQ(job.Code(), StatusCode::kUnavailable);
}

TEST(EngineTest, RepliesOfUnforeseenSizeAreChargedAndLimited) {
  EngineRig rig;
  EchoJob& fits = rig.NewJob(100);
  EchoJob& too_long = rig.NewJob(100);
  EchoJob& no_room = rig.NewJob(100);
  fits.output.max_reply_bytes = 800;
  too_long.output.max_reply_bytes = 799;
  batch::Admission tight(2000);
  no_room.ticket = *tight.Admit(0, no_room.bytes);
  for (EchoJob* job : {&fits, &too_long, &no_room}) job->size_foreseen = false;
  SubmitTogether(rig, {&too_long, &no_room, &fits});

  EXPECT_TRUE(fits.Echoed());
  EXPECT_GE(fits.ticket.bytes(), fits.bytes + 800);
  EXPECT_EQ(too_long.Code(), StatusCode::kResourceExhausted);
  EXPECT_THAT(too_long.status.ToString(), HasSubstr("--max_message_bytes"));
  EXPECT_EQ(no_room.Code(), StatusCode::kResourceExhausted);
  EXPECT_THAT(no_room.status.ToString(), HasSubstr("--max_queue_bytes"));
  no_room.ticket = {};
}

TEST(EngineTest, OnlyJobsThatSucceedStoreTheirResults) {
  EngineRig rig;
  EchoJob& good = rig.NewJob();
  EchoJob& failed = rig.NewJob();
  EchoJob& cancelled = rig.NewJob();
  good.output.store = {{"values", "good"}};
  failed.output.store = {{"values", "failed"}};
  cancelled.output.store = {{"values", "cancelled"}};
  failed.also = [&](ops::Batch&) { failed.Fail(absl::InvalidArgumentError("bad index")); };
  cancelled.also = [&](ops::Batch&) { cancelled.cancelled = true; };
  SubmitTogether(rig, {&failed, &good, &cancelled});

  ASSERT_EQ(good.Code(), StatusCode::kOk);
  EXPECT_EQ(good.results[0].stored_as, "good");
  EXPECT_EQ(failed.Code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(cancelled.Code(), StatusCode::kCancelled);
  ASSERT_EQ(rig.store->List().size(), 1U);

  const store::Pin pin = rig.store->Find("good");
  device::Workspace workspace(*rig.device);
  const auto stored = workspace.Read(reinterpret_cast<const int64_t*>(pin->data), 3);
  workspace.Wait();
  EXPECT_EQ(std::vector(stored.begin(), stored.end()), good.input);
}

TEST(EngineTest, EveryJobIsAnsweredOnceUnderChurn) {
  constexpr int kThreads = 4;
  constexpr int kJobs = 2000;
  const int corpus = 0;
  device::DeviceOptions device_options = test::TestDeviceOptions();
  device_options.poison = false;  // it would take most of the time
  EngineRig rig({.max_batch_requests = 16}, device_options);
  std::mt19937 random(1);
  std::vector<EchoJob*> jobs;
  for (int i = 0; i < kJobs; ++i) {
    EchoJob& job = *jobs.emplace_back(&rig.NewJob(random() % 50));
    job.caller = random() % 5;
    job.demand.key.variant = random() % 2;
    if (random() % 2 == 0) job.demand.key.scanned = &corpus;
    if (random() % 10 == 0) job.demand.work_bytes = int64_t{1} << 40;
  }
  std::vector<std::thread> threads;
  for (int first = 0; first < kThreads; ++first) {
    threads.emplace_back([&, first] {
      for (int i = first; i < kJobs; i += kThreads) {
        if (i % 3 == 0) jobs[i]->deadline = Clock::now() + std::chrono::microseconds(i);
        rig.Submit(*jobs[i]);
        if (i % 5 == 0) jobs[i]->cancelled = true;
        if (i % 7 == 0) jobs[i]->Code();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (int i = 0; i < kJobs; ++i) {
    const StatusCode code = jobs[i]->Code();
    EXPECT_TRUE(jobs[i]->Echoed() || (i % 3 == 0 && code == StatusCode::kDeadlineExceeded) ||
                (i % 5 == 0 && code == StatusCode::kCancelled))
        << i << ": " << jobs[i]->status;
  }
}

class EngineFaultTest : public testing::Test {
 protected:
  EngineRig& Start(std::chrono::nanoseconds stuck_timeout = std::chrono::seconds(30)) {
    faults_->separate_memory = true;
    device::DeviceOptions options = test::TestDeviceOptions();
    options.wrap_driver = test::WithFaults(faults_);
    options.stuck_timeout = stuck_timeout;
    return rig_.emplace(EngineOptions{.max_batch_requests = 3, .slots = 1}, options);
  }

  // Three run, two wait, and one comes afterwards.
  void ExpectAllUnavailable(const std::string& cause) {
    std::vector<EchoJob*> jobs;
    for (int i = 0; i < 5; ++i) jobs.push_back(&rig_->NewJob());
    SubmitTogether(*rig_, jobs);
    EXPECT_THAT(rig_->AwaitLoss(), HasSubstr(cause));
    jobs.push_back(&rig_->Submit(rig_->NewJob()));
    for (EchoJob* job : jobs) EXPECT_EQ(job->Code(), StatusCode::kUnavailable);
    EXPECT_NE(rig_->service->metrics().Text().find("{reason=\"device_lost\"} 6\n"),
              std::string::npos);
  }

  const std::shared_ptr<test::Faults> faults_ = std::make_shared<test::Faults>();
  std::optional<EngineRig> rig_;
};

TEST_F(EngineFaultTest, OutOfMemoryFailsOnlyTheJobThatNeedsIt) {
  EngineRig& rig = Start();
  faults_->max_allocation_bytes = 1 << 20;
  EchoJob& before = rig.NewJob();
  EchoJob& greedy = rig.NewJob();
  EchoJob& after = rig.NewJob();
  before.size_foreseen = false;
  greedy.also = [](ops::Batch& batch) { batch.workspace().ScratchBytes(2 << 20); };
  SubmitTogether(rig, {&before, &greedy, &after});
  EXPECT_EQ(greedy.Code(), StatusCode::kResourceExhausted);
  EXPECT_TRUE(before.Echoed() && after.Echoed());
  EXPECT_EQ(before.ticket.bytes(), before.bytes + (3 * 26)) << "charged for one try only";
  EXPECT_FALSE(rig.device->lost());
}

TEST_F(EngineFaultTest, ARejectedLaunchLeavesTheDeviceGood) {
  EngineRig& rig = Start();
  faults_->launches_until_rejected = 0;
  EXPECT_EQ(rig.Submit(rig.NewJob()).Code(), StatusCode::kInternal);
  EXPECT_TRUE(rig.Submit(rig.NewJob()).Echoed());
}

TEST_F(EngineFaultTest, AStickyErrorFailsEverything) {
  Start();
  faults_->launches_until_lost = 0;
  ExpectAllUnavailable("injected device fault");
}

TEST_F(EngineFaultTest, AStuckLaunchFailsEverything) {
  Start(/*stuck_timeout=*/milliseconds(200));
  faults_->launches_until_stuck = 0;
  ExpectAllUnavailable("stuck");
}

TEST_F(EngineFaultTest, ADeviceThatDiesWhileIdleIsNoticed) {
  EngineRig& rig = Start();
  faults_->lost = true;
  EXPECT_EQ(rig.AwaitLoss(), "injected device fault");
}

}  // namespace
}  // namespace vecreduce::engine::engine_test
