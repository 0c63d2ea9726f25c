// The statistics of a group that need its rows in no particular order, for both backends and for
// both ways of finding the rows: segments.h and table.h. All four give the same bits.
//
// A cell is one column of one group. A first pass over the rows gives each cell's sum, mean, count
// and extremes. Variances take a second pass, which sums the deviations from that mean.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/rank.h"
#include "kernels/group/exact_sum.h"

namespace vecreduce::kernels {

// A row-major matrix, [rows, width], and how its elements count.
struct Summands {
  // What elements are read as: kFloat32 for FLOAT32 and 16-bit floats, kInt64 for integers without
  // weights, and otherwise kFloat64.
  DType number = DType::kFloat32;
  const void* values = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t width = 1;
  const int64_t* take = nullptr;  // if set, row r is row take[r] of `values`

  const void* weights = nullptr;  // of type `number`: [rows, width], or [rows]
  bool weights_per_row = false;
  bool skip_nan = false;  // leave out elements whose product with their weight is NaN

  template <typename Number>
  VR_HOST_DEVICE Number WeightAt(int64_t row, int64_t column) const {
    if (weights == nullptr) return 1;
    return static_cast<const Number*>(weights)[weights_per_row ? row : row * width + column];
  }
};

// Calls `visit` with a value of the type that a Summands' `number` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
VR_HOST_DEVICE void VisitNumber(DType number, const Visitor& visit) {
  if (number == DType::kFloat32) return visit(float{});
  if (number == DType::kFloat64) return visit(double{});
  visit(int64_t{});
}

// Calls `visit` with a pointer to the values in their own type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Number, typename Visitor>
VR_HOST_DEVICE void VisitValues(const Summands& summands, const Visitor& visit) {
  VisitDType(summands.dtype, [&]<typename Stored>(Stored /*type*/) {
    constexpr bool kReadAsFloat = kIsHalf<Stored> || std::is_same_v<Stored, float>;
    if constexpr (std::is_same_v<Number, float> ? kReadAsFloat
                  : std::is_integral_v<Number>  ? std::is_integral_v<Stored>
                                                : !kReadAsFloat) {
      visit(static_cast<const Stored*>(summands.values));
    }
  });
}

// Sets a flag that many threads may set.
VR_HOST_DEVICE void Report(int32_t& fault) {
#ifdef __CUDA_ARCH__
  fault = 1;
#else
  std::atomic_ref(fault).store(1, std::memory_order_relaxed);
#endif
}

// It may be late to see another thread's report.
VR_HOST_DEVICE bool Reported(int32_t& fault) {
#ifdef __CUDA_ARCH__
  return fault != 0;
#else
  return std::atomic_ref(fault).load(std::memory_order_relaxed) != 0;
#endif
}

enum class Pass : uint8_t {
  kPlain,   // a first pass with no weights, skipping or extremes
  kFull,    // any first pass
  kSpread,  // the second
};

// Where a pass writes: each is null or has an element for each cell. Means, variances and standard
// deviations are FLOAT64 for integers.
struct Answers {
  // The first pass. There are no extremes with weights, and no `rows` with skip_nan.
  void* sum = nullptr;
  void* mean = nullptr;
  void* min = nullptr;
  void* max = nullptr;
  void* count = nullptr;    // INT64
  void* counts = nullptr;   // the same again, for a reply that has it twice
  int64_t* rows = nullptr;  // one for each group
  // The second pass, which is the one that has either of these.
  void* variance = nullptr;
  void* std = nullptr;
  int32_t ddof = 0;

  void* centers = nullptr;      // CenterBytes each, which the first pass writes for the second
  int32_t* overflow = nullptr;  // set to 1 if an integer sum does not fit INT64

