// Which version each name stands for, and until when.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/store/chore.h"
#include "server/store/memory/storage.h"
#include "server/store/write.h"

namespace vecreduce::store {

enum class Origin : uint8_t { kMemory, kPersistent, kPreloaded };

// A tensor that a shared database has, and this server lacks for now.
struct Absence {
  absl::Status why;  // for the calls that need its rows
  TensorInfo tensor;
};

struct Entry {
  std::shared_ptr<const Snapshot> version;  // null: there is no such tensor, or it is absent
  Origin origin = Origin::kMemory;
  std::optional<std::chrono::nanoseconds> ttl;
  Columns columns;
  uint64_t first_version = 0;  // as in TensorInfo; in a planned entry, 0 stands for the write's own
  std::shared_ptr<const Absence> absence;

  bool persistent() const { return origin == Origin::kPersistent; }
  TensorInfo Info(const std::string& name) const {
    if (absence) return absence->tensor;
    return {name, version->dtype, version->shape, persistent(), version->number,
            ttl,  columns,        first_version};
  }
};

// Thread-safe. Its lock is never held across a wait, or while memory is freed.
class Catalog {
 public:
  // The sole hold on some keys. A tensor whose name is among them does not expire meanwhile.
  struct Release {
    std::vector<std::string> keys;
    void operator()(Catalog* catalog) const;
  };
  using Claim = std::unique_ptr<Catalog, Release>;

  // `expiry` is woken when Expire is due sooner than it last said.
  Catalog(const Clock& clock, Chore& expiry) : clock_(clock), expiry_(expiry) {}

  // Removes what has expired, and returns when to do so again.
  Clock::Time Expire();

  // Restarts the tensor's ttl.
  Entry Use(absl::string_view name);

  // Null unless all of `keys` are free: now, or with `cancelled`, before that is set.
  Claim Acquire(std::vector<std::string> keys, const std::atomic<bool>* cancelled);

  // All at once. An entry with neither a version nor an absence removes its name.
  void Publish(const std::map<std::string, Entry>& entries);

  // Those of `names` that exist, or all if it is empty. Sorted by name.
  std::vector<TensorInfo> List(const std::set<std::string>& names);

 private:
  struct Listing {
    Entry entry;
    Clock::Time last_use;
    // Its place in `due_`. Uses do not move it; it is put back later when it comes up too soon.
    Clock::Time due;
  };

  struct Guard {
    std::vector<Entry> dropped;  // outlives the lock
    std::unique_lock<std::mutex> lock;
  };

  // Also removes what has expired, so that no caller sees it.
  Guard Lock();
  void Replace(Guard& guard, const std::string& name, Entry entry);

  const Clock& clock_;
  Chore& expiry_;
  std::mutex mutex_;  // guards the next three
  absl::flat_hash_map<std::string, Listing> listings_;
  std::set<std::string> claimed_;
  std::set<std::pair<Clock::Time, std::string>> due_;
  std::condition_variable claim_released_;
};

}  // namespace vecreduce::store
