// Checks the input, fills a square matrix of distances and merges, all in slices. Only the list of
// merges comes to the host, which sorts it into a tree and cuts it.
#include "server/ops/cluster/cluster.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/core/for_each.h"
#include "kernels/score/second_try.h"
#include "server/engine/batch.h"
#include "server/plan/inputs.h"

namespace vecreduce::ops {
namespace {

using kernels::Forest;
using kernels::Interval;
using kernels::Linkage;
using kernels::Rows;
using Sizes = kernels::MeasureElementsTask::Sizes;

// A slice of the distances: some milliseconds of a GPU, or some tens of a few cores.
struct Slicing {
  int64_t rows;  // whole tiles of both the scoring and the planting kernels
  int64_t terms;
};
constexpr Slicing kGpuSlicing = {1024, int64_t{1} << 35};
constexpr Slicing kCpuSlicing = {288, int64_t{1} << 31};
constexpr int64_t kTermsPerPair = 32;  // what a pair costs beyond its elements

// Rows this long, and no longer, leave room for squared distances times a cluster's size squared.
template <typename T>
constexpr double kLongestRow = sizeof(T) == 4 ? 1e11 : 1e146;
// Rows with nothing larger than this are too small for FLOAT32 distances.
constexpr double kSmallInFloat32 = 1e-11;
// Distances up to this leave room in FLOAT64 for any linkage.
constexpr double kFarthest = 1e300;

int64_t StrideOf(int64_t rows) { return kernels::RoundUp(rows, Forest<float>::kAlignment); }

bool ReadsInPlace(const Operand& input) {
  return input.resident && Inputs::ScratchBytes(input, input.dtype) == 0;
}

int64_t ScratchBytes(const ClusterJob& job, DType distances) {
  constexpr int64_t kBytesPerLeaf = 256;  // the forest's arrays, and the tree on the host
  const Operand& input = job.input;
  const int64_t copy =
      ReadsInPlace(input) ? input.bytes() : Inputs::ScratchBytes(input, input.dtype);
  const int64_t sizes =
      input.elements() / kernels::MeasureElementsTask::kStretch * 2 * sizeof(Sizes);
  return copy + sizes + (job.rows() + 1) * StrideOf(job.rows()) * SizeOf(distances) +
         job.rows() * kBytesPerLeaf;
}

// The input, in memory that no Put can change.
Rows CopyInput(ClusterJob& job, device::Workspace& workspace) {
  Inputs inputs(workspace);
  const DType dtype = job.input.dtype;
  Rows rows{inputs.RowMajor(job, job.input, dtype), dtype, job.rows(), job.width()};
  inputs.Prepare();
  if (ReadsInPlace(job.input)) {
    std::byte* copy = workspace.ScratchBytes(job.input.bytes());
    workspace.Copy(copy, rows.data, job.input.bytes());
    rows.data = copy;
  }
  return rows;
}

Sizes Measure(const Rows& rows, device::Workspace& workspace) {
  kernels::MeasureElementsTask task{rows};
  task.sizes = workspace.Scratch<Sizes>(task.items());
  workspace.Launch(kernels::ForEach<kernels::MeasureElementsTask>{{&task, 1}});
  const std::span<const Sizes> stretches = workspace.Read(task.sizes, task.items());
  workspace.Wait();
  Sizes sizes;
  for (const Sizes& stretch : stretches) sizes.Add(stretch);
  return sizes;
}

absl::Status CheckRange(const ClusterJob& job, const Sizes& sizes) {
  if (sizes.most == 0) return absl::OkStatus();
  const int64_t row = sizes.place_of_most / job.width();
  if (!std::isfinite(sizes.most)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("input holds %s in row %d; every element must be finite",
                        std::isnan(sizes.most) ? "NaN" : "an infinity", row));
  }
  const int degree = TraitsOf(job.metric).degree;
  if (degree == 0) return absl::OkStatus();
  const double limit = std::pow(kFarthest, 1.0 / degree) / static_cast<double>(job.width());
  if (sizes.most <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "input holds an element of size %g in row %d, whose distances could overflow FLOAT64; scale "
      "the input to within %g",
      sizes.most, row, limit));
}

