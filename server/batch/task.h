// A call as the batcher sees it: sizes, a key and a deadline, and no tensors.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace vecreduce::batch {

using Clock = std::chrono::steady_clock;

// On a GPU, at most this many queries share a scan of a tensor.
inline constexpr int64_t kMaxScanQueries = 256;

// Tasks with equal keys may share a batch.
struct Key {
  // Whatever the operation's plan wants equal, such as a dtype.
  uint32_t variant = 0;
  // The resident tensor that the batch scans once for all its tasks. Only one batch of such a key
  // runs at a time: a second would split the waiting tasks between two scans.
  const void* scanned = nullptr;
  // Tells operations apart. The engine sets it.
  const void* operation = nullptr;

  bool operator==(const Key&) const = default;
};

struct Demand {
  Key key;
  // Device memory that the task needs beyond its inputs as sent and its results.
  int64_t scratch_bytes = 0;
  // Roughly, the device time that the task adds to a batch, as bytes streamed through memory in
  // that time. It leaves out a shared scan. The batcher bounds a batch by it, and keeps heavy tasks
  // from filling every slot.
  int64_t work_bytes = 0;
  // Its queries in the scan that the batch shares, if any.
  int64_t scan_queries = 0;
  // Gains nothing from company.
  bool alone = false;
};

struct Task {
  Demand demand;
  // All the memory that the task needs while it runs: inputs, scratch and results.
  int64_t bytes = 0;
  // For fair shares: the number of the namespace, and within that the connection.
  uint32_t space = 0;
  uint64_t caller = 0;
  Clock::time_point arrival;
  Clock::time_point deadline = Clock::time_point::max();
  // Any thread may set it, at any time.
  std::atomic<bool> cancelled = false;

  bool Dead(Clock::time_point now) const {
    return cancelled.load(std::memory_order_relaxed) || now >= deadline;
  }
};

}  // namespace vecreduce::batch
