#include "server/batch/admission.h"

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace vecreduce::batch {
namespace {

constexpr int64_t kShareOverFree = 3;

}  // namespace

absl::Status Ticket::Grow(int64_t more) {
  if (more <= 0) return absl::OkStatus();
  if (admission_ != nullptr) VR_RETURN_IF_ERROR(admission_->Claim(*this, more));
  bytes_ += more;
  return absl::OkStatus();
}

void Ticket::ShrinkTo(int64_t bytes) {
  if (bytes >= bytes_) return;
  if (admission_ != nullptr) admission_->Release(*this, bytes_ - bytes);
  bytes_ = bytes;
}

absl::StatusOr<Ticket> Admission::Admit(uint64_t caller, int64_t bytes, uint32_t space) {
  Ticket ticket(this, caller, space);
  VR_RETURN_IF_ERROR(ticket.Grow(bytes));
  return ticket;
}

void Admission::SetSeveralNamespaces(bool several) {
  const std::lock_guard lock(mutex_);
  several_namespaces_ = several;
}

int64_t Admission::used_bytes() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

absl::Status Admission::Claim(const Ticket& ticket, int64_t more) {
  const int64_t held = ticket.bytes_;
  if (more > capacity_ - held) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the call needs %d bytes of working memory, and --max_queue_bytes is %d; split the call or "
        "raise the flag",
        static_cast<uint64_t>(held) + more, capacity_));
  }
  std::unique_lock lock(mutex_);
  if (ticket.space_ >= used_by_space_.size()) used_by_space_.resize(ticket.space_ + 1);
  int64_t& in_space = used_by_space_[ticket.space_];
  const int64_t for_others = several_namespaces_ ? (in_space - held) / kShareOverFree : 0;
  const int64_t free_after = capacity_ - used_ - more - for_others;
  const auto found = used_by_caller_.find(ticket.caller_);
  const int64_t in_other_tickets = found == used_by_caller_.end() ? 0 : found->second - held;
  if (free_after >= 0 && in_other_tickets / kShareOverFree <= free_after) {
    used_ += more;
    in_space += more;
    used_by_caller_[ticket.caller_] += more;
    return absl::OkStatus();
  }
  lock.unlock();
  return absl::UnavailableError(absl::StrFormat(
      "%s (--max_queue_bytes is %d); retry shortly",
      free_after < 0 ? "the queue is full" : "this connection's share of the queue is full",
      capacity_));
}

void Admission::Release(const Ticket& ticket, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  used_ -= bytes;
  used_by_space_[ticket.space_] -= bytes;
  const auto found = used_by_caller_.find(ticket.caller_);
  found->second -= bytes;
  if (found->second == 0) used_by_caller_.erase(found);
}

}  // namespace vecreduce::batch