// Whether T has room for every squared distance, from the least that is not zero to the greatest.
template <typename T>
bool HoldsSquares(const ClusterJob& job, const Sizes& sizes) {
  return sizes.least >= kernels::SafeRange<T>::kLeastElement &&
         sizes.most * std::sqrt(job.width()) <= kLongestRow<T>;
}

// Heights are FLOAT64, so distances that FLOAT32 has no room for are computed in FLOAT64.
bool NeedsFloat64(const ClusterJob& job, const Sizes& sizes) {
  const int degree = TraitsOf(job.metric).degree;
  if (degree == 0 || sizes.most == 0) return false;
  if (degree == 2) return !HoldsSquares<float>(job, sizes);
  return sizes.most < kSmallInFloat32 || sizes.most * std::sqrt(job.width()) > kLongestRow<float>;
}

template <typename T>
Forest<T> NewForest(const ClusterJob& job, const Sizes& sizes, device::Workspace& workspace) {
  const int64_t count = job.rows();
  const int64_t stride = StrideOf(count);
  const bool squares = job.linkage == Linkage::kWard && HoldsSquares<T>(job, sizes);
  return {.linkage = squares ? Linkage::kWardOfSquares : job.linkage,
          .count = static_cast<int32_t>(count),
          .stride = static_cast<int32_t>(stride),
          .distances = workspace.Scratch<T>((count + 1) * stride),
          .born = workspace.Scratch<int32_t>(stride),
          .sizes = workspace.Scratch<T>(stride),
          .readings = workspace.Scratch<typename Forest<T>::Reading>(count),
          .chain = workspace.Scratch<int32_t>(count),
          .merges = workspace.Scratch<typename Forest<T>::Merge>(count),
          .progress = workspace.ZeroedScratch<typename Forest<T>::Progress>(1)};
}

// Scores each pair once. Returns false if the job has ended meanwhile.
template <typename T>
bool Plant(const ClusterJob& job, const Rows& rows, const Forest<T>& forest, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  const Slicing slicing = workspace.on_gpu() ? kGpuSlicing : kCpuSlicing;
  const int64_t columns = kernels::RoundUp(
      slicing.terms / slicing.rows / (rows.width + kTermsPerPair) + 1, Forest<T>::kAlignment);
  kernels::PairwiseTask task{.metric = forest.linkage == Linkage::kWardOfSquares
                                           ? kernels::Metric::kSquaredEuclidean
                                           : job.metric,
                             .queries = rows,
                             .corpus = rows,
                             .columns = forest.stride,
                             .scores = forest.distances};
  constexpr DType kScores = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  T* own_cosines = nullptr;
  if (TraitsOf(job.metric).as_distance == kernels::AsDistance::kOneMinusScore) {
    kernels::PairwiseTask own = task;
    own.pairing = kernels::Pairing::kRowByRow;
    own.columns = 1;
    own.query_window = {0, rows.count};
    own.column_window = {0, 1};
    own.scores = own_cosines = workspace.Scratch<T>(rows.count);
    workspace.Launch(kernels::Pairwise{kScores, {&own, 1}});
  }
  for (int64_t row = 0; row < rows.count; row += slicing.rows) {
    task.query_window = Interval{row, std::min(row + slicing.rows, rows.count)};
    for (int64_t column = row; column < rows.count; column += columns) {
      task.column_window = Interval{column, std::min(column + columns, rows.count)};
      workspace.Launch(kernels::Pairwise{kScores, {&task, 1}});
      if (!batch.Continue()) return false;
    }
    const kernels::PlantRowsTask<T> plant{forest, task.query_window, own_cosines};
    workspace.Launch(kernels::ForEach<kernels::PlantRowsTask<T>>{{&plant, 1}});
  }
  return true;
}

// By ascending distance.
using Merges = std::vector<Forest<double>::Merge>;

// SciPy's linkage matrix: for each merge, the two clusters' numbers, the height and the size.
// Leaves are numbered from 0, and the cluster of row i is leaves + i.
std::vector<double> LinkageMatrix(const Merges& merges) {
  std::vector<double> numbers(merges.size() + 1);  // of the cluster in each slot
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<double> matrix;
  matrix.reserve(4 * merges.size());
  auto next_number = static_cast<double>(numbers.size());
  for (const auto& merge : merges) {
    const auto [low, high] = std::minmax(numbers[merge.kept], numbers[merge.gone]);
    matrix.insert(matrix.end(), {low, high, merge.distance, merge.kept_size + merge.gone_size});
    numbers[merge.kept] = next_number++;
  }
  return matrix;
}

