#pragma once

#include <cstdint>
#include <optional>

#include "server/engine/job.h"
#include "server/plan/folding.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct ReduceByKeyJob final : Job {
  enum class Grouping : uint8_t { kKeys, kRunKeys, kOffsets, kGroupSize };

  Operand values;                  // [n] or [n, d]
  std::optional<Operand> weights;  // shaped like `values`, or [n]
  Folding folding;

  Grouping grouping = Grouping::kGroupSize;
  Operand groups;          // the keys or offsets
  int64_t group_size = 1;  // from 1 to max(n, 1)
  int64_t num_groups = 0;  // with kKeys; 0: the keys that occur

  int64_t rows() const { return values.shape[0]; }
  int64_t columns() const { return values.rank() == 2 ? values.shape[1] : 1; }
  bool has_keys() const { return grouping == Grouping::kKeys || grouping == Grouping::kRunKeys; }

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
