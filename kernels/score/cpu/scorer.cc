#include "kernels/score/cpu/scorer.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

template <typename T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();

// Products of vectors with such norms neither overflow nor lose anything that matters.
template <typename T>
bool IsOrdinary(double norm) {
  constexpr double kLimit = std::is_same_v<T, float> ? 0x1p30 : 0x1p400;
  return norm >= 1 / kLimit && norm <= kLimit;
}

template <typename T>
int PaddedLength(const PairwiseLoops<T>& loops, int64_t elements) {
  return static_cast<int>(RoundUp(std::min<int64_t>(elements, loops.max_length), loops.lanes));
}

// Adds up, pairwise, what `sum_slice(begin, sums)` leaves in `sums` for each slice in [begin, end).
template <int kMost, typename T, typename SumSlice>
void AddSlices(int64_t begin, int64_t end, int64_t slice, int count, T* sums, double* totals,
               const SumSlice& sum_slice) {
  if (end - begin <= slice) {
    sum_slice(begin, sums);
    std::copy_n(sums, count, totals);
    return;
  }
  const int64_t middle = begin + CeilDiv(end - begin, 2 * slice) * slice;
  double later[kMost];
  AddSlices<kMost>(begin, middle, slice, count, sums, totals, sum_slice);
  AddSlices<kMost>(middle, end, slice, count, sums, later, sum_slice);
  for (int i = 0; i < count; ++i) totals[i] += later[i];
}

// Leaves `count` sums over whole vectors in `sums`.
template <int kMost, typename T, typename SumSlice>
void SumVectors(int64_t width, int64_t slice, int count, T* sums, const SumSlice& sum_slice) {
  if (width <= slice) return sum_slice(0, sums);
  double totals[kMost];
  AddSlices<kMost>(0, width, slice, count, sums, totals, sum_slice);
  std::copy_n(totals, count, sums);
}

}  // namespace

// The arrays are written before they are read, and clearing them would cost more than a small task.
template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
Panel<T>::Panel(int64_t width, bool reused)
    : loops_(ChoosePairwiseLoops<T>()), width_(width), reused_(reused) {}

template <typename T>
void Panel<T>::Add(const std::byte* data, DType dtype, const RowStats* stats) {
  sources_[count_] = {data, dtype, stats};
  scales_[count_++] = 1;
  presented_ = -1;
}

template <typename T>
Slices<T> Panel<T>::Slice(int64_t begin) {
  if (presented_ == begin) return {slices_, padded_count(), upcoming_};
  const int padded = PaddedLength(loops_, width_ - begin);
  const int64_t length = std::min<int64_t>(padded, width_ - begin);
  bool copied = false;
  for (int i = 0; i < count_; ++i) {
    const Source& source = sources_[i];
    if (!reused_ && source.dtype == kDTypeOf<T> && length == padded && scales_[i] == 1) {
      slices_[i] = reinterpret_cast<const T*>(source.data) + begin;
      continue;
    }
    T* copy = copies_ + i * padded;
    ReadAs(source.data, source.dtype, begin, length, copy);
    std::fill(copy + length, copy + padded, T{0});
    if (const double scale = scales_[i]; scale != 1) {
      for (int j = 0; j < length; ++j) copy[j] = static_cast<T>(copy[j] * scale);
    }
    slices_[i] = copy;
    copied = true;
  }
  std::fill(slices_ + count_, slices_ + padded_count(), slices_[count_ - 1]);
  upcoming_ = count_ > kTileRows && !copied ? sources_[kTileRows].data - sources_[0].data : 0;
  presented_ = begin;
  return {slices_, padded_count(), upcoming_};
}

template <typename T>
void Panel<T>::SumSquares(T* sums) {
  SumVectors<kPanelVectors>(width_, loops_.max_length, count_, sums, [&](int64_t begin, T* out) {
    const Slices<T> rows = Slice(begin);
    loops_.squares({rows.vectors, 1}, rows, PaddedLength(loops_, width_ - begin), out);
  });
}

