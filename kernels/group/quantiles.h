// Exact medians and quantiles of each column of each group, with the same bits on both backends.
// Launches do not grow with the tasks.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>

#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/rank.h"
#include "kernels/group/segments.h"

namespace vecreduce::kernels {

// Of a task's elements, and of its cells.
inline constexpr int64_t kMaxQuantileElements = int64_t{1} << 31;

// What a task needs at most, on either backend.
inline constexpr int64_t kQuantileScratchBytesPerElement = 32;

// With a cell or more, and without weights. Results are FLOAT32 if the summands' number is, and
// otherwise FLOAT64. A cell that is empty, or has a NaN that is not skipped, gives NaN.
struct QuantilesTask : Grouped {
  const double* fractions = nullptr;  // each from 0 to 1
  int64_t fraction_count = 0;
  void* quantiles = nullptr;  // [cells, fraction_count]
  void* medians = nullptr;    // [cells], or null

  VR_HOST_DEVICE int64_t elements() const { return segments.rows * summands.width; }
  VR_HOST_DEVICE int64_t answers_per_cell() const {
    return fraction_count + (medians != nullptr ? 1 : 0);
  }

  // Where a cell's elements begin, if those of all cells are laid end to end.
  VR_HOST_DEVICE int64_t FirstOf(int64_t group, int64_t column) const {
    const int64_t begin = segments.Begin(group);
    return begin * summands.width + column * (segments.Begin(group + 1) - begin);
  }

  // Writes one answer of a cell that has `size` elements, `nans` of them NaN. `key_at(i)` is the
  // i-th least of their RankKeys. It is called for one i, and then perhaps for the next.
  template <typename Number, typename KeyAt>
  VR_HOST_DEVICE void Answer(int64_t cell, int64_t answer, int64_t size, int64_t nans,
                             const KeyAt& key_at) const {
    using Real = std::conditional_t<std::is_same_v<Number, float>, float, double>;
    const bool median = answer == fraction_count;
    Real& result = median ? static_cast<Real*>(medians)[cell]
                          : static_cast<Real*>(quantiles)[cell * fraction_count + answer];
    const auto value_at = [&](int64_t rank) {
      return Parts(ScoreOfKey<Number>(key_at(nans + rank), /*smallest=*/true));
    };
    double value = std::numeric_limits<double>::quiet_NaN();
    if (nans < size && (nans == 0 || summands.skip_nan)) {
      const double place =
          static_cast<double>(size - nans - 1) * (median ? 0.5 : fractions[answer]);
      const auto rank = static_cast<int64_t>(place);
      const double share = place - static_cast<double>(rank);
      const Parts low = value_at(rank);
      const Parts high = share > 0 ? value_at(rank + 1) : low;
      value = Between(low.most, high.most, share);
      if constexpr (std::is_integral_v<Number>) value += Between(low.rest, high.rest, share);
    }
    result = std::isnan(value) ? std::numeric_limits<Real>::quiet_NaN() : static_cast<Real>(value);
  }

 private:
  // An element as the sum of two doubles, since one cannot hold every integer.
  struct Parts {
    double most;
    double rest = 0;

    VR_HOST_DEVICE explicit Parts(double element) : most(element) {}
    VR_HOST_DEVICE explicit Parts(int64_t element) {
      constexpr int64_t kHeld = int64_t{1} << 53;
      const int64_t last_bits = element > kHeld || element < -kHeld ? element % 2048 : 0;
      most = static_cast<double>(element - last_bits);
      rest = static_cast<double>(last_bits);
    }
  };

  // As NumPy interpolates, except that nothing overflows and an infinite end wins.
  static VR_HOST_DEVICE double Between(double low, double high, double share) {
    const double step = high - low;
    if (low == high) return low;
    if (share == 0.5 || !std::isfinite(step)) return low * (1 - share) + high * share;
    return share < 0.5 ? low + step * share : high - step * (1 - share);
  }
};

struct Quantiles {
  std::span<const QuantilesTask> tasks;
};

void Launch(const Quantiles& args, cpu::Context& context);
void Launch(const Quantiles& args, cuda::Context& context);

}  // namespace vecreduce::kernels
