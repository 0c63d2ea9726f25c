// What both backends of select.h share: elements as sortable entries, and the cut of long vectors
// into parts. The order is total, so where the cuts fall never shows in a result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/portable.h"
#include "kernels/core/rank.h"
#include "kernels/core/work_list.h"
#include "kernels/select/select.h"

namespace vecreduce::kernels::select {

// An element. Lower entries rank earlier.
struct alignas(16) Entry {
  uint64_t key;
  // Twice the index, plus 1 for a -0, whose sign the key has lost.
  uint64_t tie;

  template <typename T>
  static VR_HOST_DEVICE Entry Of(T score, int64_t index, bool smallest) {
    const bool negative_zero =
        std::is_floating_point_v<T> && std::bit_cast<RankKeyOf<T>>(score) == kSignBitOf<T>;
    return {RankKey(score, smallest), 2 * static_cast<uint64_t>(index) + (negative_zero ? 1 : 0)};
  }

  // Ranks after every element.
  static VR_HOST_DEVICE Entry None() { return {~uint64_t{0}, ~uint64_t{0}}; }
  VR_HOST_DEVICE bool is_none() const { return tie == ~uint64_t{0}; }

  friend VR_HOST_DEVICE bool operator<(const Entry& a, const Entry& b) {
    return a.key < b.key || (a.key == b.key && a.tie < b.tie);
  }
};

// Elements `begin` up to `end` of the input, out of a vector that spans `vector_begin` up to
// `vector_end`.
struct Part {
  int64_t vector = -1;
  int64_t vector_begin = 0;
  int64_t vector_end = 0;
  int64_t begin = 0;
  int64_t end = 0;

  VR_HOST_DEVICE bool exists() const { return vector >= 0; }
  VR_HOST_DEVICE bool whole() const { return begin == vector_begin && end == vector_end; }
};

inline int64_t LongestOf(const SelectTask& task) {
  if (task.offsets == nullptr) return task.length;
  return task.length > 0 ? std::min(task.length, task.elements) : task.elements;
}

// The elements in a part: few enough to make `parts` of them, and enough that merging a vector's
// parts takes no longer than scanning one.
inline int64_t PartLength(int64_t elements, int64_t longest, int64_t kept, int64_t parts) {
  constexpr int64_t kShortestPart = 4096;
  const double balanced = std::sqrt(static_cast<double>(longest) * static_cast<double>(kept));
  return RoundUp(std::max({int64_t{1}, elements / parts, static_cast<int64_t>(balanced)}),
                 kShortestPart);
}

// A task cut into items of work without reading its offsets, which lie on the device.
//
// Each vector's first part is an item. So is each window of `part` elements of the input, because
// at most one later part of any vector begins in it: of the vector that holds its first element.
struct CutTask : SelectTask {
  int64_t longest;
  int64_t kept;  // k, or `longest` if that is less; at least 1
  int64_t part = 0;
  int64_t windows = 0;  // 0 if no vector is longer than a part
  // [2, windows, kept]: the best of later parts, by window, then of long vectors' first parts, by
  // the window of their second.
  void* partials = nullptr;

  explicit CutTask(const SelectTask& task)
      : SelectTask(task), longest(LongestOf(task)), kept(std::clamp<int64_t>(longest, 1, task.k)) {
    if (output_stride == 0) output_stride = k;
  }

  void CutInto(int64_t part_length) {
    part = part_length;
    windows = longest > part ? CeilDiv(elements, part) : 0;
  }

  VR_HOST_DEVICE int64_t items() const { return windows + vectors; }

  VR_HOST_DEVICE Part Vector(int64_t vector) const {
    if (offsets != nullptr) {
      return {vector, offsets[vector], offsets[vector + 1], offsets[vector], offsets[vector + 1]};
    }
    const int64_t begin = vector * length;
    const int64_t end =
        begin + (counts != nullptr && counts[vector] < length ? counts[vector] : length);
    return {vector, begin, end, begin, end};
  }

  VR_HOST_DEVICE Part PartOf(int64_t item) const {
    Part found = item < windows ? LaterPart(item) : Vector(item - windows);
    found.end = std::min(found.end, found.begin + part);
    return found;
  }

  // The whole vector whose second part begins in `window`, if there is one.
  VR_HOST_DEVICE Part LongVector(int64_t window) const {
    const Part later = LaterPart(window);
    return later.exists() && later.begin == later.vector_begin + part ? Vector(later.vector)
                                                                      : Part{};
  }

  VR_HOST_DEVICE int64_t PartsIn(const Part& of) const {
    return CeilDiv(of.vector_end - of.vector_begin, part);
  }

  // Where the best of a long vector's part are kept. Those of its later parts are adjacent.
  template <typename Kept = Entry>
  VR_HOST_DEVICE Kept* PartialsOf(const Part& of, int64_t number) const {
    const int64_t window = of.vector_begin / part + (number == 0 ? windows + 1 : number);
    return static_cast<Kept*>(partials) + window * kept;
  }

  template <typename Kept = Entry>
  VR_HOST_DEVICE Kept* PartialsOf(const Part& of) const {
    return PartialsOf<Kept>(of, (of.begin - of.vector_begin) / part);
  }

  // Element `at` of the input, whose value is `score`.
  template <typename T>
  VR_HOST_DEVICE Entry EntryOf(T score, int64_t at, const Part& in) const {
    const int64_t index = ids != nullptr ? ids[at] : at - in.vector_begin + index_base;
    const bool skipped = skip_nan && score != score;  // NOLINT(misc-redundant-expression): NaN
    return skipped || index < 0 ? Entry::None() : Entry::Of(score, index, smallest);
  }

  template <typename T>
  VR_HOST_DEVICE void Write(int64_t vector, int64_t rank, const Entry& entry) const {
    const bool none = entry.is_none();
    if (none && output_starts != nullptr) return;
    const int64_t at = (output_starts ? output_starts[vector] : vector * output_stride) + rank;
    const T score = ScoreOfKey<T>(static_cast<RankKeyOf<T>>(entry.key), smallest);
    static_cast<T*>(values)[at] = none ? PaddingScore<T>() : (entry.tie % 2 == 1 ? -T{0} : score);
    const auto index = static_cast<int64_t>(entry.tie / 2);
    indices[at] = none ? -1 : names != nullptr ? names[index] : index;
  }

 private:
  // From the part that begins in `window` to its vector's end.
  VR_HOST_DEVICE Part LaterPart(int64_t window) const {
    const int64_t first = window * part;
    const int64_t vector =
        offsets == nullptr
            ? first / length
            : CountWhile(vectors, [&](int64_t v) { return offsets[v + 1] <= first; });
    if (vector >= vectors) return {};
    Part found = Vector(vector);
    found.begin += RoundUp(first - found.begin, part);
    return found.begin > found.vector_begin && found.begin < found.end ? found : Part{};
  }
};

// Calls `visit` with a value of the type behind Select::dtype.
template <typename Visitor>
void VisitScoreType(DType dtype, Visitor&& visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat64) return visit(double{});
  visit(int64_t{});
}

}  // namespace vecreduce::kernels::select
