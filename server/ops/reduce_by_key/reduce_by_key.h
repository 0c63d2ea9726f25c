#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/engine/job.h"
#include "server/plan/aggregates.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct ReduceByKeyJob final : Job {
  enum class Grouping : uint8_t { kKeys, kKeyColumns, kRunKeys, kOffsets, kGroupSize };

  Operand values;                  // [n] or [n, d]
  std::optional<Operand> weights;  // [n or 1, d or 1]
  Aggregates aggregates;
  bool skip_nan = false;

  Grouping grouping = Grouping::kGroupSize;
  std::vector<Operand> keys;  // one, or with kKeyColumns one or more
  Operand offsets;
  int64_t group_size = 1;  // from 1 to max(n, 1)
  int64_t num_groups = 0;  // with kKeys; 0: the keys that occur

  int64_t rows() const { return values.shape[0]; }
  int64_t columns() const { return values.rank() == 2 ? values.shape[1] : 1; }
  bool has_keys() const { return !keys.empty(); }
  bool may_sort() const { return has_keys() && grouping != Grouping::kRunKeys; }

  // 0 where the keys decide.
  int64_t KnownGroups() const;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
