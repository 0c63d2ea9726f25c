#include "server/grpc/event_loop.h"

#include <gtest/gtest.h>

#include <future>

#include "grpcpp/server_builder.h"
#include "tests/support/manual_clock.h"

namespace vecreduce::test::event_loop_test {
namespace {

using namespace std::chrono_literals;
using rpc::EventLoop;

class EventLoopTest : public testing::Test {
 protected:
  template <typename Work>
  static auto On(EventLoop& loop, Work work) {
    const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(work);
    loop.PostOnce([task] { (*task)(); });
    return task->get_future().get();
  }

  static bool AnswerLoneCall(EventLoop& loop) {
    return On(loop, [&] {
      loop.Linger();
      return loop.lingering();
    });
  }

  // The first event may find the loop as it was before the clock moved.
  bool Lingering() {
    On(loop_, [] {});
    return On(loop_, [&] { return loop_.lingering(); });
  }

  ManualClock clock_;
  grpc::ServerBuilder builder_;
  EventLoop loop_{builder_.AddCompletionQueue(), {}, 1h, clock_};
};

TEST_F(EventLoopTest, PollsForAQuickCallerAndSleepsOnceItHasGone) {
  EXPECT_FALSE(AnswerLoneCall(loop_));
  clock_.Advance(999us);
  EXPECT_TRUE(AnswerLoneCall(loop_));
  clock_.Advance(999us);
  EXPECT_TRUE(Lingering());
  clock_.Advance(1us);
  EXPECT_FALSE(Lingering());
}

TEST_F(EventLoopTest, DoesNotPollForASlowCaller) {
  for (int call = 0; call < 5; ++call) {
    EXPECT_FALSE(AnswerLoneCall(loop_));
    clock_.Advance(1ms);
  }
}

TEST_F(EventLoopTest, LoopsThatTakeTurnsDoNotPoll) {
  EventLoop other(builder_.AddCompletionQueue(), {}, 1h, clock_);
  for (int call = 0; call < 20; ++call) {
    EXPECT_FALSE(AnswerLoneCall(loop_));
    EXPECT_FALSE(AnswerLoneCall(other));
  }
}

}  // namespace
}  // namespace vecreduce::test::event_loop_test
