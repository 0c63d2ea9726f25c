// The one order in which results are ranked, so that any algorithm on any backend selects the
// same elements: NaN first, then the best score, then the lowest index. -0 ties with 0.
// Scores are float, double or int64_t.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/portable.h"

namespace vecreduce::kernels {

template <typename T>
using RankKeyOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <typename T>
inline constexpr RankKeyOf<T> kSignBitOf = RankKeyOf<T>{1} << (8 * sizeof(T) - 1);

// A LOWER key ranks earlier, and tied scores have equal keys. Among floats, only NaN has key 0
// and nothing has the highest key.
template <typename T>
VR_HOST_DEVICE RankKeyOf<T> RankKey(T score, bool smallest) {
  using Key = RankKeyOf<T>;
  Key ascending = std::bit_cast<Key>(score + T{0});  // -0 becomes 0
  if constexpr (std::is_floating_point_v<T>) {
    if (score != score) return 0;  // NOLINT(misc-redundant-expression): NaN
    ascending ^= (Key{0} - (ascending >> (8 * sizeof(T) - 1))) | kSignBitOf<T>;
  } else {
    ascending ^= kSignBitOf<T>;
  }
  return smallest ? ascending : ~ascending;
}

// The score behind a key: 0 for either zero, and the quiet NaN for any.
template <typename T>
VR_HOST_DEVICE T ScoreOfKey(RankKeyOf<T> key, bool smallest) {
  const RankKeyOf<T> ascending = smallest ? key : ~key;
  if constexpr (std::is_floating_point_v<T>) {
    if (key == 0) return std::numeric_limits<T>::quiet_NaN();
    if ((ascending & kSignBitOf<T>) == 0) return std::bit_cast<T>(~ascending);
  }
  return std::bit_cast<T>(ascending ^ kSignBitOf<T>);
}

template <typename T>
VR_HOST_DEVICE bool RanksBefore(T score, int64_t index, T other_score, int64_t other_index,
                                bool smallest) {
  const auto key = RankKey(score, smallest);
  const auto other_key = RankKey(other_score, smallest);
  return key != other_key ? key < other_key : index < other_index;
}

// The score that stands beside index -1.
template <typename T>
VR_HOST_DEVICE constexpr T PaddingScore() {
  return std::numeric_limits<T>::quiet_NaN();  // 0 for integers
}

}  // namespace vecreduce::kernels
