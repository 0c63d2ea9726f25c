#pragma once

#include "server/engine/job.h"
#include "server/plan/folding.h"
#include "server/plan/vectors.h"

namespace vecreduce::ops {

struct ReduceJob final : Job {
  Vectors vectors;
  Folding folding;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
