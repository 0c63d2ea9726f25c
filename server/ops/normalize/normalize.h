#pragma once

#include "kernels/reduce/segmented.h"
#include "server/engine/job.h"
#include "server/plan/vectors.h"

namespace vecreduce::ops {

struct NormalizeJob final : Job {
  Vectors vectors;
  kernels::Fold norm = kernels::Fold::kNormL2;
  bool norms_only = false;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
