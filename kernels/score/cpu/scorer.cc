#include "kernels/score/cpu/scorer.h"

#include <algorithm>
#include <cmath>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

template <typename T>
void ReadExactly(VectorRef vector, int64_t begin, int64_t count, T* out) {
  if (IsFloat(vector.dtype)) return ReadAs(vector.data, vector.dtype, begin, count, out);
  VisitDType(vector.dtype, [&]<typename Element>(Element) {
    const Element* in = reinterpret_cast<const Element*>(vector.data) + begin;
    for (int64_t i = 0; i < count; ++i) out[i] = ExactOrNan<T>(in[i]);
  });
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

template <typename T>
Slices<T> Panel<T>::Slice(int64_t begin) {
  if (presented_ == begin) return {slices_, padded_count(), upcoming_};
  const int padded = PaddedLength(loops_, width_ - begin);
  const int64_t length = std::min<int64_t>(padded, width_ - begin);
  constexpr int kAhead = 4;
  bool copied = false;
  for (int i = 0; i < count_; ++i) {
    const VectorRef source = vector(i);
    if (!reused_ && source.dtype == kDTypeOf<T> && length == padded) {
      slices_[i] = reinterpret_cast<const T*>(source.data) + begin;
      continue;
    }
    // Listed rows lie anywhere, so the processor cannot guess which comes next.
    if (i + kAhead < count_) {
      const std::byte* next = vector(i + kAhead).data + begin * SizeOf(source.dtype);
      for (int64_t at = 0; at < length * SizeOf(source.dtype); at += kCacheLineBytes)
        __builtin_prefetch(next + at);
    }
    T* copy = copies_ + i * padded;
    ReadExactly(source, begin, length, copy);
    std::fill(copy + length, copy + padded, T{0});
    slices_[i] = copy;
    copied = true;
  }
  std::fill(slices_ + count_, slices_ + padded_count(), slices_[count_ - 1]);
  upcoming_ = count_ > kTileRows && !copied ? vector(kTileRows).data - vector(0).data : 0;
  presented_ = begin;
  return {slices_, padded_count(), upcoming_};
}

template <typename T>
void Panel<T>::Measure() {
  if (std::all_of(sources_, sources_ + count_, [](const Source& s) { return s.stats; })) {
    for (int i = 0; i < count_; ++i) norms_[i] = sources_[i].stats->norm;
  } else {
    T sums[kPanelVectors];
    SumVectors<kPanelVectors>(width_, loops_.max_length, count_, sums, [&](int64_t begin, T* out) {
      const Slices<T> rows = Slice(begin);
      loops_.squares({rows.vectors, 1}, rows, PaddedLength(loops_, width_ - begin), out);
    });
    for (int i = 0; i < count_; ++i) norms_[i] = std::sqrt(double{sums[i]});
  }
  for (int i = 0; i < count_; ++i) inverse_norms_[i] = InverseNorm<T>(norms_[i]);
}

template <typename T>
void Scorer<T>::Score() {
  if (TraitsOf(metric_).needs_norms) rows_.Measure();
  const PairwiseLoops<T>& loops = std::get<PairwiseLoops<T>>(ChoosePairwiseLoops());
  const auto sum = loops.terms_of(metric_);
  const int count = queries_.count() * rows_.padded_count();
  SumVectors<kPanelVectors * kPanelVectors>(
      width_, loops.max_length, count, scores_, [&](int64_t begin, T* out) {
        sum({queries_.Slice(begin).vectors, queries_.count()}, rows_.Slice(begin),
            PaddedLength(loops, width_ - begin), out);
      });
  for (int query = 0; query < queries_.count(); ++query) Finish(query);
}

template <typename T>
void Scorer<T>::Finish(int query) {
  T* sums = scores_ + query * rows_.padded_count();
  const int count = rows_.count();
  VisitMetric(metric_, [&]<typename M>(M) {
    constexpr bool kNeedsNorms = M::Traits().needs_norms;
    const double of_query = kNeedsNorms ? queries_.inverse_norms()[query] : 1;
    const double* of_rows = rows_.inverse_norms();
    const auto tried = [&](int r) {
      return FirstTry<T>(M::Traits().metric, sums[r], kNeedsNorms ? of_query * of_rows[r] : 1);
    };

    // The usual way is two loops without branches.
    int doubts = 0;
    for (int r = 0; r < count; ++r) doubts += tried(r).in_doubt ? 1 : 0;
    if (doubts == 0) {
      for (int r = 0; r < count; ++r) sums[r] = tried(r).score;
      return;
    }
    for (int r = 0; r < count; ++r) {
      const bool again = tried(r).in_doubt && (queries_.HasExtremes(query) || rows_.HasExtremes(r));
      sums[r] = again ? ScoreWidely<T>(metric_, queries_.vector(query), rows_.vector(r), width_)
                      : tried(r).score;
    }
  });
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
