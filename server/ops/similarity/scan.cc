#include "server/ops/similarity/scan.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/score/row_stats.h"
#include "kernels/search/search_filter.h"
#include "server/device/transfers.h"

namespace vecreduce::ops {
namespace {

using kernels::FilterOutcome;
using kernels::Interval;

// Below these the exact scan is as fast as the filter.
constexpr int64_t kMinFilteredRows = 4096;
constexpr int64_t kMinQueriesWithoutStats = 16;
// So few queries fill the narrowest pass even when split.
constexpr size_t kMaxFreelySplit = 8;
// The outcomes of so few queries are a small result.
constexpr int64_t kMaxPreviewed = device::kSmallBytes / sizeof(FilterOutcome);
// Products of 16-bit terms in a slice.
constexpr double kSliceProducts = 2.5e11;
// Narrower windows of the exact scan would spend their time on selection.
constexpr int64_t kWideWindow = 32'768;

ScanGroup EmptyLike(const ScanGroup& group) {
  return {group.metric, group.corpus, group.listed, group.columns};
}

bool AnyOk(const ScanGroup& group, Interval queries) {
  return std::any_of(group.owners.begin() + queries.begin, group.owners.begin() + queries.end,
                     [](const Job* job) { return job->ok(); });
}

bool ShouldFilter(const ScanGroup& group, SearchPath path) {
  const kernels::Rows& corpus = group.corpus;
  if (path == SearchPath::kExact || group.listed || !IsFloat(corpus.dtype) ||
      corpus.dtype == DType::kFloat64 ||
      TraitsOf(group.metric).dot_form == kernels::DotForm::kNone || corpus.count == 0 ||
      corpus.count > kernels::kFilterMaxRows || corpus.width == 0 ||
      corpus.width > kernels::kFilterMaxWidth) {
    return false;
  }
  return path != SearchPath::kAuto ||
         (corpus.count >= kMinFilteredRows &&
          (corpus.stats != nullptr || std::ssize(group.queries) >= kMinQueriesWithoutStats));
}

class FilterRunner {
 public:
  FilterRunner(Batch& batch, Pacer& pacer, SearchPath path)
      : workspace_(batch.workspace()), pacer_(pacer), path_(path) {}

  // Leaves in `group` the queries that still need the exact scan.
  void Run(ScanGroup& group) {
    ScanGroup suited = std::exchange(group, EmptyLike(group));
    const auto too_many = [](const kernels::SearchQuery& q) { return q.k > kernels::kFilterMaxK; };
    if (std::ranges::any_of(suited.queries, too_many)) {
      const ScanGroup all = std::exchange(suited, EmptyLike(group));
      for (size_t i = 0; i < all.queries.size(); ++i) {
        (too_many(all.queries[i]) ? group : suited).Add(all.queries[i], all.owners[i]);
      }
      if (suited.queries.empty()) return;
    }
    if (suited.corpus.stats == nullptr) AddStats(suited.corpus);

    // With FLOAT32 rows it is their own rounding that loosens the bounds, not the query's.
    const bool splittable = suited.corpus.dtype != DType::kFloat32;
    const bool split = splittable && suited.queries.size() <= kMaxFreelySplit;
    ScanGroup crowded = EmptyLike(suited);
    Attempt(suited, split, splittable && !split ? &crowded : nullptr, group);
    if (!crowded.queries.empty()) Attempt(crowded, /*split=*/true, nullptr, group);
  }

 private:
  void AddStats(kernels::Rows& corpus) {
    auto* stats = workspace_.Scratch<kernels::RowStats>(corpus.count);
    workspace_.Launch(kernels::ComputeRowStats{.matrix = corpus.data,
                                               .dtype = corpus.dtype,
                                               .width = corpus.width,
                                               .count = corpus.count,
                                               .stats = stats});
    corpus.stats = stats;
  }

