// Agglomerative clustering on a square matrix of distances.
//
// A cluster lives in the slot, a row and a column, of its first member. Merging two rewrites one
// row and no column: a column is a cache miss for every element, and most of those would be
// overwritten before anyone read them. Instead, the distance between two clusters is found in the
// row of the younger, and the older copies it when its own row is next read.
//
// The merges depend on the distances and the backend alone. The work is quadratic on any data.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels {

// Numbered as in reduction.proto.
enum class Linkage : uint8_t {
  kAverage = 1,
  kSingle = 2,
  kComplete = 3,
  kWard = 4,
  kWardOfSquares,  // the same tree, faster, from squared Euclidean distances
};

// A task for kernels/core/for_each.h: finds how large the elements are, a stretch at a time.
struct MeasureElementsTask {
  static constexpr int64_t kStretch = 1024;

  struct Sizes {
    double least = std::numeric_limits<double>::infinity();  // of those that are not zero
    double most = 0;                                         // or the first that is not finite
    int64_t place_of_most = 0;

    VR_HOST_DEVICE void Add(const Sizes& later) {
      if (later.least != 0 && later.least < least) least = later.least;
      if (!std::isfinite(most) || later.most <= most) return;
      most = later.most;
      place_of_most = later.place_of_most;
    }
  };

  Rows rows;
  Sizes* sizes;  // [items()]

  int64_t items() const { return CeilDiv(rows.count * rows.width, kStretch); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t end = std::min((item + 1) * kStretch, rows.count * rows.width);
    Sizes found;
    VisitDType(rows.dtype, [&]<typename Element>(Element) {
      for (int64_t i = item * kStretch; i < end; ++i) {
        const double size = Abs(Cast<double>(reinterpret_cast<const Element*>(rows.data)[i]));
        found.Add({size, size, i});
      }
    });
    sizes[item] = found;
  }
};

// Time is counted in merges. T is float or double.
template <typename T>
struct Forest {
  static constexpr int kAlignment = 32;  // of rows, in elements
  static constexpr int32_t kGone = -1;
  static constexpr T kFar = std::numeric_limits<T>::infinity();

  // What was found when a cluster's row was last read.
  struct Reading {
    int32_t time;     // the row is right for clusters born by then
    int32_t nearest;  // or kGone if it has not been looked for
    T distance;
  };

  // The cluster in slot `gone` joins the one in the lower slot `kept`.
  struct Merge {
    int32_t kept;
    int32_t gone;
    T distance;
    T kept_size;
    T gone_size;
  };

  struct Progress {
    int32_t merges;
    int32_t chain_length;
    // For backends that also merge in rounds.
    int32_t pairs;
    int32_t rounds_stalled;
  };

  Linkage linkage;
  int32_t count;   // of leaves
  int32_t stride;  // `count`, rounded up to kAlignment

  T* distances;        // [count + 1, stride]; the last row is only room to read past the end
  int32_t* born;       // [stride]: a time, or kGone
  T* sizes;            // [stride]
  Reading* readings;   // [count]
  int32_t* chain;      // [count]
  Merge* merges;       // [count - 1], each after those that made its two clusters
  Progress* progress;  // starts as zeros

  VR_HOST_DEVICE T* row(int64_t slot) const { return distances + slot * stride; }

  // Notes that merge number `index` has happened, but for the merged cluster's reading.
  VR_HOST_DEVICE void Record(int32_t index, const Merge& merge) const {
    born[merge.kept] = index + 1;
    born[merge.gone] = kGone;
    sizes[merge.kept] = merge.kept_size + merge.gone_size;
  }
};

