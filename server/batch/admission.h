// Counts the memory of calls before they take it.
#pragma once

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace vecreduce::batch {

class Admission;

// A call's claim on memory, given up when this is destroyed. One thread uses it at a time.
class Ticket {
 public:
  // Belongs to no Admission, and grows without limit.
  Ticket() = default;
  Ticket(Ticket&& other) noexcept { Swap(other); }
  Ticket& operator=(Ticket other) noexcept {
    Swap(other);
    return *this;
  }
  ~Ticket() { ShrinkTo(0); }

  int64_t bytes() const { return bytes_; }

  // Claims `more` bytes, or fails as Admission::Admit does and keeps what it had.
  absl::Status Grow(int64_t more);
  // Keeps at most `bytes`.
  void ShrinkTo(int64_t bytes);

 private:
  friend class Admission;
  Ticket(Admission* admission, uint64_t caller, uint32_t space)
      : admission_(admission), caller_(caller), space_(space) {}

  void Swap(Ticket& other) noexcept {
    std::swap(admission_, other.admission_);
    std::swap(caller_, other.caller_);
    std::swap(space_, other.space_);
    std::swap(bytes_, other.bytes_);
  }

  Admission* admission_ = nullptr;
  uint64_t caller_ = 0;
  uint32_t space_ = 0;
  int64_t bytes_ = 0;
};

// Shares --max_queue_bytes among callers. A claim is granted if it fits, and the caller's other
// tickets hold at most three times what would then be free. So one call may use nearly everything,
// one busy caller about three quarters, and busy callers always leave room for a newcomer.
//
// Where there are several namespaces, a third of what the namespace's other tickets hold does not
// count as free. So one that is busy on any number of connections leaves a quarter to the others.
//
// It must outlive its tickets. Any thread may call any method.
class Admission {
 public:
  explicit Admission(int64_t capacity_bytes) : capacity_(capacity_bytes) {}

  // RESOURCE_EXHAUSTED if the ticket could never fit; UNAVAILABLE if it does not now.
  absl::StatusOr<Ticket> Admit(uint64_t caller, int64_t bytes, uint32_t space = 0);

  void SetSeveralNamespaces(bool several);

  int64_t used_bytes() const;

 private:
  friend class Ticket;
  absl::Status Claim(const Ticket& ticket, int64_t more);
  void Release(const Ticket& ticket, int64_t bytes);

  const int64_t capacity_;
  mutable std::mutex mutex_;  // guards all below
  int64_t used_ = 0;
  absl::flat_hash_map<uint64_t, int64_t> used_by_caller_;
  std::vector<int64_t> used_by_space_;
  bool several_namespaces_ = false;
};

}  // namespace vecreduce::batch
