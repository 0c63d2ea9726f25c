#pragma once

#include "server/ops/folding.h"
#include "server/ops/job.h"
#include "server/ops/vectors.h"

namespace vecreduce::ops {

struct ReduceJob final : Job {
  Vectors vectors;
  Folding folding;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
