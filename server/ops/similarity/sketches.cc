#include "server/ops/similarity/sketches.h"

#include <algorithm>

#include "kernels/search/bounds.h"
#include "kernels/search/cpu/coarse.h"

namespace vecreduce::ops {

using kernels::kTileRows;

SketchPlan::Setting SettingOf(const Scan& scan, const device::Workspace& workspace) {
  const bool coarse = !scan.on_gpu && kernels::cpu::FavoursCoarseQueries();
  return {.on_gpu = scan.on_gpu,
          .block_bytes = workspace.block_bytes(),
          .sketched = scan.stored != nullptr,
          .least = coarse ? Precision::kCoarse : Precision::kPlain};
}

bool Sketches::Suit(Batch& batch, const Scan& scan, const SketchPlan& plan,
                    SketchPlan::Setting& setting, std::optional<Sketches>& sketches) {
  if (sketches && sketches->digits_ == plan.digits()) {
    sketches->Prepare();
    return true;
  }
  // The plan may have counted on a sketch for which there is no room. A plain one may fit.
  setting.sketched =
      2 * sketches.emplace(batch, scan, plan.digits()).kept_columns_ >= scan.columns.count;
  const bool retreats = scan.stored != nullptr && !setting.sketched && plan.digits() == 2 &&
                        setting.least != Precision::kFine;
  if (plan.digits() == 2 && !retreats) {
    setting.least = Precision::kFine;
  } else {
    setting.most = Precision::kPlain;
  }
  setting.sketched |= retreats;
  return false;
}

Sketches::Sketches(Batch& batch, const Scan& scan, int digits)
    : workspace_(batch.workspace()), scan_(scan), digits_(digits) {
  frame_.form = TraitsOf(scan.metric).dot_form;
  if (scan.stored != nullptr) UseKept(batch);
}

bool Sketches::ScanFor(const kernels::Queries& queries, const SketchPlan& plan, Pacer& pacer,
                       kernels::ScanSketch& args) {
  using QuerySketch = kernels::Sketch<kernels::QueryTerms>;
  const int64_t count = queries.count();
  const int64_t columns = scan_.columns.count;
  const int64_t width = scan_.corpus.width;
  args.query_count = count;
  args.queries =
      QuerySketch::In(workspace_.ScratchBytes(count * QuerySketch::BytesPerVector(width, digits_)),
                      count, width, digits_);
  args.queries.coarse = plan.precision == Precision::kCoarse;
  workspace_.Launch(kernels::SketchQueries{frame_, queries, scan_.query_dtype(), args.queries,
                                           scan_.all_allowed,
                                           /*for_marks=*/args.marks.data != nullptr});

  const auto windows = static_cast<int64_t>(plan.ScanCost(count, columns) / kSliceBytes) + 1;
  const int64_t most = kernels::CeilDiv(tiles(), windows) * kTileRows;
  for (int64_t begin = 0; begin < columns; begin += args.columns.count) {
    if (!pacer.Spend(plan.ScanCost(count, std::min(most, columns - begin))) || !scan_.Wanted())
      return false;
    Present(begin, most, args);
    workspace_.WillRead(args.columns.count * args.sketch.pitch);
    workspace_.Launch(args);
  }
  return true;
}

void Sketches::UseKept(Batch& batch) {
  const kernels::Rows& corpus = scan_.corpus;
  const int64_t centre_bytes =
      kernels::RoundUp(kernels::SketchPitch(corpus.width) * int64_t{sizeof(float)}, 256);
  // The two forms of distance sketch rows alike.
  const kernels::DotForm form =
      kernels::bounds::IsDistance(frame_.form) ? kernels::DotForm::kDistance : frame_.form;
  const store::Derived block = batch.Derive(
      *scan_.stored, {.key = 2 * static_cast<int>(form) + digits_,
                      .fixed_bytes = centre_bytes,
                      .bytes_per_row = RowSketch::BytesPerVector(corpus.width, digits_),
                      .humble = digits_ > 1});
  if (!block) return;
  frame_.centre = reinterpret_cast<float*>(block.data);
  kept_ = RowSketch::In(block.data + centre_bytes, block.capacity_rows, corpus.width, digits_);
  if (block.needs_filling()) {
    if (block.current_rows == 0) workspace_.Launch(kernels::FindCentre{frame_, corpus});
    const kernels::Numbers added = {block.current_rows, block.rows - block.current_rows};
    const kernels::Numbers stale = {0, std::ssize(block.stale_rows),
                                    workspace_.Upload(block.stale_rows)};
    for (const kernels::Numbers& rows : {added, stale}) {
      if (rows.count > 0) workspace_.Launch(kernels::SketchRows{frame_, corpus, rows, kept_});
    }
    batch.DeclareCurrent(block);
  }
  if (block.rows == corpus.count) {
    kept_columns_ = scan_.columns.count;
  } else if (scan_.columns.list == nullptr) {
    kept_columns_ = block.rows / kTileRows * kTileRows;
  }
}

void Sketches::Prepare() {
  const int64_t width = scan_.corpus.width;
  if (frame_.centre == nullptr) {
    frame_.centre = workspace_.Scratch<float>(kernels::SketchPitch(width));
    workspace_.Launch(kernels::FindCentre{frame_, scan_.corpus});
  }
  if (room_ > 0 || kept_columns_ == scan_.columns.count) return;
  const int64_t row_bytes = RowSketch::BytesPerVector(width, digits_);
  room_ = kernels::RoundUp(
      std::min(scan_.columns.count - kept_columns_, kPassBytes / 2 / row_bytes), kTileRows);
  passing_ = RowSketch::In(workspace_.ScratchBytes(room_ * row_bytes), room_, width, digits_);
}

void Sketches::Present(int64_t begin, int64_t most, kernels::ScanSketch& args) {
  args.first_tile = begin / kTileRows;
  if (begin < kept_columns_) {
    args.sketch = kept_;
    args.columns = scan_.columns.Part(begin, std::min(most, kept_columns_ - begin));
    return;
  }
  if (begin < held_.begin || begin >= held_.end) {
    held_ = {begin, std::min(begin + room_, scan_.columns.count)};
    workspace_.Launch(kernels::SketchRows{frame_, scan_.corpus,
                                          scan_.columns.Part(begin, held_.size()), passing_,
                                          /*packed=*/true});
  }
  args.sketch = passing_;
  args.columns = {begin - held_.begin, std::min(most, held_.end - begin)};
}

}  // namespace vecreduce::ops
