#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

namespace vecreduce::store {

inline constexpr int64_t kUnlimited = INT64_MAX;

// As an overdraft: only the whole's limit holds. What is stored already loads whatever the quota.
inline constexpr int64_t kDespiteQuota = -1;

// A limit on bytes, shared by the charges against it, which it must outlive.
struct Budget {
  // All or nothing, here and in the whole.
  bool Take(int64_t bytes, int64_t overdraft) {
    const bool waived = overdraft == kDespiteQuota && whole != nullptr;
    overdraft = std::max<int64_t>(overdraft, 0);
    int64_t before = used.load();
    do {
      if (!waived && before + bytes - overdraft > limit) return false;
    } while (!used.compare_exchange_weak(before, before + bytes));
    if (whole == nullptr || whole->Take(bytes, overdraft)) return true;
    used -= bytes;
    return false;
  }

  void GiveBack(int64_t bytes) {
    if (whole != nullptr) whole->GiveBack(bytes);
    used -= bytes;
  }

  std::atomic<int64_t> limit;
  Budget* const whole = nullptr;  // that this is a part of, if any
  std::atomic<int64_t> used = 0;
};

// A share of a budget, given back on destruction. One thread changes it at a time.
class Charge {
 public:
  explicit Charge(Budget& budget) : budget_(&budget) {}
  Charge(Charge&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  ~Charge() { budget_->GiveBack(bytes_); }

  int64_t bytes() const { return bytes_; }

  // Raises the share to `bytes`, unless that would pass a limit by more than `overdraft`.
  [[nodiscard]] bool GrowTo(int64_t bytes, int64_t overdraft = 0) {
    const int64_t more = bytes - bytes_;
    if (more <= 0) return true;
    if (!budget_->Take(more, overdraft)) return false;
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
