#include "server/batch/admission.h"

#include <gmock/gmock.h>

#include <atomic>
#include <string>
#include <thread>
#include <vector>

namespace vecreduce::batch::admission_test {
namespace {

// Takes tickets of 10 bytes until one is refused.
void FillUp(Admission& admission, uint64_t caller, std::vector<Ticket>& tickets) {
  for (auto ticket = admission.Admit(caller, 10); ticket.ok();
       ticket = admission.Admit(caller, 10)) {
    tickets.push_back(*std::move(ticket));
  }
}

TEST(AdmissionTest, TicketsGiveTheirBytesBack) {
  Admission admission(1000);
  {
    Ticket ticket = *admission.Admit(1, 100);
    ASSERT_TRUE(ticket.Grow(50).ok());
    EXPECT_EQ(admission.used_bytes(), 150);
    ticket.ShrinkTo(30);
    EXPECT_EQ(admission.used_bytes(), 30);
    ticket = *admission.Admit(2, 7);
    EXPECT_EQ(admission.used_bytes(), 7);
  }
  EXPECT_EQ(admission.used_bytes(), 0);
}

TEST(AdmissionTest, WhatCanNeverFitIsNotWorthRetrying) {
  Admission admission(1000);
  const absl::Status status = admission.Admit(1, 1001).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(std::string(status.message()), testing::HasSubstr("--max_queue_bytes is 1000"));

  Ticket ticket = *admission.Admit(1, 600);
  EXPECT_TRUE(absl::IsResourceExhausted(ticket.Grow(401)));
  EXPECT_TRUE(absl::IsResourceExhausted(ticket.Grow(INT64_MAX)));
  EXPECT_EQ(ticket.bytes(), 600);
}

TEST(AdmissionTest, OneCallMayUseEverything) {
  Admission admission(1000);
  Ticket ticket = *admission.Admit(1, 1);
  EXPECT_TRUE(ticket.Grow(999).ok());
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit(2, 1).status()));
}

TEST(AdmissionTest, BusyCallersLeaveRoomForANewcomer) {
  Admission admission(10'000);
  std::vector<Ticket> tickets;
  FillUp(admission, 1, tickets);
  EXPECT_NEAR(admission.used_bytes(), 7500, 10);
  FillUp(admission, 2, tickets);
  FillUp(admission, 3, tickets);
  EXPECT_TRUE(admission.Admit(4, 100).ok());
}

TEST(AdmissionTest, ANamespaceWithManyConnectionsLeavesRoomForAnother) {
  Admission admission(10'000);
  admission.SetSeveralNamespaces(true);
  std::vector<Ticket> tickets;
  for (uint64_t caller = 1; caller <= 500; ++caller) FillUp(admission, caller, tickets);
  EXPECT_GT(admission.used_bytes(), 7000);
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit(501, 100).status()));
  EXPECT_TRUE(admission.Admit(502, 2400, /*space=*/1).ok());
}

TEST(AdmissionTest, ThreadsNeverPassTheCapacity) {
  Admission admission(1000);
  std::atomic<int> granted = 0;
  std::vector<std::thread> threads;
  for (uint64_t caller = 0; caller < 4; ++caller) {
    threads.emplace_back([&, caller] {
      for (int i = 0; i < 2000; ++i) {
        const auto ticket = admission.Admit(caller, 400);
        granted += ticket.ok() ? 1 : 0;
        EXPECT_LE(admission.used_bytes(), 1000);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_GT(granted, 0);
  EXPECT_EQ(admission.used_bytes(), 0);
}

}  // namespace
}  // namespace vecreduce::batch::admission_test
