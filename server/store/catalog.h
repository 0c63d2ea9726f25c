// Which version each name stands for, and until when.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/store/storage.h"
#include "server/store/store.h"

namespace vecreduce::store {

enum class Origin : uint8_t { kMemory, kPersistent, kPreloaded };

struct Entry {
  std::shared_ptr<const Snapshot> version;  // null: there is no such tensor
  Origin origin = Origin::kMemory;
  std::optional<std::chrono::nanoseconds> ttl;
};

TensorInfo InfoOf(const std::string& name, const Entry& entry);

// FAILED_PRECONDITION for a preloaded tensor.
absl::Status CheckWritable(absl::string_view name, Origin origin);

// Thread-safe. Its lock is never held across a wait, or while memory is freed.
class Catalog {
 public:
  // The sole right among Put and Delete to change a name, which does not expire meanwhile.
  //
  // Stored results do not wait for it: their batch may hold what the claimant is waiting for. If
  // one lands meanwhile, the claimant's change counts as having come just before, and is dropped.
  class Claim {
   public:
    Claim(Catalog& catalog, std::string name, Entry entry);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    // As it was when claimed.
    const Entry& entry() const { return entry_; }
    // At most once. An entry without a version removes the name.
    void Publish(Entry entry);

   private:
    Catalog& catalog_;
    std::string name_;
    Entry entry_;
  };

  Catalog();
  ~Catalog();

  // Restarts the tensor's ttl.
  Entry Use(absl::string_view name);

  // Waits for the claim before it, and returns null if cancelled first. A claim that will `persist`
  // keeps results out, since a change on disk cannot be dropped.
  std::unique_ptr<Claim> Acquire(const std::string& name, bool persist,
                                 const std::atomic<bool>& cancelled);

  absl::Status CheckStorable(absl::string_view name) const;
  // All or none. `results` is left holding what they replaced.
  absl::Status StoreResults(std::span<std::pair<std::string, Entry>> results);

  std::vector<TensorInfo> List() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Slot {
    Entry entry;
    Clock::time_point last_use;
    // Its place in `due_`. Uses do not move it; it is put back later when it comes up too soon.
    Clock::time_point due;
  };

  absl::Status CheckStorableLocked(absl::string_view name) const;
  Entry UseLocked(absl::string_view name);
  // Returns the old entry, to be dropped outside the lock.
  Entry ExchangeLocked(const std::string& name, Entry entry);
  std::vector<Entry> TakeExpiredLocked(Clock::time_point now);
  void ExpireUntilStopped();

  mutable std::mutex mutex_;  // guards the next four
  absl::flat_hash_map<std::string, Slot> slots_;
  absl::flat_hash_map<std::string, bool> claims_;  // whether each will persist
  std::set<std::pair<Clock::time_point, std::string>> due_;
  bool stopping_ = false;
  std::condition_variable claim_released_;
  std::condition_variable due_sooner_;
  std::thread expirer_;
};

}  // namespace vecreduce::store
