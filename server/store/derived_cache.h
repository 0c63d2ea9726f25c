// Device data that plans derive from tensors, such as search's sketches. It is never stored. It
// lives in the part of --max_resident_bytes that tensors are not using, and goes when they need
// that or when the device runs out of memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "server/store/derived.h"
#include "server/store/memory/storage.h"

namespace vecreduce::store {

// Thread-safe. A tensor's blocks belong to its Storage, so all its versions share them and a
// replacement starts without any. A device has one cache at a time.
class DerivedCache {
 public:
  // How long a block must be unused before it gives way to another, and how long none is made after
  // the device has run out of memory.
  static constexpr std::chrono::seconds kPatience{60};

  // One batch's hold on a block. Keep it on one thread and under a ReadLease, and drop it once the
  // device has finished with the block.
  class Use {
   public:
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

    const Derived& view() const { return view_; }
    // Call once the device has finished filling it.
    void DeclareCurrent();

   private:
    friend class DerivedCache;
    Use(DerivedCache& cache, std::shared_ptr<DerivedBlock> block, int64_t tensor_rows);

    DerivedCache& cache_;
    const std::thread::id thread_ = std::this_thread::get_id();
    std::shared_ptr<DerivedBlock> block_;
    std::vector<int64_t> stale_rows_;
    Derived view_;
    bool filling_;
  };

  DerivedCache(device::Device& device, Allocator& allocator, const Budget& resident,
               const Clock& clock);
  ~DerivedCache();

  // Null if there is no room, or no row. One Use at a time fills a block, and others that need its
  // rows wait for that. Throws device::Error, but never for lack of memory.
  std::unique_ptr<Use> Acquire(const Version& tensor, const DerivedKind& kind);

  // Needs the storage's exclusive lock.
  void NoteOverwrite(Storage& storage, std::span<const int64_t> rows);

  // Call when tensors have taken more of their limit.
  void GiveWayToTensors();

  // Whether the device ran out of memory a moment ago while there were blocks. A batch that failed
  // for that reason while it held one will find more room if it runs again.
  bool resting() const { return clock_.Now() < rest_until_.load(); }

  int64_t bytes() const { return budget_.used; }

 private:
  struct Place {
    std::shared_ptr<Storage> storage;  // keeps `block` valid
    std::shared_ptr<DerivedBlock>* block;
  };

  // These need the lock.
  void Provide(const Version& tensor, const DerivedKind& kind,
               std::shared_ptr<DerivedBlock>& block);
  std::vector<Place> Oldest(Clock::Time unused_since, const DerivedBlock* spared = nullptr);
  static void Drop(std::span<const Place> places, int64_t bytes);

  void GiveUpAll();

  device::Device& device_;
  Allocator& allocator_;
  const Budget& resident_;
  const Clock& clock_;
  Budget budget_{INT64_MAX};
  std::atomic<Clock::Time> rest_until_ = Clock::Time::min();
  std::atomic<std::thread::id> allocating_;  // the thread that is taking memory for a block

  std::mutex mutex_;  // guards the next two, every Storage::derived and every block's fields
  std::set<std::weak_ptr<Storage>, std::owner_less<>> owners_;
  std::vector<const Use*> uses_;
  std::condition_variable changed_;
};

}  // namespace vecreduce::store
