// Tasks for kernels/core/for_each.h, which put the vectors of a SegmentedTask through
// kernels/select. With `offsets` its `inner` is 1; without, its segments are all whole.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/reduce/ranking.h"
#include "kernels/reduce/run.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels {

struct Terms {
  static constexpr int kRowBits = 40;

  SegmentedTask from;
  DType accumulator;

  VR_HOST_DEVICE int64_t length() const {
    return from.offsets != nullptr ? from.rows : from.length;
  }

  template <typename Acc>
  VR_HOST_DEVICE reduce::Element<Acc> At(int64_t row, int64_t position, int64_t column) const {
    using Weights = SegmentedTask::Weights;
    int64_t at = row * from.inner + column;
    auto element = VisitDType(from.dtype, [&]<typename T>(T) {
      return reduce::Element<Acc>::Of(0, static_cast<const T*>(from.input)[at]);
    });
    if (from.weights_layout == Weights::kPerRow) at = row;
    if (from.weights_layout == Weights::kPerPosition) at = position;
    if (from.weights != nullptr) element.weight = static_cast<const Acc*>(from.weights)[at];
    return element;
  }
};

// Writes the terms in the accumulator's dtype, one vector after another in the order of the
// results.
//
// With `ids`, for floats, it writes their ranks instead, so that the best is the smallest: the
// upper 64 bits as INT64 terms, and the others in the id, above the row's number.
struct WriteTermsTask : Terms {
  static constexpr int kRowsPerItem = 8;  // so that strided writes still fill memory sectors

  void* terms;
  int64_t* ids = nullptr;

  int64_t items() const {
    if (from.rows == 0) return 0;
    return from.rows / length() * CeilDiv(length(), kRowsPerItem) * from.inner;
  }

  VR_HOST_DEVICE void Do(int64_t item) const {
    if (accumulator == DType::kFloat32) return Write<float>(item);
    if (accumulator == DType::kFloat64) return Write<double>(item);
    Write<int64_t>(item);
  }

  template <typename Acc>
  VR_HOST_DEVICE void Write(int64_t item) const {
    const int64_t items_per_vector = CeilDiv(length(), kRowsPerItem);
    const int64_t column = item % from.inner;
    const int64_t segment = item / from.inner / items_per_vector;
    const int64_t begin = item / from.inner % items_per_vector * kRowsPerItem;
    const int64_t end = std::min(begin + kRowsPerItem, length());
    for (int64_t position = begin; position < end; ++position) {
      const int64_t row = segment * length() + position;
      const int64_t to = (segment * from.inner + column) * length() + position;
      const reduce::Element<Acc> element = At<Acc>(row, position, column);
      if (ids == nullptr) {
        static_cast<Acc*>(terms)[to] = element.Term(from);
      } else if constexpr (reduce::kIsFloat<Acc>) {
        constexpr int kLowBits = reduce::kRankBits - 64;
        const bool nan = element.TermIsNan();
        const __int128_t rank = nan ? -(__int128_t{1} << (reduce::kRankBits - 1))
                                    : RankOf(element) * (from.fold == Fold::kArgMin ? 1 : -1);
        const auto low = static_cast<int64_t>(rank & ((1 << kLowBits) - 1));
        static_cast<int64_t*>(terms)[to] = static_cast<int64_t>(rank >> kLowBits);
        ids[to] = nan && from.skip_nan ? -1 : low << kRowBits | row;
      }
    }
  }
};

// Turns the `k` ids that were selected into each vector's `indices` into positions, and writes
// their terms to `values`.
struct ReadTermsTask : Terms {
  int64_t k;

  int64_t items() const { return from.segments * from.inner * k; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    accumulator == DType::kFloat32 ? Read<float>(item) : Read<double>(item);
  }

  template <typename Acc>
  VR_HOST_DEVICE void Read(int64_t item) const {
    Acc term = std::numeric_limits<Acc>::quiet_NaN();
    if (int64_t& index = from.indices[item]; index >= 0) {
      const int64_t row = index & ((int64_t{1} << kRowBits) - 1);
      const int64_t segment = item / k / from.inner;
      index = row - (from.offsets != nullptr ? from.offsets[segment] : segment * from.length);
      const reduce::Element<Acc> element = At<Acc>(row, index, item / k % from.inner);
      if (!element.TermIsNan()) term = element.Term(from);
    }
    static_cast<Acc*>(from.values)[item] = term;
  }
};

}  // namespace vecreduce::kernels
