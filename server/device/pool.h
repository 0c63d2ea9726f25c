#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "server/device/driver.h"

namespace vecreduce::device {

class Pool;

// As a float this is 3.4e38, as a half NaN, and as an index far out of range.
inline constexpr uint8_t kPoison = 0x7f;

// Memory that goes back to its pool, which must outlive it. Others may be given it at once, so
// drop it only when no stream still has work that touches it.
class PooledBlock {
 public:
  PooledBlock() = default;
  PooledBlock(PooledBlock&& other) noexcept { Swap(other); }
  PooledBlock& operator=(PooledBlock other) noexcept {
    Swap(other);
    return *this;
  }
  ~PooledBlock();

  // Aligned to 256 bytes.
  std::byte* data() const { return data_; }
  // At least what was asked for.
  size_t size() const { return size_; }

 private:
  friend class Pool;
  PooledBlock(Pool* pool, std::byte* data, size_t size) : pool_(pool), data_(data), size_(size) {}

  void Swap(PooledBlock& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  Pool* pool_ = nullptr;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// Keeps returned blocks by size class, so that steady work asks the driver for nothing. Any thread
// may call any method.
class Pool {
 public:
  struct Stats {
    int64_t used_bytes = 0;
    int64_t idle_bytes = 0;
    int64_t allocations = 0;  // from the driver, ever
  };

  // Past `max_idle_bytes`, the blocks that have been idle longest go back to the driver.
  Pool(Driver& driver, Memory memory, int64_t max_idle_bytes, bool poison);
  ~Pool();

  // Uninitialized. Throws Error if there is no room even after MakeRoom.
  PooledBlock Take(size_t bytes);

  // Gives every idle block back to the driver.
  void Trim();

  // Has caches give up their memory, which may wait for batches, and then trims. Whoever takes
  // memory from the driver in another way calls this before giving up.
  void MakeRoom();
  // How MakeRoom asks them. Set it while no other thread is using the pool.
  void OnShortage(std::function<void()> give_up_caches) {
    on_shortage_ = std::move(give_up_caches);
  }

  // For a lost device, whose work may never end: blocks are neither reused nor freed from now on.
  void Abandon();

  Stats stats() const;

  // The size of a new block for `bytes`: at most a quarter more, and at least 256.
  static size_t SizeClass(size_t bytes);

 private:
  friend class PooledBlock;

  struct Idle {
    std::byte* data;
    uint64_t since;  // in returns to this pool
  };

  PooledBlock TakeIdle(size_t size);
  PooledBlock TakeNew(size_t size);
  void Return(std::byte* data, size_t size);
  void ShrinkTo(int64_t idle_bytes);

  Driver& driver_;
  const Memory memory_;
  const int64_t max_idle_bytes_;
  const bool poison_;
  std::function<void()> on_shortage_;

  mutable std::mutex mutex_;                 // guards all below
  std::map<size_t, std::deque<Idle>> idle_;  // by size, oldest first
  uint64_t returns_ = 0;
  bool abandoned_ = false;
  Stats stats_;
};

}  // namespace vecreduce::device
