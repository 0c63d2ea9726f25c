// The reductions, and what the rest of the server needs to know of each. To add one, give it a
// number and a row here, and a struct in operators.h.
#pragma once

#include <cstdint>

namespace vecreduce::kernels {

// A term is an element times its weight. An empty vector gives the identity, or NaN.
enum class Fold : uint8_t {
  // Numbered as Op is in reduction.proto.
  kSum = 1,
  kMean = 2,  // sum(w x) / sum(w)
  kMin = 3,
  kMax = 4,
  kProduct = 5,
  kCountNonzero = 6,
  kVariance = 7,  // sum(w (x - mean)^2) / (sum(w) - ddof)
  kStd = 8,
  kCount = 9,  // of the elements that are not skipped
  // The first NaN wins and ties go to the lowest index. An empty vector gives -1 and NaN, or 0.
  kArgMax = 10,
  kArgMin = 11,
  kMedian = 12,
  kQuantile = 13,

  // No Op asks for these.
  kNormL2 = 100,
  kNormL1,
  kNormMax,
};

// The tasks of one launch have folds of one kind.
enum class FoldKind : uint8_t {
  kReduction,  // writes `values`
  kRanking,    // also `indices`
  kNorm,       // also `normalized`, if that is set, which takes float input
  kOrder,      // no fold of segmented.h: see kernels/group/quantiles.h
};

// The dtype of `values`.
enum class Yields : uint8_t {
  kTerm,      // the accumulator's
  kFraction,  // the same, and integers are accumulated in FLOAT64
  kCount,     // INT64
};

// The CPU's tuned loops over float terms, when none is skipped. A fold needs none.
enum class Loop : uint8_t { kSum, kSumAbs, kSumSquares, kMin, kMax, kMaxAbs, kNone };

struct FoldTraits {
  Fold fold;
  FoldKind kind;
  Yields yields;
  Loop loop = Loop::kNone;
  bool takes_ddof = false;
};

inline constexpr FoldTraits kFoldTraits[] = {
    {Fold::kSum, FoldKind::kReduction, Yields::kTerm, Loop::kSum},
    {Fold::kMean, FoldKind::kReduction, Yields::kFraction, Loop::kSum},
    {Fold::kMin, FoldKind::kReduction, Yields::kTerm, Loop::kMin},
    {Fold::kMax, FoldKind::kReduction, Yields::kTerm, Loop::kMax},
    {Fold::kProduct, FoldKind::kReduction, Yields::kTerm},
    {Fold::kCountNonzero, FoldKind::kReduction, Yields::kCount},
    {Fold::kVariance, FoldKind::kReduction, Yields::kFraction, Loop::kNone, /*takes_ddof=*/true},
    {Fold::kStd, FoldKind::kReduction, Yields::kFraction, Loop::kNone, /*takes_ddof=*/true},
    {Fold::kCount, FoldKind::kReduction, Yields::kCount},
    {Fold::kMedian, FoldKind::kOrder, Yields::kFraction},
    {Fold::kQuantile, FoldKind::kOrder, Yields::kFraction},
    {Fold::kArgMax, FoldKind::kRanking, Yields::kTerm, Loop::kMax},
    {Fold::kArgMin, FoldKind::kRanking, Yields::kTerm, Loop::kMin},
    {Fold::kNormL2, FoldKind::kNorm, Yields::kTerm, Loop::kSumSquares},
    {Fold::kNormL1, FoldKind::kNorm, Yields::kTerm, Loop::kSumAbs},
    {Fold::kNormMax, FoldKind::kNorm, Yields::kTerm, Loop::kMaxAbs},
};

// Null for a number that is no fold's.
constexpr const FoldTraits* TraitsOf(Fold fold) {
  for (const FoldTraits& row : kFoldTraits) {
    if (row.fold == fold) return &row;
  }
  return nullptr;
}

}  // namespace vecreduce::kernels
