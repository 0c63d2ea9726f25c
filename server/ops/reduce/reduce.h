#pragma once

#include "server/engine/job.h"
#include "server/plan/aggregates.h"
#include "server/plan/vectors.h"

namespace vecreduce::ops {

struct ReduceJob final : Job {
  Vectors vectors;
  Aggregates aggregates;

  // Whether some aggregate is of this kind.
  bool Asks(kernels::FoldKind kind) const;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
