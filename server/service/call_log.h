// The record of calls: writes and refusals of access, and with --access_log all others too.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "server/service/caller.h"
#include "server/service/methods.h"
#include "server/store/chore.h"

namespace vecreduce::service {

// Thread-safe. A thread of its own writes the lines, so a slow reader of the log delays no call.
class CallLog {
 public:
  struct Call {
    const Method& method;
    const Caller& caller;
    const Subject& subject;
    absl::StatusCode code;
    std::chrono::nanoseconds elapsed;
    bool on_stream;
  };

  CallLog(metrics::Metrics& metrics, bool every_call);
  // Writes what is left.
  ~CallLog() { closing_ = true; }

  // The names that a request writes or, if it writes none, those that it reads.
  Subject SubjectOf(const google::protobuf::Message& request) const;
  void Add(const Call& call);

 private:
  struct Line {
    bool refusal;
    std::string text;
  };

  bool MayLog(const Identity& identity, bool refusal);
  Clock::Time Write();

  const bool every_call_;
  // Scrapes may outlast this.
  const std::shared_ptr<std::atomic<int64_t>> dropped_ = std::make_shared<std::atomic<int64_t>>();
  std::atomic<bool> closing_ = false;
  int64_t reported_ = 0;  // of the dropped; this and the next are the writer's own
  Clock::Time next_report_;

  std::mutex mutex_;  // guards the next three
  // For each namespace's writes and its refusals: when the lines so far are paid for at their rate.
  std::map<std::pair<const store::Store*, bool>, Clock::Time> paid_until_;
  std::vector<Line> lines_;
  bool writer_idle_ = true;
  store::Chore writer_;
};

}  // namespace vecreduce::service
