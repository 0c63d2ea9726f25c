// What the versions of one tensor share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "server/store/memory/rows.h"
#include "server/store/pin.h"

namespace vecreduce::store {

struct DerivedBlock;

// How often a wait looks again at what nobody signals, such as a cancellation.
inline constexpr std::chrono::milliseconds kPollPeriod{10};

// Someone who reads slowly and must not see later writes.
class Watcher {
 public:
  // Called under the storage's exclusive lock.
  virtual void BeforeOverwrite(std::span<const int64_t> rows) = 0;

 protected:
  ~Watcher() = default;
};

// Lives from a tensor's creation until it has been replaced or deleted and the last reader is done.
// It has one writer at a time: whoever holds the Claim on its name.
class Storage {
 public:
  Storage(std::string name, Charge charge) : name_(std::move(name)), charge_(std::move(charge)) {}

  const std::string& name() const { return name_; }

  // The writer's.
  Charge& charge() { return charge_; }

  // For std::shared_lock and std::lock_guard. The writer goes ahead of readers who come after it,
  // and they go ahead of the next writer, so neither side starves.
  void lock_shared();
  void unlock_shared();
  void lock();
  void unlock();

  // Waits until the only version left is the current one, or `cancelled` is set. A
  // call that pinned a shorter one must not see rows that were overwritten after the append.
  void AwaitOldVersions(const std::atomic<bool>& cancelled);

  // Waits until rows could be overwritten at once, or at most for `patience`, and says which.
  bool AwaitQuiet(std::chrono::nanoseconds patience);

  // Both need the shared lock.
  void Watch(Watcher& watcher);
  void Unwatch(Watcher& watcher);
  // Needs the exclusive lock.
  const std::vector<Watcher*>& watchers() const { return watchers_; }

  // The DerivedCache's, by key. Null where it has dropped one.
  std::map<int, std::shared_ptr<DerivedBlock>> derived;

 private:
  friend struct Snapshot;

  const std::string name_;
  Charge charge_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  int64_t readers_ = 0;
  int64_t waiting_readers_ = 0;
  bool writing_ = false;
  uint64_t writes_ = 0;
  int64_t versions_ = 0;
  std::vector<Watcher*> watchers_;
};

// What every Pin points to.
struct Snapshot final : Version {
  Snapshot(std::shared_ptr<Storage> shared, DeviceRows memory, uint64_t version);
  ~Snapshot();
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  const DeviceRows rows;
};

// Of a new tensor.
std::shared_ptr<const Snapshot> FirstVersion(const std::string& name, Draft draft,
                                             uint64_t version);

}  // namespace vecreduce::store
