#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/table/contents.h"
#include "server/table/write.h"

namespace vecreduce::table {

// The snapshots of one table that calls can find, and who still reads which. Thread-safe. Its lock
// is never held across a wait, or while memory is freed.
class Versions {
 public:
  using Clock = std::chrono::steady_clock;

  // What decides on compaction. Bytes and rows are those of this server's share.
  struct Usage {
    int64_t live_cost = 0;
    int64_t waste = 0;
    int64_t rows = 0;
    int64_t live_rows = 0;
    Clock::time_point last_write;
  };

  Versions();

  // As in Tables.
  absl::StatusOr<Pin> Find(uint64_t version = 0);
  absl::StatusOr<Pin> Hold(uint64_t version);
  absl::Status Lease(uint64_t version);
  // Nothing while the table is absent.
  std::optional<Info> Describe() const;
  Usage usage() const;
  bool keeps_earlier() const;

  // Makes a snapshot the current one. The last is kept for a while, unless it has the same version.
  void Publish(const Contents& contents);
  void NoteUsage(const Contents& contents);
  // Drops every snapshot. Find gives `why` from now on.
  void SetAbsent(absl::Status why);

  // Drops the earlier snapshots whose time is over by `when`, and the leases that have run out.
  // Says how many of both are left.
  int64_t Expire(Clock::time_point when);
  // Whether within `patience` all were released that came before the current one, or `mark`.
  bool AwaitEarlier(Clock::duration patience, std::optional<int64_t> mark = std::nullopt) const;
  int64_t MarkCurrent() const;

  // Makes Hold wait, and says whether all that it gave came back before the oldest had lasted for
  // `patience`. Call AdmitHolds afterwards either way.
  bool ExcludeHolds(Clock::duration patience);
  void AdmitHolds();

 private:
  struct Readers;
  struct Kept {
    Pin pin;
    Clock::time_point until;
  };

  const std::shared_ptr<Readers> readers_;  // which pins keep alive
  mutable std::mutex mutex_;                // guards the rest
  absl::Status absent_;
  Kept current_;
  std::map<uint64_t, Kept> earlier_;
  std::map<uint64_t, Kept> leases_;  // their pins are holds
  int64_t whole_rows_ = 0;
  int64_t whole_cost_ = 0;
  Usage usage_;
};

}  // namespace vecreduce::table
