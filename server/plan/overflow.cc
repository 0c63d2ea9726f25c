#include "server/plan/overflow.h"

#include <span>

#include "absl/status/status.h"

namespace vecreduce::ops {

absl::Status Overflowed() {
  return absl::OutOfRangeError(
      "a sum or product of these integers does not fit INT64, which holds from -2^63 to "
      "2^63 - 1; send them as FLOAT64 for a rounded answer");
}

int32_t* OverflowCheck::Watch(Job& job, DType accumulator) {
  if (IsFloat(accumulator)) return nullptr;
  if (flags_ == nullptr) flags_ = workspace_.ZeroedScratch<int32_t>(most_);
  jobs_.push_back(&job);
  return flags_ + jobs_.size() - 1;
}

void OverflowCheck::FailJobs() {
  if (jobs_.empty()) return;
  const std::span<const int32_t> flags = workspace_.Read(flags_, std::ssize(jobs_));
  workspace_.Wait();
  for (size_t i = 0; i < jobs_.size(); ++i) {
    if (flags[i] != 0) jobs_[i]->Fail(Overflowed());
  }
}

}  // namespace vecreduce::ops