// The Lance-Williams formula: how far a merged cluster is from another of `size` members. It is
// never nearer than both its parts were, not even by a rounding. The algorithms rest on that.
template <typename T>
VR_HOST_DEVICE T Linked(Linkage linkage, const typename Forest<T>::Merge& merge, T from_kept,
                        T from_gone, T size) {
  const T least = from_kept < from_gone ? from_kept : from_gone;
  const T most = from_kept < from_gone ? from_gone : from_kept;
  if (linkage == Linkage::kSingle) return least;
  if (linkage == Linkage::kComplete) return most;
  // The others are written as a step from the larger part's distance, so that a cluster which grows
  // by one member at a time gains few roundings each time.
  const bool kept_larger = merge.kept_size >= merge.gone_size;
  const T major = kept_larger ? from_kept : from_gone;
  const T minor = kept_larger ? from_gone : from_kept;
  const T minor_size = kept_larger ? merge.gone_size : merge.kept_size;
  const T merged_size = merge.kept_size + merge.gone_size;
  const auto ward = [&](T major_square, T minor_square, T merge_square) {
    return major_square +
           ((minor_square - major_square) * minor_size + (minor_square - merge_square) * size) /
               (merged_size + size);
  };
  // In units of `most`, no square overflows, and one that underflows does not matter.
  const auto square = [&](T distance) { return (distance / most) * (distance / most); };
  const T linked = linkage == Linkage::kAverage
                       ? major + (minor - major) * (minor_size / merged_size)
                   : linkage == Linkage::kWardOfSquares
                       ? ward(major, minor, merge.distance)
                       : most * Sqrt(ward(square(major), square(minor), square(merge.distance)));
  return linked > least ? linked : least;
}

// A task for kernels/core/for_each.h: takes `rows` into the forest, once they hold their scores
// from column rows.begin on. It makes distances of them, and copies those across the diagonal. Each
// range begins at a multiple of kAlignment, and every row must be taken before merging.
template <typename T>
struct PlantRowsTask {
  static constexpr int kBand = 16;  // an item is one column of this many rows

  Forest<T> forest;
  Interval rows;
  // Null if the scores are distances. For cosines, each row's with itself: 0 marks a zero row, and
  // two of those are at distance 0 like any other copies.
  const T* own_cosines;

  VR_HOST_DEVICE T DistanceAt(int64_t row, int64_t column) const {
    const T score = forest.row(row)[column];
    if (own_cosines == nullptr) return score;
    return own_cosines[column] == 0 && own_cosines[row] == 0 ? 0 : 1 - score;
  }

  VR_HOST_DEVICE int64_t columns() const { return forest.stride - rows.begin; }
  int64_t items() const { return CeilDiv(rows.size(), kBand) * columns(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const Interval band = rows.Part(item / columns(), kBand);
    const int64_t column = rows.begin + item % columns();
    if (column < band.begin) return;
    const bool leaf = column < forest.count;
    if (band.begin == 0) {
      forest.born[column] = leaf ? 0 : Forest<T>::kGone;
      forest.sizes[column] = 1;
      if (leaf) forest.readings[column] = {0, Forest<T>::kGone, Forest<T>::kFar};
    }
    struct alignas(16) Band {
      T distances[kBand];
    } own;
    for (int i = 0; i < kBand; ++i) {
      own.distances[i] = Forest<T>::kFar;
      if (!leaf || i >= band.size() || column == band.begin + i) continue;
      own.distances[i] = DistanceAt(band.begin + i, column);
    }
    for (int i = 0; i < kBand; ++i) {
      if (i < band.size()) forest.row(band.begin + i)[column] = own.distances[i];
    }
    if (leaf && column >= band.end) *reinterpret_cast<Band*>(forest.row(column) + band.begin) = own;
  }
};

// Makes some milliseconds' worth of merges. Repeat it until progress->merges is count - 1.
template <typename T>
struct MergeSome {
  Forest<T> forest;
};

template <typename T>
void Launch(const MergeSome<T>& args, cpu::Context& context);
template <typename T>
void Launch(const MergeSome<T>& args, cuda::Context& context);

}  // namespace vecreduce::kernels
