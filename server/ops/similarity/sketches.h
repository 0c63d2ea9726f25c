// The sketch of a scan's columns. The leading ones come from the sketch that a resident corpus
// keeps, and any others are sketched as they are needed.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/search/sketch.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {

// Before it is known which sketches there is room for.
SketchPlan::Setting SettingOf(const Scan& scan, const device::Workspace& workspace);

class Sketches {
 public:
  // True if `sketches` are ready for the plan. Otherwise it gets others, and changes `setting` by
  // what there was room for, which calls for a new plan.
  static bool Suit(Batch& batch, const Scan& scan, const SketchPlan& plan,
                   SketchPlan::Setting& setting, std::optional<Sketches>& sketches);

  Sketches(Batch& batch, const Scan& scan, int digits);

  int64_t tiles() const { return kernels::CeilDiv(scan_.columns.count, kernels::kTileRows); }

  // Sketches the queries into `args`, and writes its cells or marks. False if nobody waits for
  // that.
  bool ScanFor(const kernels::Queries& queries, const SketchPlan& plan, Pacer& pacer,
               kernels::ScanSketch& args);

 private:
  using RowSketch = kernels::Sketch<kernels::RowTerms>;

  void UseKept(Batch& batch);
  void Prepare();
  // Sets the window of `args` to at most `most` columns from `begin` on. Both are whole tiles.
  void Present(int64_t begin, int64_t most, kernels::ScanSketch& args);

  device::Workspace& workspace_;
  const Scan& scan_;
  const int digits_;
  kernels::Frame frame_;
  RowSketch kept_;
  int64_t kept_columns_ = 0;
  RowSketch passing_;
  int64_t room_ = 0;        // in `passing_`
  kernels::Interval held_;  // the columns that it holds
};

}  // namespace vecreduce::ops
