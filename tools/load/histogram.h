#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

namespace vecreduce::load {

// Latencies in fixed memory. A quantile is never understated, and overstated by less than 0.4%.
class Histogram {
 public:
  void Add(std::chrono::nanoseconds latency) {
    const auto value = static_cast<uint64_t>(std::max<int64_t>(latency.count(), 0));
    const int shift = std::max(0, static_cast<int>(std::bit_width(value)) - kBits - 1);
    ++buckets_[(static_cast<uint64_t>(shift) << kBits) + (value >> shift)];
    ++count_;
    max_ = std::max(max_, value);
  }

  void Merge(const Histogram& other) {
    for (size_t i = 0; i < buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
    count_ += other.count_;
    max_ = std::max(max_, other.max_);
  }

  // The least latency that this share of the samples did not exceed; 0 without samples.
  double QuantileSeconds(double share) const {
    auto left = static_cast<int64_t>(std::ceil(share * static_cast<double>(count_)));
    uint64_t bucket = 0;
    while ((left -= buckets_[bucket]) > 0) ++bucket;
    const uint64_t shift = std::max<uint64_t>(bucket >> kBits, 1) - 1;
    const uint64_t top = ((bucket - (shift << kBits) + 1) << shift) - 1;
    return static_cast<double>(std::min(top, max_)) * 1e-9;
  }

 private:
  static constexpr int kBits = 8;  // each power of two has 2^kBits buckets

  std::vector<int64_t> buckets_ = std::vector<int64_t>((64 - kBits) << kBits);
  int64_t count_ = 0;
  uint64_t max_ = 0;
};

}  // namespace vecreduce::load
