#include "server/grpc/event_loop.h"

#include <gtest/gtest.h>

#include <ctime>
#include <future>
#include <thread>

#include "grpcpp/server_builder.h"

namespace vecreduce::test {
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

  static std::chrono::nanoseconds ProcessorTime(EventLoop& loop) {
    return On(loop, [] {
      timespec time{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    });
  }

  grpc::ServerBuilder builder_;
  EventLoop loop_{builder_.AddCompletionQueue()};
};

TEST_F(EventLoopTest, PollsForAQuickCallerAndSleepsOnceItHasGone) {
  bool lingering = false;
  for (int call = 0; call < 1000 && !lingering; ++call) lingering = AnswerLoneCall(loop_);
  ASSERT_TRUE(lingering);
  const auto before = ProcessorTime(loop_);
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(ProcessorTime(loop_) - before, 20ms);
  EXPECT_FALSE(On(loop_, [&] { return loop_.lingering(); }));
}

TEST_F(EventLoopTest, DoesNotPollForASlowCaller) {
  for (int call = 0; call < 5; ++call) {
    EXPECT_FALSE(AnswerLoneCall(loop_));
    std::this_thread::sleep_for(2ms);
  }
}

TEST_F(EventLoopTest, LoopsThatTakeTurnsDoNotPoll) {
  EventLoop other(builder_.AddCompletionQueue());
  for (int call = 0; call < 20; ++call) {
    EXPECT_FALSE(AnswerLoneCall(loop_));
    EXPECT_FALSE(AnswerLoneCall(other));
  }
}

}  // namespace
}  // namespace vecreduce::test
