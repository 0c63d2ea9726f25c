// Brings the stores' memory up to what the database holds.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "base/clock.h"
#include "server/store/postgres/snapshot.h"

namespace vecreduce::store {
class Namespaces;
}

namespace vecreduce::store::postgres {

inline Clock::Time Now() { return Clock::Steady().Now(); }

// One thread at a time uses it, but any may call the methods that are marked.
class Follower {
 public:
  Follower(const Address& address, Share share, Namespaces& stores)
      : snapshot_(address, share), stores_(stores) {}

  // For the first load, which the stores drive: List, then Read of each, then Start, which returns
  // the store's id.
  absl::StatusOr<Database::Contents> List();
  template <typename Sink>
  absl::Status Read(const Key& key, Sink sink) {
    return snapshot_.Read(listed_.at(key), sink);
  }
  std::string Start();

  // Applies all that has been committed. What memory cannot take becomes absent, and does not hold
  // up the rest. With `recover`, what has been absent for a while is tried again, which must not
  // happen during a write of this server. After a failure the next call goes on from there.
  absl::Status CatchUp(bool recover);

  // For this server's own commit, which follows head() and which its write applies.
  void NoteWrite(const Key& key, std::optional<uint64_t> version);
  void NoteCommit(Head commit);

  // Any thread. Memory has every write up to head(), but for what is absent, and no later one.
  // It is no commit at all while memory is between two.
  Head head() const;
  int64_t absent() const;
  bool LacksOtherThan(const std::set<Key>& keys) const;
  bool RecoveryIsDue() const;
  int64_t reloads() const { return reloads_; }

 private:
  struct Retry {
    Clock::Time due;
    std::chrono::nanoseconds pause;
    absl::Status why;
  };

  absl::StatusOr<bool> Pass(bool recover);
  void Forget();
  absl::Status Update(const Key& key, const Item& item, bool recover);
  absl::Status Load(const Key& key, const Item& item);
  absl::Status Replay(const Key& key, const Item& item);
  absl::Status Drop(const Key& key);
  void SetAbsent(const Key& key, const Item* item, const absl::Status& why);
  void GiveUp(const Key& key, const Item& item, const absl::Status& why, Clock::Time began);
  std::optional<Retry> RetryOf(const Key& key) const;

  Snapshot snapshot_;
  Namespaces& stores_;
  std::string store_id_;
  std::map<Key, Item> listed_;    // during the first load
  std::map<Key, uint64_t> held_;  // the version of each in memory, absent ones too
  std::atomic<int64_t> reloads_ = 0;

  mutable std::mutex mutex_;  // guards changes to the next three
  Head head_;
  Head reached_;  // the last commit of which anything may be in memory
  std::map<Key, Retry> absent_;
};

}  // namespace vecreduce::store::postgres
