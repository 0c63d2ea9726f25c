// The arithmetic of pruning, for both backends. docs/search.md proves it, in these letters.
//
// With x a row and y a query, both less the centre, their closeness is offset + weight bias + x·y.
// Bytes give x·y within the product of two slacks. A bound is kept in units of the query's step,
// without its offset, and so is the bar that it is held against.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/portable.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {

// A vector gets bounds if its elements are at most this. Bounds then stay below 2^107.
inline constexpr float kMaxBoundedElement = 0x1p32F;
// The slack of any other row, which thus always survives. Negated, that of a row with a NaN.
inline constexpr float kBoundless = 0x1p108F;
// Every bar lies within this of zero, so that it stops neither of those.
inline constexpr float kMaxBar = 0x1.8p107F;
// The bound of a column that does not count.
inline constexpr float kNoBound = -0x1p127F;

// What a pass over a vector found. Norms are of the vector as centred, except the first two.
struct Measures {
  enum class Kind : uint8_t { kBounded, kBoundless, kNan };

  Kind kind;
  double norm;         // before centring
  double centre_norm;  // for a query
  double along;        // for a query: its product with the centre
  float share;         // how many times the centre was taken away
  double squares;
  double toward;  // for a row: its product with the centre
  float step;
  double lost_squares;  // of what rounding to bytes lost
  int32_t sum;
};

namespace bounds {

inline constexpr double kRounding = 1e-5;  // covers every FLOAT32 rounding, with room to spare
inline constexpr double kUnderflow = 0x1p-60;
// About what rounding to bytes loses of a norm. Any value is right, and a near one is tight.
inline constexpr double kUsualLoss = 1.0 / 140;

VR_HOST_DEVICE bool IsDistance(DotForm form) {
  return form == DotForm::kDistance || form == DotForm::kSquaredDistance;
}

// At least the root of the true sum, whose terms may have underflowed.
VR_HOST_DEVICE float Root(double squares) {
  return std::sqrt(static_cast<float>(squares)) + static_cast<float>(kUnderflow);
}

VR_HOST_DEVICE float Hypot(float a, float b) { return std::sqrt(a * a + b * b); }

// Limits a query's step from below, which keeps its weight and slack in range.
VR_HOST_DEVICE float LeastQueryStep(DotForm form, double norm) {
  return IsDistance(form) ? 0x1p-26F : std::fmax(static_cast<float>(norm) * 0x1p-26F, 0x1p-50F);
}

}  // namespace bounds

VR_HOST_DEVICE RowTerms TermsOfRow(DotForm form, const Measures& row) {
  using namespace bounds;  // NOLINT(google-build-using-namespace)
  if (row.kind != Measures::Kind::kBounded) {
    return {.slack = row.kind == Measures::Kind::kNan ? -kBoundless : kBoundless};
  }
  const double bias = IsDistance(form) ? -row.squares / 2 * (1 - kRounding) : row.toward;
  const float slack = Hypot(Root(row.lost_squares), float{kUsualLoss} * Root(row.squares));
  return {row.step, slack, static_cast<float>(bias), row.sum};
}

VR_HOST_DEVICE QueryTerms TermsOfQuery(DotForm form, const Measures& query,
                                       const uint64_t* allowed) {
  using namespace bounds;  // NOLINT(google-build-using-namespace)
  if (query.kind != Measures::Kind::kBounded) return {{1, 0, allowed}, 0, 0};
  const float norm = Root(query.squares);
  const float lost = Root(query.lost_squares);
  const auto whole = static_cast<float>(IsDistance(form) ? norm : 2 * query.norm);
  // Times a row's lost norm, and times its own. Cauchy-Schwarz joins the two products into one.
  const float of_lost = (norm + lost) / query.step;
  const float of_norm = (lost + float{kRounding} * whole) / query.step;
  const float slack = 1.001F * Hypot(of_lost, of_norm / float{kUsualLoss});
  // The offset also allows for the error of an exact score, where that does not follow the row.
  double offset = -query.squares / 2 * (1 - kRounding);
  if (form == DotForm::kCosine) offset = query.along + 6e-6;
  if (form == DotForm::kProduct) offset = query.along + 3e-6 * query.norm * query.centre_norm;
  return {{std::fmax(slack, 1.0F), query.share / query.step, allowed}, query.step, offset};
}

// The bound of a row, marked with its place in the tile.
VR_HOST_DEVICE float Bound(int32_t product, const RowTerms& row, float query_slack,
                           float query_weight, uint32_t place) {
  const float bound = std::fma(static_cast<float>(product), row.step,
                               std::fma(query_slack, row.slack, query_weight * row.bias));
#ifdef __CUDA_ARCH__
  return __uint_as_float(__byte_perm(__float_as_uint(bound), place, 0x3214));  // in one instruction
#else
  return std::bit_cast<float>((std::bit_cast<uint32_t>(bound) & ~0xffU) | place);
#endif
}

// A row whose Bound is below this scores strictly worse than `score`, which may be kNoScore.
VR_HOST_DEVICE float Bar(DotForm form, const QueryTerms& query, double score) {
  if (score != score) return -kMaxBar;  // NOLINT(misc-redundant-expression): NaN
  double closeness = score;
  if (bounds::IsDistance(form)) {
    const double distance = std::fmax(score, 0.0);
    const double squared = form == DotForm::kDistance ? distance * distance : distance;
    closeness = -squared / 2 * (1 + bounds::kRounding);
  }
  const double bar = (closeness - query.offset) / query.step;
  // Marking a bound moves it by up to 2^-15 of itself, or by a few subnormals.
  const double lowered = bar * (bar < 0 ? 1 + 0x1p-14 : 1 - 0x1p-14) - 0x1p-100;
  return static_cast<float>(std::fmin(std::fmax(lowered, -double{kMaxBar}), double{kMaxBar}));
}

// No bound is NaN, so these compile to the plain instructions of either backend.
VR_HOST_DEVICE void Offer(float bound, float& first, float& second) {
#ifdef __CUDA_ARCH__
  second = fmaxf(second, fminf(first, bound));
  first = fmaxf(first, bound);
#else
  const float lesser = first < bound ? first : bound;
  second = second > lesser ? second : lesser;
  first = first > bound ? first : bound;
#endif
}

// The column of the first bound of the cell at `slot` of a line.
VR_HOST_DEVICE int64_t BestColumn(const Cells& cells, int64_t slot, float first) {
  const int64_t tile = (slot * cells.columns) / kTileRows;
  return tile * kTileRows + (std::bit_cast<uint32_t>(first) & 0xffU);
}

// What stands for the bound of a column that has been scored already. It keeps the place.
VR_HOST_DEVICE float Taken(float bound) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(0x1p120F) |
                              (std::bit_cast<uint32_t>(bound) & 0xffU));
}
VR_HOST_DEVICE bool IsTaken(float bound) { return bound >= 0x1p120F; }

// The columns of a cell that may reach `bar`: none, its best, or, as it knows no more, all.
VR_HOST_DEVICE Interval Hopefuls(const Cells& cells, int64_t slot, Cell cell, float bar,
                                 int64_t columns) {
  if (cell.first < bar) return {};
  const int64_t best = BestColumn(cells, slot, cell.first);
  if (cell.second < bar) return {best, best + 1};
  const int64_t begin = best & -int64_t{cells.columns};
  return {begin, begin + cells.columns < columns ? begin + cells.columns : columns};
}

}  // namespace vecreduce::kernels
