#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace vecreduce {

inline constexpr int kMaxRank = 8;

// Decoding refuses a shape whose nonzero dimensions multiply past this, so that sizes in bytes,
// and sums of a few of them, cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

using Shape = absl::InlinedVector<int64_t, 4>;

inline int64_t ElementsOf(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

// a * b of two counts, or kMaxElements if that is less.
inline int64_t CappedProduct(int64_t a, int64_t b) {
  return b != 0 && a > kMaxElements / b ? kMaxElements : a * b;
}

// "[2, 3]"
inline std::string ToString(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace vecreduce
