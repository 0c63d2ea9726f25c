#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace vecreduce::store {

// A limit on bytes, shared by the charges against it, which it must outlive.
struct Budget {
  const int64_t limit;
  std::atomic<int64_t> used = 0;
};

// A share of a budget, given back on destruction. One thread changes it at a time.
class Charge {
 public:
  explicit Charge(Budget& budget) : budget_(&budget) {}
  Charge(Charge&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  ~Charge() { budget_->used -= bytes_; }

  int64_t bytes() const { return bytes_; }

  // Raises the share to `bytes`, unless that would pass the limit by more than `overdraft`.
  [[nodiscard]] bool GrowTo(int64_t bytes, int64_t overdraft = 0) {
    const int64_t more = bytes - bytes_;
    if (more <= 0) return true;
    int64_t used = budget_->used.load();
    do {
      if (used + more - overdraft > budget_->limit) return false;
    } while (!budget_->used.compare_exchange_weak(used, used + more));
    bytes_ = bytes;
    return true;
  }

  // Raises the share to `bytes` out of `other`'s, which must be large enough.
  void GrowFrom(Charge& other, int64_t bytes) {
    other.bytes_ -= bytes - bytes_;
    bytes_ = bytes;
  }

 private:
  Budget* budget_;
  int64_t bytes_ = 0;
};

}  // namespace vecreduce::store
