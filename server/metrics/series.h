// Counts that many threads add to on every call. prometheus-cpp's own series take a lock, or share
// a cache line between all threads, so these keep a share for each thread, and a scrape adds them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace vecreduce::metrics {

inline constexpr size_t kShards = 32;

inline size_t ShardOfThisThread() {
  static std::atomic<size_t> next = 0;
  thread_local const size_t shard = next++ % kShards;
  return shard;
}

template <size_t kCounts>
class Counters {
 public:
  void Add(int64_t amount = 1, size_t which = 0) {
    shards_[ShardOfThisThread()].counts[which].fetch_add(amount, std::memory_order_relaxed);
  }

  int64_t Read(size_t which = 0) const {
    int64_t sum = 0;
    for (const Shard& shard : shards_) sum += shard.counts[which].load(std::memory_order_relaxed);
    return sum;
  }

 private:
  struct alignas(64) Shard {
    std::array<std::atomic<int64_t>, kCounts> counts{};
  };
  std::array<Shard, kShards> shards_;
};
using Counter = Counters<1>;

class Histogram {
 public:
  static constexpr size_t kMaxBounds = 20;

  // Values are observed as whole numbers, `scale` of which make one unit of `bounds`.
  explicit Histogram(std::span<const double> bounds, double scale = 1)
      : bounds_(bounds), scale_(scale) {}

  void Observe(int64_t value) {
    const auto bound = std::ranges::lower_bound(bounds_, static_cast<double>(value) / scale_);
    counts_.Add(1, bound - bounds_.begin());
    counts_.Add(value, kSum);
  }

  std::span<const double> bounds() const { return bounds_; }
  // Bucket i lies between bounds i - 1 and i. One more follows the last bound.
  int64_t count(size_t bucket) const { return counts_.Read(bucket); }
  double sum() const { return static_cast<double>(counts_.Read(kSum)) / scale_; }

 private:
  static constexpr size_t kSum = kMaxBounds + 1;

  const std::span<const double> bounds_;
  const double scale_;
  Counters<kSum + 1> counts_;
};

// A histogram of seconds.
class Durations : public Histogram {
 public:
  Durations() : Histogram(kBounds, 1e9) {}
  void Observe(std::chrono::nanoseconds elapsed) { Histogram::Observe(elapsed.count()); }

 private:
  static constexpr std::array<double, kMaxBounds> kBounds = {
      1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
      0.025, 0.05,   0.1,  0.25, 0.5,    1.0,  2.5,  5.0,    10.0, 60.0};
};

}  // namespace vecreduce::metrics
