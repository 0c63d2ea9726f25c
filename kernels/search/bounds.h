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

// A vector gets bounds if its elements are at most this, for a distance once the centre is taken
// away. Bounds then stay below 2^107.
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
  int digits;
  double low_squares;  // of the low digits
};

namespace bounds {

inline constexpr double kRounding = 1e-5;  // covers every FLOAT32 rounding, with room to spare
inline constexpr double kUnderflow = 0x1p-60;

// About what rounding to bytes loses of a norm, and the root of that for two digits. Any values are
// right, and near ones are tight.
VR_HOST_DEVICE float UsualLoss(int digits) { return digits == 1 ? 1.0F / 140 : 1.0F / 36'100; }
inline constexpr float kRootOfFineLoss = 1.0F / 190;

VR_HOST_DEVICE bool IsDistance(DotForm form) {
  return form == DotForm::kDistance || form == DotForm::kSquaredDistance;
}

// At least the root of the true sum, whose terms may have underflowed.
VR_HOST_DEVICE float Root(double squares) {
  return std::sqrt(static_cast<float>(squares)) + static_cast<float>(kUnderflow);
}

VR_HOST_DEVICE float Hypot(float a, float b, float c) { return std::sqrt(a * a + b * b + c * c); }

// The norm of a vector's low digits, in its steps.
VR_HOST_DEVICE float LowNorm(const Measures& vector) {
  return vector.digits == 1 ? 0 : Root(vector.low_squares) / kDigitBase;
}

// Limits a query's step from below, which keeps its weight and slack in range.
VR_HOST_DEVICE float LeastQueryStep(DotForm form, double norm, int digits) {
  if (IsDistance(form)) return 0x1p-26F;
  return std::fmax(static_cast<float>(norm) * (digits == 1 ? 0x1p-26F : 0x1p-18F), 0x1p-50F);
}

}  // namespace bounds

VR_HOST_DEVICE RowTerms TermsOfRow(DotForm form, const Measures& row) {
  using namespace bounds;  // NOLINT(google-build-using-namespace)
  if (row.kind != Measures::Kind::kBounded) {
    return {.slack = row.kind == Measures::Kind::kNan ? -kBoundless : kBoundless};
  }
  const double bias = IsDistance(form) ? -row.squares / 2 * (1 - kRounding) : row.toward;
  const float slack = Hypot(Root(row.lost_squares), UsualLoss(row.digits) * Root(row.squares),
                            kRootOfFineLoss * LowNorm(row) * row.step);
  return {row.step, slack, static_cast<float>(bias), row.sum};
}

VR_HOST_DEVICE QueryTerms TermsOfQuery(DotForm form, const Measures& query,
                                       const uint64_t* allowed) {
  using namespace bounds;  // NOLINT(google-build-using-namespace)
  if (query.kind != Measures::Kind::kBounded) return {{1, 0, {allowed}}, 0, 0};
  const float norm = Root(query.squares);
  const float lost = Root(query.lost_squares);
  const auto whole = static_cast<float>(IsDistance(form) ? norm : 2 * query.norm);
  // Times a row's lost norm, its own, and that of its low digits. Cauchy-Schwarz joins the three
  // products into one.
  const float of_lost = (norm + lost) / query.step;
  const float of_norm = (lost + float{kRounding} * whole) / query.step;
  const float slack =
      1.001F * Hypot(of_lost, of_norm / UsualLoss(query.digits), LowNorm(query) / kRootOfFineLoss);
  // The offset also allows for the error of an exact score, where that does not follow the row.
  double offset = -query.squares / 2 * (1 - kRounding);
  if (form == DotForm::kCosine) offset = query.along + 6e-6;
  if (form == DotForm::kProduct) offset = query.along + 3e-6 * query.norm * query.centre_norm;
  return {{std::fmax(slack, 1.0F), query.share / query.step, {allowed}}, 1.0 / query.step, offset};
}

// What the products of high digits with low ones add to those of the high ones, rounded up.
VR_HOST_DEVICE int32_t Carried(int32_t crossed) {
  static_assert(kDigitBase == 1 << 8);
  return (crossed + kDigitBase - 1) >> 8;
}

// Given a bar, it is how far the bound lies above that.
VR_HOST_DEVICE float Bound(int32_t product, const RowTerms& row, float query_slack,
                           float query_weight, float bar = 0) {
  return std::fma(static_cast<float>(product), row.step,
                  std::fma(query_slack, row.slack, std::fma(query_weight, row.bias, -bar)));
}

// A bound carries its column's place in the tile in these bits.
inline constexpr uint32_t kPlaceBits = kTileRows - 1;

VR_HOST_DEVICE float WithPlace(float bound, uint32_t place) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(bound) & ~kPlaceBits) | place);
}

// A row whose Bound is below this scores strictly worse than `score`, which may be kNoScore.
VR_HOST_DEVICE float Bar(DotForm form, const QueryTerms& query, double score) {
  if (score != score || query.scale == 0)
    return -kMaxBar;  // NOLINT(misc-redundant-expression): NaN
  double closeness = score;
  if (bounds::IsDistance(form)) {
    const double distance = score < 0 ? 0 : score;
    const double squared = form == DotForm::kDistance ? distance * distance : distance;
    closeness = -squared / 2 * (1 + bounds::kRounding);
  }
  const auto bar = static_cast<float>((closeness - query.offset) * query.scale);
  // Its place moves a bound by up to 2^-15 of itself, or by a few subnormals. Taking the bar from
  // it errs by less.
  const float lowered = bar * (bar < 0 ? 1 + 0x1p-14F : 1 - 0x1p-14F) - 0x1p-100F;
  return std::fmin(std::fmax(lowered, -kMaxBar), kMaxBar);
}

// The column of the first bound of the cell at `slot` of a line.
VR_HOST_DEVICE uint32_t BestColumn(const Cells& cells, uint32_t slot, float first) {
  return (slot * cells.columns & ~kPlaceBits) | (std::bit_cast<uint32_t>(first) & kPlaceBits);
}

// What stands for the first bound of a cell once that column has been scored. It keeps the place.
VR_HOST_DEVICE float Taken(float first) {
  return WithPlace(kNoBound, std::bit_cast<uint32_t>(first) & kPlaceBits);
}

// The columns of a cell that may reach `bar`: none, its best, or, as it knows no more, all.
VR_HOST_DEVICE Interval Hopefuls(const Cells& cells, uint32_t slot, Cell cell, float bar,
                                 int64_t columns) {
  const int64_t best = BestColumn(cells, slot, cell.first);
  if (cell.second < bar) return {best, cell.first < bar ? best : best + 1};
  const int64_t begin = best & -int64_t{cells.columns};
  return {begin, begin + cells.columns < columns ? begin + cells.columns : columns};
}

}  // namespace vecreduce::kernels