template <typename T>
void Panel<T>::Measure() {
  if (std::all_of(sources_, sources_ + count_, [](const Source& s) { return s.stats; })) {
    for (int i = 0; i < count_; ++i) scaled_norms_[i] = sources_[i].stats->norm;
  } else {
    T sums[kPanelVectors];
    SumSquares(sums);
    for (int i = 0; i < count_; ++i) scaled_norms_[i] = std::sqrt(double{sums[i]});
  }
  if (!std::all_of(scaled_norms_, scaled_norms_ + count_, IsOrdinary<T>)) Rescale();
  for (int i = 0; i < count_; ++i) {
    const double norm = scaled_norms_[i];
    const double inverse = std::isinf(norm) ? kNan<double> : 1 / norm;
    inverse_norms_[i] = norm == 0 ? 0 : inverse;
  }
}

template <typename T>
void Panel<T>::Rescale() {
  constexpr int kLargestExponent = 1000;
  presented_ = -1;
  for (int i = 0; i < count_; ++i) {
    if (IsOrdinary<T>(scaled_norms_[i]) || std::isnan(scaled_norms_[i])) continue;
    const double largest = LargestMagnitude(sources_[i]);
    if (largest == 0 || std::isinf(largest)) continue;
    scales_[i] = std::ldexp(1.0, std::min(-std::ilogb(largest), kLargestExponent));
  }
  if (std::all_of(scales_, scales_ + count_, [](double scale) { return scale == 1; })) return;
  T sums[kPanelVectors];
  SumSquares(sums);
  for (int i = 0; i < count_; ++i) {
    if (scales_[i] == 1) continue;
    scaled_norms_[i] = std::sqrt(double{sums[i]});
    // Just inside the limit after all. With its stats the vector would not have been scaled.
    if (IsOrdinary<T>(norm(i))) {
      scaled_norms_[i] = norm(i);
      scales_[i] = 1;
      presented_ = -1;
    }
  }
}

template <typename T>
double Panel<T>::LargestMagnitude(const Source& source) {
  T largest = 0;
  for (int64_t begin = 0; begin < width_; begin += loops_.max_length) {
    const int64_t length = std::min<int64_t>(loops_.max_length, width_ - begin);
    ReadAs(source.data, source.dtype, begin, length, copies_);
    for (int j = 0; j < length; ++j) largest = std::max(largest, std::abs(copies_[j]));
  }
  return largest;
}

template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): as in Panel
Scorer<T>::Scorer(Metric metric, int64_t width)
    : metric_(metric),
      width_(width),
      queries_(width, /*reused=*/true),
      rows_(width, /*reused=*/false) {}

template <typename T>
void Scorer<T>::QueriesAdded() {
  if (metric_ == Metric::kCosine) queries_.Measure();
}

template <typename T>
void Scorer<T>::Score() {
  if (metric_ == Metric::kCosine) rows_.Measure();
  const PairwiseLoops<T>& loops = ChoosePairwiseLoops<T>();
  const auto sum = IsDistance(metric_) ? loops.squared_differences : loops.products;
  const int count = queries_.count() * rows_.padded_count();
  SumVectors<kPanelVectors * kPanelVectors>(
      width_, loops.max_length, count, scores_, [&](int64_t begin, T* out) {
        sum({queries_.Slice(begin).vectors, queries_.count()}, rows_.Slice(begin),
            PaddedLength(loops, width_ - begin), out);
      });

  if (metric_ == Metric::kEuclidean) {
    for (int i = 0; i < count; ++i) scores_[i] = std::sqrt(scores_[i]);
  } else if (metric_ == Metric::kCosine) {
    const double* of_rows = rows_.inverse_norms();
    for (int q = 0; q < queries_.count(); ++q) {
      const double of_query = queries_.inverse_norms()[q];
      T* scores = scores_ + q * rows_.padded_count();
      for (int r = 0, rows = rows_.count(); r < rows; ++r) {
        const auto cosine = static_cast<T>(scores[r] * (of_query * of_rows[r]));
        scores[r] = std::min(std::max(cosine, T{-1}), T{1});  // in this order NaN stays
      }
    }
  }
}

int64_t RowsPerTurn(int64_t queries, int64_t width) {
  constexpr int64_t kTermsPerTurn = 1 << 24;
  constexpr int64_t kCostOfReading = 16;  // a row from memory, in queries
  constexpr int64_t kCostOfPair = 32;     // in terms
  const int64_t rows = kTermsPerTurn / ((queries + kCostOfReading) * (width + kCostOfPair));
  return RoundUp(rows + 1, kPanelVectors);
}

template class Panel<float>;
template class Panel<double>;
template class Scorer<float>;
template class Scorer<double>;

}  // namespace vecreduce::kernels::cpu
