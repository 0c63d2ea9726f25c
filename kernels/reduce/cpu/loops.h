// The inner loops of the segmented walk, compiled for each instruction set, and the order in which
// they combine a vector's terms.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace vecreduce::kernels::cpu {

// The order. Editing these changes the last bits of answers.
//
// A vector is cut, from its start, into pieces, and a piece into leaves. Term i of a leaf goes to
// lane i % kLanes. The upper half of the lanes is merged into the lower until one is left. Leaves
// are merged one after another in Wide<T>, and pieces pairwise.
inline constexpr int kLanes = 16;
inline constexpr int kLeafTerms = 256;
inline constexpr int kPieceTerms = 8192;

template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

// Min and max propagate NaN.
enum class Op : uint8_t { kSum, kSumAbs, kSumSquares, kProduct, kMin, kMax, kMaxAbs };
inline constexpr int kOps = 7;

// The operator that joins two partial results of `op`.
constexpr Op MergeOf(Op op) {
  if (op == Op::kSumAbs || op == Op::kSumSquares) return Op::kSum;
  return op == Op::kMaxAbs ? Op::kMax : op;
}

template <typename T>
constexpr T IdentityOf(Op op) {
  using Limits = std::numeric_limits<T>;
  if (op == Op::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  if (op == Op::kMax) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  return op == Op::kProduct ? 1 : 0;
}

template <typename T>
constexpr bool IsNan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression): also takes integers
}

// Whether `later` takes the place of `earlier` as the minimum or maximum.
template <typename T>
constexpr bool Beats(Op op, T later, T earlier) {
  const bool no_better = op == Op::kMin ? later >= earlier : later <= earlier;
  return !no_better & !IsNan(earlier);  // without a branch
}

// Joins two partial results of `op`. Integers wrap.
template <typename T>
constexpr T Merge(Op op, T earlier, T later) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto a = static_cast<Wrapping>(earlier);
  const auto b = static_cast<Wrapping>(later);
  if (MergeOf(op) == Op::kSum) return static_cast<T>(a + b);
  if (op == Op::kProduct) return static_cast<T>(a * b);
  if (IsNan(later)) return later;
  return op == Op::kMin ? std::min(earlier, later) : std::max(earlier, later);
}

// Vectors of up to a piece that lie end to end, or with `gap` elements between them. The kLanes
// elements after the last must be readable, and do not count.
template <typename T>
struct Rows {
  const T* terms;
  const int32_t* bounds;  // [count + 1]: 0 and the running total of the lengths
  int count;
  int longest;  // no vector is longer
  int64_t gap = 0;

  const T* start(int v) const { return terms + bounds[v] + v * gap; }
  int length(int v) const { return bounds[v + 1] - bounds[v]; }
  bool all_longest() const { return bounds[count] == count * longest; }
  bool has_lone_terms() const { return longest == 1 && gap == 0 && all_longest(); }
};

template <typename T>
struct SegmentedLoops {
  struct ForOp {
    // For kMin and kMax, `positions` may be set: where each result first occurs, or -1.
    void (*fold_rows)(Rows<T> rows, Wide<T>* results, Wide<T>* positions);
  };

  const ForOp& operator[](Op op) const { return ops[static_cast<int>(op)]; }

  std::array<ForOp, kOps> ops;
  // Writes each vector over its divisor, laid out like the terms, which have no gap. Null for
  // integers.
  void (*divide_rows)(Rows<T> rows, const T* divisors, T* out);
  // The same with a divisor for each term.
  void (*divide_each)(const T* terms, const T* divisors, int count, T* out);
};

// The loops for this processor. T is float, double or int64_t.
template <typename T>
const SegmentedLoops<T>& ChooseSegmentedLoops();

}  // namespace vecreduce::kernels::cpu
