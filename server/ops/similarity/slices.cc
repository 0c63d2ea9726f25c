#include "server/ops/similarity/slices.h"

namespace vecreduce::ops {
namespace {

constexpr double kSliceTerms = 9.5e9;
// The cost of a term whose row is read for one query alone.
constexpr double kLoneTermCost = 12;

double PairShare(const ExactWork& work, int64_t queries) {
  const double sharing = static_cast<double>(kTileQueries) / static_cast<double>(queries);
  const double cost = work.shares_rows ? std::clamp(sharing, 1.0, kLoneTermCost) : kLoneTermCost;
  const double terms = static_cast<double>(work.width) * SizeOf(work.score_dtype) / sizeof(float);
  return std::max(terms * cost / kSliceTerms, 1.0 / kSlicePairs);
}

}  // namespace

double ExactWork::Share() const {
  if (queries == 0) return 0;
  return PairShare(*this, queries) * static_cast<double>(queries) * static_cast<double>(columns);
}

void ExactWork::Cut(
    int64_t wide,
    absl::FunctionRef<bool(kernels::Interval, kernels::Interval, double)> visit) const {
  if (queries == 0) return;
  // A slice fills the device even if its vectors are so long that it then takes longer.
  constexpr int64_t kMinPairs = kTileQueries * kTileQueries;
  const double pair_share = PairShare(*this, queries);
  const int64_t pairs = std::max(static_cast<int64_t>(1 / pair_share), kMinPairs);
  // Even without columns, a query has its own bookkeeping.
  const int64_t across = std::max(std::min(columns, wide), kTileQueries);
  const int64_t height =
      std::min(queries, std::max<int64_t>(pairs / across / kTileQueries, 1) * kTileQueries);
  const int64_t step = pairs / height / kTileQueries * kTileQueries;
  for (int64_t query = 0; query < queries; query += height) {
    const kernels::Interval some = {query, std::min(query + height, queries)};
    int64_t column = 0;
    do {
      const kernels::Interval window = {column, std::min(column + step, columns)};
      const bool whole = some.size() == queries && window.size() == columns;
      if (!visit(some, window, whole && height * columns <= pairs ? Share() : 1)) return;
      column = window.end;
    } while (column < columns);
  }
}

}  // namespace vecreduce::ops