  // If set, the pass is `tallies_pass`, and it writes each cell's Tally here in place of all that
  // comes from sums. See partial.h.
  void* tallies = nullptr;
  Pass tallies_pass = Pass::kPlain;
};

// What the deviations of a cell are measured from.
template <typename Real>
struct Center;

template <>
struct Center<float> {
  float mean;
  static constexpr double scale = 1;  // NOLINT(readability-identifier-naming): as in the other
};

template <>
struct Center<double> {
  double mean;
  double scale;  // a power of two that keeps the squares of deviations within range
};

constexpr int CenterBytes(DType number) {
  return number == DType::kFloat32 ? sizeof(Center<float>) : sizeof(Center<double>);
}

inline Pass FirstPass(const Summands& summands, bool extremes, bool centers) {
  const bool scales = centers && summands.number != DType::kFloat32;  // which come from extremes
  const bool plain = !extremes && !scales && summands.weights == nullptr && !summands.skip_nan;
  return plain ? Pass::kPlain : Pass::kFull;
}

inline Pass PassOf(const Summands& summands, const Answers& answers) {
  if (answers.tallies != nullptr) return answers.tallies_pass;
  if (answers.variance != nullptr || answers.std != nullptr) return Pass::kSpread;
  return FirstPass(summands, answers.min != nullptr || answers.max != nullptr,
                   answers.centers != nullptr);
}

// One cell's state in one pass. All bytes zero is the empty one.
template <typename NumberType, Pass kPassType>
struct Tally {
  using Number = NumberType;
  using Real = std::conditional_t<std::is_same_v<Number, float>, float, double>;
  using Summed = std::conditional_t<kPassType == Pass::kSpread, Real, Number>;
  static constexpr bool kWhole = std::is_integral_v<Summed>;  // such sums are always settled
  using Term = std::conditional_t<kWhole, int64_t, double>;
  using Key = RankKeyOf<Number>;
  static constexpr Pass kPass = kPassType;
  static constexpr bool kHasExtremes = kPass == Pass::kFull;

  // With x the element or its deviation, the sums are of w x, in the second pass also of w x x, and
  // last of w, which is left out without weights.
  static constexpr bool kMayWeigh = kPass != Pass::kPlain && !std::is_integral_v<Number>;
  static constexpr int kSums = (kPass == Pass::kSpread ? 2 : 1) + (kMayWeigh ? 1 : 0);
  static VR_HOST_DEVICE bool InUse(int sum, bool weighted) {
    return !kMayWeigh || weighted || sum < kSums - 1;
  }

  // Whether a weight can make a term too large or too small for a double.
  static constexpr bool kMayLeaveRange = kMayWeigh && std::is_same_v<Number, double>;
  using Exact = LongSum<kMayLeaveRange>;

  // What one element adds: nothing, if it is skipped.
  struct Entry {
    bool skipped;
    bool out_of_range;  // then the terms are 0, and only Rescale can give them
    Term terms[kSums];
    Key extremes[2];
  };

  Sum<Summed> sums[kSums];
  uint64_t count;   // in a plain pass, the caller sets it last
  Key extremes[2];  // the least and the greatest, as keys that only grow; NaN has the highest

  static VR_HOST_DEVICE Entry EntryOf(Number value, Number weight, Center<Real> center,
                                      bool skip_nan) {
    Entry entry = {false, false, {static_cast<Term>(value)}, {}};
    if constexpr (kMayWeigh) {
      entry.terms[0] *= weight;
      entry.terms[kSums - 1] = weight;
      entry.skipped = skip_nan && std::isnan(entry.terms[0]);
    }
    const auto x = Measured(value, center);
    if constexpr (kPass == Pass::kSpread) {
      entry.terms[0] = kMayWeigh ? weight * x : x;
      entry.terms[1] = entry.terms[0] * x;
    }
    if constexpr (kMayLeaveRange) {
      const bool normal = IsNormal(entry.terms[0]) & IsNormal(entry.terms[kSums - 2]);
      entry.out_of_range = !normal & IsOrdinary(x) & IsOrdinary(weight) & (weight != 1);
    }
    if constexpr (kHasExtremes) {
      const Key mask = entry.skipped || weight == 0 ? 0 : ~Key{0};
      entry.extremes[0] = ~RankKey(value, /*smallest=*/true) & mask;
      entry.extremes[1] = ~RankKey(value, /*smallest=*/false) & mask;
    }
    for (Term& term : entry.terms) term = entry.skipped | entry.out_of_range ? 0 : term;
    return entry;
  }

  // Gives the terms of an entry that is out of range, each to be multiplied by 2^its exponent.
  static VR_HOST_DEVICE void Rescale(Number value, Number weight, Center<Real> center,
                                     Term (&terms)[kSums], int (&exponents)[kSums]) {
    int of_x = 0;
    const double x = std::frexp(Measured(value, center), &of_x);
    terms[kSums - 1] = weight;
    double term = std::frexp(weight, &exponents[0]);
    for (int i = 0, exponent = exponents[0]; i < kSums - 1; ++i) {
      terms[i] = term *= x;
      exponents[i] = exponent += of_x;
    }
  }

