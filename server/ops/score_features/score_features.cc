#include "server/ops/score_features/score_features.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "kernels/core/for_each.h"
#include "kernels/core/index_check.h"
#include "kernels/core/materialize.h"
#include "kernels/features/score_features.h"
#include "server/engine/batch.h"
#include "server/plan/inputs.h"

namespace vecreduce::ops {
namespace {

// A slice reads about this much, mostly from cache: under a millisecond on a GPU. Between slices,
// other calls get the device and a cancelled one stops.
constexpr int64_t kSliceReadBytes = int64_t{3} << 29;
constexpr int64_t kSliceScratchBytes = int64_t{160} << 20;
constexpr int64_t kMaxSliceFeatures = 64 << 10;

struct Slice {
  int64_t rows;
  int64_t features;
};

// For each sample and feature.
int64_t BytesRead(const ScoreFeaturesJob& job) {
  const int64_t width = std::min(job.high.shape[1] + job.low.shape[1], kSliceReadBytes);
  return std::max<int64_t>(width, 1) * kernels::SampleKeyBytes(job.samples.dtype);
}

int64_t ScratchBytes(const ScoreFeaturesJob& job, const Slice& slice) {
  return kernels::ScoreFeaturesScratchBytes(job.samples.dtype, slice.rows, job.columns(),
                                            slice.features);
}

// The largest slice; either count is 0 if there is nothing to score.
Slice SliceOf(const ScoreFeaturesJob& job) {
  constexpr int64_t kStep = kernels::kSampleSliceMultiple;
  const int64_t step_rows = std::min(job.rows(), kStep);
  if (step_rows == 0 || job.features() == 0) return {0, 0};
  const int64_t step_bytes = step_rows * BytesRead(job);
  const int64_t features = std::clamp<int64_t>(kSliceReadBytes / step_bytes, 1,
                                               std::min(job.features(), kMaxSliceFeatures));
  const int64_t steps = std::min(kSliceReadBytes / (step_bytes * features),
                                 kSliceScratchBytes / ScratchBytes(job, {step_rows, features}));
  return {std::min(std::max<int64_t>(steps, 1) * kStep, job.rows()), features};
}

// Weights are added in 64 bits whatever the errors are returned in.
DType WeightsDType(const ScoreFeaturesJob& job) {
  return job.errors_dtype() == DType::kInt64 ? DType::kInt64 : DType::kFloat64;
}

// Replaces the sides with ones that have no unused places, and fails the job if one has no column.
// Returns whether the weights are integers so large that a sum of them may not fit.
bool Inspect(ScoreFeaturesJob& job, kernels::ScoreFeatures& all, device::Workspace& workspace) {
  const std::array sides = {&all.high, &all.low};
  std::array<kernels::FillUnusedColumnsTask, 2> fills;
  std::array<kernels::IndexCheckTask, 3> checks;
  auto* faults = workspace.Scratch<uint64_t>(checks.size());
  workspace.Fill(faults, 0xff, checks.size() * sizeof(uint64_t));
  for (size_t i = 0; i < sides.size(); ++i) {
    const int64_t count = all.features * sides[i]->width;
    fills[i] = {*sides[i], all.features, workspace.Scratch<int64_t>(count)};
    checks[i] = {fills[i].filled, count, 0, all.columns, false, faults + i};
    sides[i]->columns = fills[i].filled;
  }
  if (all.weights != nullptr && all.errors_dtype == DType::kInt64) {
    const int64_t safe = std::numeric_limits<int64_t>::max() / (all.rows + 1);
    checks[2] = {
        static_cast<const int64_t*>(all.weights), all.rows, -safe, safe, false, faults + 2};
  }
  workspace.Launch(kernels::ForEach<kernels::FillUnusedColumnsTask>{fills});
  workspace.Launch(kernels::IndexCheck{checks});
  const std::span<const uint64_t> found = workspace.Read(faults, checks.size());
  workspace.Wait();
  for (size_t i = 0; i < sides.size(); ++i) {
    if (found[i] == kernels::kNoFault) continue;
    job.Fail(absl::InvalidArgumentError(absl::StrFormat(
        "row %d of %s holds only -1; each side of a feature needs a column of samples",
        found[i] / sides[i]->width, i == 0 ? "high" : "low")));
  }
  return found[2] != kernels::kNoFault;
}

kernels::ScoreFeatures Read(ScoreFeaturesJob& job, device::Workspace& workspace) {
  Inputs inputs(workspace);
  const auto side = [&](const Operand& operand) {
    return kernels::FeatureSide{inputs.Indices(job, operand, IndexRule::Range(-1, job.columns())),
                                operand.shape[1]};
  };
  const auto if_given = [&](const std::optional<Operand>& operand, DType dtype) {
    return operand ? inputs.RowMajor(job, *operand, dtype) : nullptr;
  };
  const kernels::ScoreFeatures all = {
      .samples = inputs.RowMajor(job, job.samples, job.samples.dtype),
      .dtype = job.samples.dtype,
      .rows = job.rows(),
      .columns = job.columns(),
      .labels = reinterpret_cast<const double*>(if_given(job.labels, DType::kFloat64)),
      .weights = if_given(job.weights, WeightsDType(job)),
      .features = job.features(),
      .high = side(job.high),
      .low = side(job.low),
      .errors_dtype = job.errors_dtype()};
  inputs.Prepare();
  return all;
}

// At most `size` of `all`, from sample `row` and `feature` on.
kernels::ScoreFeatures PartOf(kernels::ScoreFeatures all, int64_t row, int64_t feature,
                              const Slice& size) {
  all.samples = static_cast<const std::byte*>(all.samples) + row * all.columns * SizeOf(all.dtype);
  all.rows = std::min(size.rows, all.rows - row);
  if (all.labels != nullptr) all.labels += row;
  if (all.weights != nullptr) all.weights = static_cast<const int64_t*>(all.weights) + row;
  all.features = std::min(size.features, all.features - feature);
  all.high.columns += feature * all.high.width;
  all.low.columns += feature * all.low.width;
  all.running += feature;
  all.errors = static_cast<std::byte*>(all.errors) + feature * SizeOf(all.errors_dtype);
  return all;
}

void Score(const ScoreFeaturesJob& job, kernels::ScoreFeatures all, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  workspace.Fill(all.errors, 0, all.features * SizeOf(all.errors_dtype));
  all.running = workspace.ZeroedScratch<kernels::CompensatedSum<double>>(all.features);
  const Slice slice = SliceOf(job);
  for (int64_t row = 0; row < all.rows; row += slice.rows) {
    for (int64_t feature = 0; feature < all.features; feature += slice.features) {
      if (row + feature > 0 && !batch.Continue()) return;
      const device::Workspace::ScratchScope scope(workspace);
      workspace.Launch(PartOf(all, row, feature, slice));
    }
  }
}

// A sum that wrapped is off by a multiple of 2^64, which the same sum in FLOAT64 shows.
void CheckErrorsFit(ScoreFeaturesJob& job, kernels::ScoreFeatures all, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  if (!batch.Charge(job, Inputs::ScratchBytes(*job.weights, DType::kFloat64) + 24 * all.features))
    return;
  const auto wrapped = workspace.Read(static_cast<const int64_t*>(all.errors), all.features);
  Inputs inputs(workspace);
  all.weights = inputs.RowMajor(job, *job.weights, DType::kFloat64);
  inputs.Prepare();
  all.errors = workspace.Scratch<double>(all.features);
  all.errors_dtype = DType::kFloat64;
  Score(job, all, batch);
  const auto rounded = workspace.Read(static_cast<const double*>(all.errors), all.features);
  workspace.Wait();
  for (int64_t i = 0; i < all.features && job.ok(); ++i) {
    if (std::abs(rounded[i] - static_cast<double>(wrapped[i])) < 0x1p63) continue;
    job.Fail(absl::OutOfRangeError(absl::StrFormat(
        "the error of feature %d is %g, which INT64 cannot hold; send weights as FLOAT64", i,
        rounded[i])));
  }
}

// Sums of FLOAT64 weights may overflow on the way to an error that fits. Errors that are not finite
// are therefore summed again, from weights too small for that.
void MendOverflows(ScoreFeaturesJob& job, kernels::ScoreFeatures all, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  auto* errors = static_cast<double*>(all.errors);
  const std::span<const double> first = workspace.Read(errors, all.features);
  workspace.Wait();
  const auto finite = [](double error) { return std::isfinite(error); };
  if (std::ranges::all_of(first, finite) || !batch.Charge(job, 32 * all.features)) return;
  std::vector<double> mended(first.begin(), first.end());
  all.weight_scale = 0x1p-64;
  Score(job, all, batch);
  const std::span<const double> scaled = workspace.Read(errors, all.features);
  workspace.Wait();
  for (int64_t i = 0; i < all.features; ++i) {
    if (!finite(mended[i])) mended[i] = scaled[i] / all.weight_scale;
  }
  workspace.Copy(errors, workspace.Upload(mended), all.features * sizeof(double));
}

void Run(ScoreFeaturesJob& job, Batch& batch) {
  kernels::ScoreFeatures all = Read(job, batch.workspace());
  const bool may_wrap = job.ok() && all.features > 0 && Inspect(job, all, batch.workspace());
  if (job.ok()) all.errors = batch.Emit(job, "errors", all.errors_dtype, {all.features});
  if (job.ok() && all.features > 0) Score(job, all, batch);
  if (job.ok() && may_wrap) CheckErrorsFit(job, all, batch);
  if (job.ok() && all.features > 0 && all.errors_dtype == DType::kFloat64) {
    MendOverflows(job, all, batch);
  }
}

}  // namespace

DType ScoreFeaturesJob::errors_dtype() const {
  if (!weights || !IsFloat(weights->dtype)) return DType::kInt64;
  return weights->dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

batch::Demand ScoreFeaturesJob::Describe() const {
  int64_t scratch = Inputs::ScratchBytes(samples, samples.dtype) +
                    ScratchBytes(*this, SliceOf(*this)) +
                    features() * int64_t{sizeof(kernels::CompensatedSum<double>)};
  for (const Operand* side : {&high, &low}) {
    scratch +=
        Inputs::ScratchBytes(*side, DType::kInt64) + side->elements() * SizeOf(DType::kInt64);
  }
  if (labels) scratch += Inputs::ScratchBytes(*labels, DType::kFloat64);
  if (weights) scratch += Inputs::ScratchBytes(*weights, WeightsDType(*this));
  return {.scratch_bytes = scratch,
          .work_bytes = 2 * samples.bytes() +
                        CappedProduct(CappedProduct(rows(), features()), BytesRead(*this)),
          .alone = true};
}

Fields ScoreFeaturesJob::ReplyFields() const { return {{"errors", errors_dtype(), features()}}; }

void ScoreFeaturesJob::RunBatch(Batch& batch) const {
  for (ScoreFeaturesJob* job : batch.Live<ScoreFeaturesJob>()) Run(*job, batch);
}

}  // namespace vecreduce::ops
