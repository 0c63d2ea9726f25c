// Counts that many threads add to on every call. prometheus-cpp's own series take a lock, or share
// a cache line between all threads, so these collect for them between scrapes.
#pragma once

#include <prometheus/histogram.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace vecreduce::metrics {

inline constexpr size_t kShards = 32;

inline size_t ShardOfThisThread() {
  static std::atomic<size_t> next = 0;
  thread_local const size_t shard = next++ % kShards;
  return shard;
}

template <size_t kCounts>
class Tally {
 public:
  void Add(size_t which, int64_t amount) {
    shards_[ShardOfThisThread()].counts[which].fetch_add(amount, std::memory_order_relaxed);
  }

  // What was added since the last time.
  double Take(size_t which) {
    int64_t sum = 0;
    for (Shard& shard : shards_) sum += shard.counts[which].exchange(0, std::memory_order_relaxed);
    return static_cast<double>(sum);
  }

 private:
  struct alignas(64) Shard {
    std::array<std::atomic<int64_t>, kCounts> counts{};
  };
  std::array<Shard, kShards> shards_;
};

// For a histogram of seconds.
class Durations {
 public:
  static constexpr std::array kBounds = {1e-5,   2.5e-5, 5e-5, 1e-4,  2.5e-4, 5e-4, 1e-3,
                                         2.5e-3, 5e-3,   0.01, 0.025, 0.05,   0.1,  0.25,
                                         0.5,    1.0,    2.5,  5.0,   10.0,   60.0};

  void Observe(std::chrono::nanoseconds elapsed) {
    const double seconds = std::chrono::duration<double>(elapsed).count();
    tally_.Add(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin(), 1);
    tally_.Add(kNanoseconds, elapsed.count());
  }

  // Its buckets are kBounds.
  void MoveTo(prometheus::Histogram& histogram) {
    std::vector<double> counts(kBuckets);
    for (size_t bucket = 0; bucket < kBuckets; ++bucket) counts[bucket] = tally_.Take(bucket);
    histogram.ObserveMultiple(counts, tally_.Take(kNanoseconds) / 1e9);
  }

 private:
  static constexpr size_t kBuckets = kBounds.size() + 1;
  static constexpr size_t kNanoseconds = kBuckets;
  Tally<kBuckets + 1> tally_;
};

}  // namespace vecreduce::metrics