  VR_HOST_DEVICE void Add(const Entry& entry, bool weighted) {
    for (int i = 0; i < kSums; ++i) {
      if (InUse(i, weighted)) sums[i].Add(entry.terms[i]);
    }
    if constexpr (kMayLeaveRange) sums[0].slack += entry.out_of_range ? kInfinity : 0;
    if constexpr (kPass != Pass::kPlain) count += entry.skipped ? 0 : 1;
    for (int i = 0; kHasExtremes && i < 2; ++i) Unshared::Raise(extremes[i], entry.extremes[i]);
  }

  template <typename Access = Unshared>
  VR_HOST_DEVICE void Merge(const Tally& other, bool weighted) {
    for (int i = 0; i < kSums; ++i) {
      if (InUse(i, weighted)) sums[i].template Merge<Access>(other.sums[i]);
    }
    if constexpr (kPass != Pass::kPlain) Access::Add(count, other.count);
    for (int i = 0; kHasExtremes && i < 2; ++i) Access::Raise(extremes[i], other.extremes[i]);
  }

  // Writes element `cell` of the answers and element `center` of the centers. If it returns false,
  // those that come from sums are unsettled, and Settle must write them from exact ones.
  VR_HOST_DEVICE bool Finish(const Answers& answers, int64_t cell, int64_t center,
                             bool weighted) const {
    if constexpr (kPass != Pass::kSpread) {
      Write(answers.count, cell, count);
      Write(answers.counts, cell, count);
    }
    if constexpr (kHasExtremes) WriteExtremes(answers, cell, center);
    if (answers.tallies != nullptr) {
      static_cast<Tally*>(answers.tallies)[cell] = *this;
      return true;
    }
    if constexpr (kWhole) {
      Write(answers.sum, cell, sums[0].low);
      if (answers.sum != nullptr && !sums[0].fits_int64()) Report(*answers.overflow);
    }
    Bounds bounds[kSums];
    for (int i = 0; i < kSums; ++i) bounds[i] = sums[i].bounds();
    return Settle(bounds, count, answers, cell, center, weighted);
  }

  static VR_HOST_DEVICE bool Settle(const Bounds (&sums)[kSums], uint64_t count,
                                    const Answers& answers, int64_t cell, int64_t center,
                                    bool weighted) {
    const auto elements = static_cast<double>(count);
    const Bounds weight = kMayWeigh && weighted ? sums[kSums - 1] : Bounds{elements, elements};
    bool settled = weight.known && sums[0].known;
    const auto write = [&](void* to, int64_t at, double low, double high) {
      const Real answer = Rounded(low);
      Write(to, at, answer);
      using Bits = RankKeyOf<Real>;
      settled &= std::bit_cast<Bits>(answer) == std::bit_cast<Bits>(Rounded(high));
    };
    auto* const centers = static_cast<Center<Real>*>(answers.centers);
    if constexpr (kPass == Pass::kSpread) {
      const Bounds variance = Variance(sums[0], sums[1], weight, answers.ddof);
      settled &= variance.known && sums[1].known;
      const double unit = 1 / centers[center].scale;
      if (answers.variance != nullptr) {
        write(answers.variance, cell, variance.low * unit * unit, variance.high * unit * unit);
      }
      if (answers.std != nullptr) {
        write(answers.std, cell, std::sqrt(variance.low) * unit, std::sqrt(variance.high) * unit);
      }
    } else {
      if (!kWhole && answers.sum != nullptr) {
        write(answers.sum, cell, Scaled(sums[0].low, sums[0].exponent),
              Scaled(sums[0].high, sums[0].exponent));
      }
      if (answers.mean == nullptr && centers == nullptr) return settled || answers.sum == nullptr;
      const Bounds mean = Quotient(sums[0], weight);
      settled &= mean.known;
      write(answers.mean, cell, mean.low, mean.high);
      if (centers != nullptr) centers[center].mean = Rounded(mean.low);
    }
    return settled;
  }

 private:
  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  // Without branches, so that the CPU's loops can be vectorized.
  static VR_HOST_DEVICE bool IsOrdinary(double x) { return (x != 0) & (std::abs(x) < kInfinity); }
  static VR_HOST_DEVICE bool IsNormal(double x) {
    return (std::abs(x) >= 0x1p-1022) & (std::abs(x) < kInfinity);
  }

