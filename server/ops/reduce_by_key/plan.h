// The steps of ReduceByKey, and what they hand on to each other. Each step takes all of a batch's
// jobs at once, so that they share its launches, and drops those that have failed or are done.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/group/group.h"
#include "kernels/group/key_codes.h"
#include "kernels/group/segments.h"
#include "server/engine/batch.h"
#include "server/ops/reduce_by_key/reduce_by_key.h"

namespace vecreduce::ops::by_key {

// A job as far as it has been worked out.
struct Plan {
  ReduceByKeyJob* job;
  kernels::Grouped grouped;
  const int64_t* whole_weights = nullptr;  // the weights again, for folds that work in INT64
  int32_t* overflow = nullptr;

  std::vector<kernels::Keys> key_columns;
  // One key for each row, and how it was made from `key_columns`.
  kernels::Keys keys;
  std::vector<kernels::KeyJoint> joints;
  kernels::KeyCode code;
  const int64_t* order = nullptr;  // the rows in sorted order, even if `grouped` has copies

  // From Emit.
  int64_t* reply_keys = nullptr;
  int64_t* counts = nullptr;
  absl::InlinedVector<void*, 1> results;  // one for each aggregate
  int64_t* partial = nullptr;

  // Whether the keys of groups must go through SplitKeys.
  bool coded() const { return !joints.empty() || code.dictionary != nullptr; }
};
using Plans = std::vector<Plan>;

// plan.cc

void DropFailed(Plans& plans);

// Whether kernels/group/tally.h gives this aggregate. Other folds go to kernels/reduce.
bool IsTallied(const Aggregate& aggregate, const ReduceByKeyJob& job);

// Takes the memory of the reply, unless it has been taken. Says whether the job is still ok.
bool Emit(Plan& plan, int64_t groups, Batch& batch);

// The pass of a job that has `partial`.
kernels::Pass PartialPass(const Plan& plan);

// What the tally's passes are to write, but for `centers`. Before Emit, they only tell which.
struct Passes {
  bool first = false;
  bool extremes = false;
  bool second = false;
  kernels::Answers first_answers;
  kernels::Answers second_answers;
};
Passes PassesOf(const Plan& plan);

// keys.cc

// Waits for the device. Each column has a row or more.
std::span<const kernels::KeySummary> Summarize(std::span<const kernels::Keys> columns,
                                               device::Workspace& workspace);

// Sets `keys` and `joints`.
void JoinKeyColumns(Plans& plans, Batch& batch);

// Replaces `keys` by their ranks, if few enough differ. Returns how many do, or else 0.
int64_t RankFewKeys(Plan& plan, int64_t some_key, device::Workspace& workspace);

// Writes the reply's keys from the `keys` of the groups.
kernels::SplitKeysTask SplitKeys(const Plan& plan, const int64_t* keys,
                                 device::Workspace& workspace);

// by_table.cc

// Such a job is worth launches of its own.
bool IsLarge(const ReduceByKeyJob& job);

// Answers large jobs without a sort where that is faster.
void TallyInTables(Plans& plans, Batch& batch);

// by_segments.cc

// Finds the groups of `keys`, and emits.
void SortByKeys(Plans& plans, Batch& batch);

// Writes every aggregate of groups whose rows have been brought together.
void ReduceSegments(const Plans& plans, Batch& batch);

}  // namespace vecreduce::ops::by_key