// Each leaf's cluster after the job's cut, numbered in order of first appearance.
std::vector<int64_t> Labels(const ClusterJob& job, const Merges& merges) {
  // Each leaf first points to an earlier one of its cluster, or to itself.
  std::vector<int64_t> labels(job.rows());
  std::iota(labels.begin(), labels.end(), 0);
  for (int64_t i = 0; i < job.rows() - job.num_clusters.value_or(1); ++i) {
    if (job.max_distance && merges[i].distance > *job.max_distance) break;
    labels[merges[i].gone] = merges[i].kept;
  }
  for (int64_t leaf = 0, next_label = 0; leaf < job.rows(); ++leaf) {
    labels[leaf] = labels[leaf] == leaf ? next_label++ : labels[labels[leaf]];
  }
  return labels;
}

template <typename T>
void Agglomerate(ClusterJob& job, const Rows& rows, const Sizes& sizes, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  const Forest<T> forest = NewForest<T>(job, sizes, workspace);
  if (!Plant(job, rows, forest, batch)) return;
  for (int32_t made = 0; made < forest.count - 1;) {
    workspace.Launch(kernels::MergeSome<T>{forest});
    const auto progress = workspace.Read(forest.progress, 1);
    if (!batch.Continue()) return;
    made = progress[0].merges;
  }

  const auto made = workspace.Read(forest.merges, forest.count - 1);
  workspace.Wait();
  Merges merges;
  for (const auto& [kept, gone, distance, kept_size, gone_size] : made) {
    const double height =
        forest.linkage == Linkage::kWardOfSquares ? std::sqrt(double{distance}) : distance;
    merges.push_back({kept, gone, height, kept_size, gone_size});
  }
  // Stable, so that among equal heights a cluster is still made before it is merged.
  std::ranges::stable_sort(merges, {}, &Forest<double>::Merge::distance);

  const auto emit = [&](const char* field, DType dtype, Shape shape, const auto& elements) {
    std::byte* result = batch.Emit(job, field, dtype, std::move(shape));
    if (!job.ok() || elements.empty()) return;
    workspace.Copy(result, workspace.Upload(elements), elements.size() * SizeOf(dtype));
  };
  emit("merges", DType::kFloat64, {job.rows() - 1, 4}, LinkageMatrix(merges));
  if (job.has_cut()) emit("labels", DType::kInt64, {job.rows()}, Labels(job, merges));
}

}  // namespace

batch::Demand ClusterJob::Describe() const {
  // A pair is scored once, at some eight terms for a byte streamed, and read a few times more.
  const int64_t bytes_per_pair = width() / 8 + 32;
  return {.scratch_bytes = ScratchBytes(*this, kernels::ScoreDTypeFor(input.dtype)),
          .work_bytes = CappedProduct(rows() * rows(), bytes_per_pair) / 2,
          .alone = true};
}

Fields ClusterJob::ReplyFields() const {
  Fields fields = {{"merges", DType::kFloat64, (rows() - 1) * 4}};
  if (has_cut()) fields.push_back({"labels", DType::kInt64, rows()});
  return fields;
}

void ClusterJob::RunBatch(Batch& batch) const {
  ClusterJob& job = *batch.Live<ClusterJob>().front();
  const Rows rows = CopyInput(job, batch.workspace());
  if (!job.ok()) return;
  const Sizes sizes = Measure(rows, batch.workspace());
  batch.DoneReading();
  if (const absl::Status status = CheckRange(job, sizes); !status.ok()) return job.Fail(status);
  if (kernels::ScoreDTypeFor(rows.dtype) == DType::kFloat32) {
    if (!NeedsFloat64(job, sizes)) return Agglomerate<float>(job, rows, sizes, batch);
    if (!batch.Charge(job, ScratchBytes(job, DType::kFloat64))) return;
  }
  Agglomerate<double>(job, rows, sizes, batch);
}

}  // namespace vecreduce::ops