  template <typename T>
  static VR_HOST_DEVICE void Write(void* to, int64_t at, T value) {
    if (to != nullptr) static_cast<T*>(to)[at] = value;
  }

  static VR_HOST_DEVICE Real Rounded(double value) {
    return std::isnan(value) ? std::numeric_limits<Real>::quiet_NaN() : static_cast<Real>(value);
  }

  // The element, or in the second pass its deviation.
  static VR_HOST_DEVICE Term Measured(Number value, [[maybe_unused]] Center<Real> center) {
    if constexpr (kPass != Pass::kSpread) {
      return value;
    } else if constexpr (std::is_integral_v<Number>) {
      // What the conversion of a large integer loses may be most of its deviation.
      const auto rounded = static_cast<double>(value);
      const auto lower = static_cast<int32_t>(value & 0x7ff);
      return (rounded - center.mean) + ((static_cast<double>(value - lower) - rounded) + lower);
    } else {
      return value * center.scale - center.mean * center.scale;
    }
  }

  VR_HOST_DEVICE void WriteExtremes(const Answers& answers, int64_t cell, int64_t center) const {
    Number least = ScoreOfKey<Number>(~extremes[0], /*smallest=*/true);
    Number greatest = ScoreOfKey<Number>(~extremes[1], /*smallest=*/false);
    if constexpr (!std::is_integral_v<Number>) {
      if (extremes[0] == 0) greatest = -(least = std::numeric_limits<Number>::infinity());
    }
    Write(answers.min, cell, least);
    Write(answers.max, cell, greatest);
    if constexpr (std::is_same_v<Real, double>) {
      if (answers.centers == nullptr) return;
      const double peak = std::fmax(-static_cast<double>(least), static_cast<double>(greatest));
      static_cast<Center<double>*>(answers.centers)[center].scale =
          peak > 0x1p300 ? 0x1p-600 : (peak > 0 && peak < 0x1p-300 ? 0x1p600 : 1);
    }
  }

  // NaN if the divisor is not positive. Rounding never reverses an order, so the quotients of the
  // bounds are bounds of the quotient.
  static VR_HOST_DEVICE Bounds Quotient(const Bounds& a, const Bounds& b) {
    if (!(b.low > 0)) return {kNan, kNan, 0, !(b.high > 0)};
    const int exponent = a.exponent - b.exponent;
    const double low = ScaledQuotient(a.low, a.low < 0 ? b.low : b.high, exponent);
    if (a.exact() && b.exact()) return {low, low};
    return {low, ScaledQuotient(a.high, a.high < 0 ? b.high : b.low, exponent)};
  }

  // The sum of the deviations is what the rounding of the mean left, and corrects for it.
  static VR_HOST_DEVICE Bounds Variance(const Bounds& deviations, const Bounds& squares,
                                        const Bounds& weight, int ddof) {
    const bool either_sign = deviations.low < 0 && deviations.high > 0;
    const double low = std::abs(deviations.low);
    const double high = std::abs(deviations.high);
    const Bounds drift = {either_sign ? 0 : (low < high ? low : high), low < high ? high : low,
                          deviations.exponent};
    const Bounds shift = Quotient(drift, weight);
    const auto corrected = [&](double sum, double a, double b) {
      const double rest = sum - ScaledProduct(a, b, deviations.exponent - squares.exponent);
      return rest < 0 ? 0 : rest;
    };
    const double freedom = Scaled(ddof, -weight.exponent);
    Bounds variance = Quotient({corrected(squares.low, drift.high, shift.high),
                                corrected(squares.high, drift.low, shift.low), squares.exponent},
                               {weight.low - freedom, weight.high - freedom, weight.exponent});
    variance.known &= shift.known;
    return variance;
  }
};

// Calls `visit` with the empty Tally of a pass.
template <typename Visitor>
void VisitTally(DType number, Pass pass, const Visitor& visit) {
  VisitNumber(number, [&]<typename Number>(Number /*type*/) {
    if (pass == Pass::kPlain) return visit(Tally<Number, Pass::kPlain>{});
    if (pass == Pass::kFull) return visit(Tally<Number, Pass::kFull>{});
    visit(Tally<Number, Pass::kSpread>{});
  });
}

}  // namespace vecreduce::kernels
