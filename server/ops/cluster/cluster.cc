// Checks the input, fills a square matrix of distances and merges, all in slices. Only the list of
// merges comes to the host, which sorts it into a tree and cuts it.
#include "server/ops/cluster/cluster.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/reduce/segmented.h"
#include "server/engine/batch.h"
#include "server/ops/cluster/dendrogram.h"
#include "server/plan/inputs.h"

namespace vecreduce::ops {
namespace {

using kernels::Forest;
using kernels::Interval;
using kernels::Rows;

// A slice of the distances: some milliseconds of a GPU, or some tens of a few cores.
struct Slicing {
  int64_t rows;  // whole tiles of both the scoring and the planting kernels
  int64_t terms;
};
constexpr Slicing kGpuSlicing = {1024, int64_t{1} << 35};
constexpr Slicing kCpuSlicing = {288, int64_t{1} << 31};
constexpr int64_t kTermsPerPair = 32;  // what a pair costs beyond its elements

// Rows this long, and no longer, leave room for squared distances times a cluster's size squared.
constexpr double kLongestInFloat32 = 1e11;
constexpr double kLongestInFloat64 = 1e146;
// Below this, squared distances would begin to underflow.
constexpr double kShortestInFloat32 = 1e-11;

// The dtype in which the kernels read the input.
DType RowsDType(const Operand& input) {
  return IsFloat(input.dtype) ? input.dtype : DType::kFloat32;
}

DType DistanceDType(DType rows) {
  return rows == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

int64_t StrideOf(int64_t rows) { return kernels::RoundUp(rows, Forest<float>::kAlignment); }

bool ReadsInPlace(const Operand& input, DType dtype) {
  return input.resident && Inputs::ScratchBytes(input, dtype) == 0;
}

int64_t ScratchBytes(const ClusterJob& job, DType dtype) {
  constexpr int64_t kBytesPerLeaf = 256;  // the forest's arrays, and the tree on the host
  const int64_t copy =
      ReadsInPlace(job.input, dtype) ? job.input.bytes() : Inputs::ScratchBytes(job.input, dtype);
  return copy + (job.rows() + 1) * StrideOf(job.rows()) * SizeOf(DistanceDType(dtype)) +
         job.rows() * kBytesPerLeaf;
}

// The input, in memory that no Put can change.
Rows CopyInput(ClusterJob& job, DType dtype, device::Workspace& workspace) {
  Inputs inputs(workspace);
  Rows rows{inputs.RowMajor(job, job.input, dtype), dtype, job.rows(), job.width()};
  inputs.Prepare();
  if (ReadsInPlace(job.input, dtype)) {
    std::byte* copy = workspace.ScratchBytes(job.input.bytes());
    workspace.Copy(copy, rows.data, job.input.bytes());
    rows.data = copy;
  }
  return rows;
}

// The largest magnitude in each row, or NaN.
template <typename T>
std::vector<double> LargestElements(const Rows& rows, device::Workspace& workspace) {
  T* largest = workspace.Scratch<T>(rows.count);
  const kernels::SegmentedTask task{.fold = kernels::Fold::kNormMax,
                                    .input = rows.data,
                                    .dtype = rows.dtype,
                                    .rows = rows.count * rows.width,
                                    .segments = rows.count,
                                    .length = rows.width,
                                    .values = largest};
  workspace.Launch(kernels::Segmented{DistanceDType(rows.dtype), {&task, 1}});
  const std::span<const T> read = workspace.Read(largest, rows.count);
  workspace.Wait();
  return {read.begin(), read.end()};
}

// Fails the job unless the rows are finite. Returns the dtype that keeps their distances in range.
DType CheckRange(ClusterJob& job, const Rows& rows, device::Workspace& workspace) {
  const std::vector<double> largest = rows.dtype == DType::kFloat64
                                          ? LargestElements<double>(rows, workspace)
                                          : LargestElements<float>(rows, workspace);
  const auto bad = std::ranges::find_if(largest, [](double x) { return !std::isfinite(x); });
  if (bad != largest.end()) {
    job.Fail(absl::InvalidArgumentError(
        absl::StrFormat("input holds %s in row %d; every element must be finite",
                        std::isnan(*bad) ? "NaN" : "an infinity", bad - largest.begin())));
    return rows.dtype;
  }
  const auto most = std::ranges::max_element(largest);
  if (job.metric == kernels::Metric::kCosine || *most == 0) return rows.dtype;
  const double root = std::sqrt(static_cast<double>(rows.width));
  if (*most * root > kLongestInFloat64) {
    job.Fail(absl::InvalidArgumentError(absl::StrFormat(
        "input holds an element of size %g in row %d, whose squared distances would overflow "
        "FLOAT64; scale the input to within %g",
        *most, most - largest.begin(), kLongestInFloat64 / root)));
  }
  const bool fits = *most * root <= kLongestInFloat32 && *most >= kShortestInFloat32;
  return fits ? rows.dtype : DType::kFloat64;
}

template <typename T>
Forest<T> NewForest(const ClusterJob& job, device::Workspace& workspace) {
  const int64_t count = job.rows();
  const int64_t stride = StrideOf(count);
  return {.linkage = job.linkage,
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

// Scores each pair once. Like the other steps, it returns false if the job has ended meanwhile.
template <typename T>
bool Plant(const ClusterJob& job, const Rows& rows, const Forest<T>& forest, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  const Slicing slicing = workspace.on_gpu() ? kGpuSlicing : kCpuSlicing;
  const int64_t columns = kernels::RoundUp(
      slicing.terms / slicing.rows / (rows.width + kTermsPerPair) + 1, Forest<T>::kAlignment);
  kernels::PairwiseTask task{.metric = job.linkage == kernels::Linkage::kWard
                                           ? kernels::Metric::kSquaredEuclidean
                                           : job.metric,
                             .queries = rows,
                             .corpus = rows,
                             .columns = forest.stride,
                             .scores = forest.distances};
  for (int64_t row = 0; row < rows.count; row += slicing.rows) {
    task.query_window = Interval{row, std::min(row + slicing.rows, rows.count)};
    for (int64_t column = row; column < rows.count; column += columns) {
      task.column_window = Interval{column, std::min(column + columns, rows.count)};
      workspace.Launch(kernels::Pairwise{DistanceDType(rows.dtype), {&task, 1}});
      if (!batch.Continue()) return false;
    }
    workspace.Launch(
        kernels::PlantRows<T>{forest, task.query_window, job.metric == kernels::Metric::kCosine});
  }
  return true;
}

template <typename T>
bool MergeAll(const Forest<T>& forest, Batch& batch) {
  for (int32_t merges = 0; merges < forest.count - 1;) {
    batch.workspace().Launch(kernels::MergeSome<T>{forest});
    const auto progress = batch.workspace().Read(forest.progress, 1);
    if (!batch.Continue()) return false;
    merges = progress[0].merges;
  }
  return true;
}

template <typename T>
Dendrogram ReadTree(const Forest<T>& forest, device::Workspace& workspace) {
  const auto made = workspace.Read(forest.merges, forest.count - 1);
  workspace.Wait();
  std::vector<Dendrogram::Merge> merges;
  merges.reserve(made.size());
  for (const auto& merge : made) {
    const double distance = merge.distance;
    const bool squared = forest.linkage == kernels::Linkage::kWard;
    merges.push_back({merge.kept, merge.gone, squared ? std::sqrt(distance) : distance});
  }
  return Dendrogram(std::move(merges));
}

void Reply(ClusterJob& job, const Dendrogram& tree, Batch& batch) {
  const auto emit = [&](const char* field, DType dtype, Shape shape, const auto& elements) {
    std::byte* result = batch.Emit(job, field, dtype, std::move(shape));
    if (!job.ok() || elements.empty()) return;
    batch.workspace().Copy(result, batch.workspace().Upload(elements),
                           elements.size() * SizeOf(dtype));
  };
  emit("merges", DType::kFloat64, {job.rows() - 1, 4}, tree.LinkageMatrix());
  if (!job.has_cut()) return;
  const int64_t clusters =
      job.max_distance ? tree.ClustersAt(*job.max_distance) : *job.num_clusters;
  emit("labels", DType::kInt64, {job.rows()}, tree.Labels(clusters));
}

template <typename T>
void Agglomerate(ClusterJob& job, const Rows& rows, Batch& batch) {
  const Forest<T> forest = NewForest<T>(job, batch.workspace());
  if (Plant(job, rows, forest, batch) && MergeAll(forest, batch)) {
    Reply(job, ReadTree(forest, batch.workspace()), batch);
  }
}

}  // namespace

batch::Demand ClusterJob::Describe() const {
  // A pair is scored once, at some eight terms for a byte streamed, and read a few times more.
  const int64_t bytes_per_pair = width() / 8 + 32;
  return {.key = {batch::Operation::kCluster},
          .scratch_bytes = ScratchBytes(*this, RowsDType(input)),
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
  Rows rows = CopyInput(job, RowsDType(input), batch.workspace());
  if (!job.ok()) return;
  const DType dtype = CheckRange(job, rows, batch.workspace());
  if (!job.ok()) return;
  if (dtype != rows.dtype) {
    if (!batch.Charge(job, ScratchBytes(job, dtype))) return;
    rows = CopyInput(job, dtype, batch.workspace());
  }
  batch.DoneReading();
  if (dtype == DType::kFloat64) return Agglomerate<double>(job, rows, batch);
  Agglomerate<float>(job, rows, batch);
}

}  // namespace vecreduce::ops