  // Queries that go unanswered are added to `declined`, or to `crowded` if that may help.
  void Attempt(const ScanGroup& group, bool split, ScanGroup* crowded, ScanGroup& declined) {
    const int64_t count = std::ssize(group.queries);
    const int64_t each = kernels::kFilterMaxColumns / (split ? 2 : 1);
    // Mostly every query is answered, and then one download should end the batch.
    const bool preview = std::exchange(first_attempt_, false) && count <= kMaxPreviewed;
    const size_t bytes = count * sizeof(FilterOutcome);
    const auto memory = preview ? workspace_.Result(bytes)
                                : device::Workspace::ResultMemory{workspace_.ScratchBytes(bytes)};
    auto* on_device = reinterpret_cast<FilterOutcome*>(memory.device);
    for (int64_t first = 0; first < count; first += each) {
      const Interval some = {first, std::min(first + each, count)};
      if (!Pass(group, some, split, on_device + first)) {
        workspace_.Fill(on_device + first, 0, some.size() * sizeof(FilterOutcome));
      }
    }
    const auto* outcomes = reinterpret_cast<const FilterOutcome*>(
        preview ? memory.host.get() : workspace_.ReadBytes(on_device, bytes));
    preview ? workspace_.WaitWithSmallResults() : workspace_.Wait();

    for (int64_t i = 0; i < count; ++i) {
      SimilarityJob* owner = group.owners[i];
      if (!owner->ok()) continue;
      if (outcomes[i].kind == FilterOutcome::Kind::kAnswered) {
        ++owner->report.filtered;
        owner->report.candidates += outcomes[i].candidates;
        owner->report.survivors += outcomes[i].survivors;
      } else if (outcomes[i].kind == FilterOutcome::Kind::kCrowded && crowded != nullptr) {
        ++owner->report.retried;
        crowded->Add(group.queries[i], owner);
      } else {
        ++owner->report.fell_back;
        declined.Add(group.queries[i], owner);
      }
    }
  }

  // Reads the corpus once. False if it stopped because the queries' jobs had all failed.
  bool Pass(const ScanGroup& group, Interval queries, bool split, FilterOutcome* outcomes) {
    const device::Workspace::ScratchScope scope(workspace_);
    kernels::Filter filter = {
        .metric = group.metric,
        .corpus = group.corpus,
        .queries = std::span(group.queries).subspan(queries.begin, queries.size()),
        .split = split,
        .portable = path_ == SearchPath::kPortableFilter,
        .outcomes = outcomes};
    filter.state = workspace_.ScratchBytes(kernels::FilterStateBytes(filter));

    const int64_t rows = group.corpus.count;
    const int64_t row_bytes = group.corpus.width * SizeOf(group.corpus.dtype);
    const auto bytes = static_cast<double>(rows * kernels::RoundUp(row_bytes, 128));
    const auto columns = static_cast<double>(queries.size() * (split ? 2 : 1));
    const double slices = std::max(bytes / kSliceBytes, bytes / 2 * columns / kSliceProducts);
    const int64_t windows = static_cast<int64_t>(slices) + 1;
    const int64_t step =
        kernels::RoundUp(kernels::CeilDiv(rows, windows), kernels::kFilterTileRows);
    for (int64_t begin = 0; begin < rows; begin += step) {
      if (!pacer_.Spend(slices / static_cast<double>(windows)) || !AnyOk(group, queries)) {
        return false;
      }
      filter.window = {begin, std::min(begin + step, rows)};
      workspace_.WillRead(filter.window.size() * row_bytes);
      workspace_.Launch(filter);
    }
    return true;
  }

  device::Workspace& workspace_;
  Pacer& pacer_;
  const SearchPath path_;
  bool first_attempt_ = true;
};

void ScanExactly(device::Workspace& workspace, Pacer& pacer, DType score_dtype,
                 std::span<const ScanGroup> groups) {
  std::vector<kernels::Scan> slice;
  const auto launch = [&] {
    const device::Workspace::ScratchScope scope(workspace);
    if (!slice.empty()) workspace.Launch(kernels::Search{score_dtype, slice});
    slice.clear();
  };
  for (const ScanGroup& group : groups) {
    int64_t wide = kWideWindow;
    for (const kernels::SearchQuery& query : group.queries) wide = std::max(wide, 2 * query.k);
    const ExactWork work = {std::ssize(group.queries), group.columns, group.corpus.width,
                            score_dtype, !group.listed};
    work.Cut(wide, [&](Interval queries, Interval window, double share) {
      if (!AnyOk(group, queries)) return true;
      if (!pacer.Fits(share)) launch();
      if (!pacer.Spend(share)) return false;
      slice.push_back({group.metric, group.corpus,
                       std::span(group.queries).subspan(queries.begin, queries.size()),
                       group.listed, window});
      return true;
    });
  }
  launch();
}

}  // namespace

void Scan(Batch& batch, Pacer& pacer, DType score_dtype, SearchPath path,
          std::vector<ScanGroup> groups) {
  if (batch.workspace().on_gpu() || path != SearchPath::kAuto) {
    FilterRunner filter(batch, pacer, path);
    for (ScanGroup& group : groups) {
      if (!group.queries.empty() && ShouldFilter(group, path)) filter.Run(group);
    }
  }
  ScanExactly(batch.workspace(), pacer, score_dtype, groups);
}

}  // namespace vecreduce::ops
