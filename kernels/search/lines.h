// The steps of a search work on one line of entries for each query.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/select/select.h"

namespace vecreduce::kernels {

// Deals the entries of equally long lines out to the items of a ForEach. Neighbouring items take
// neighbouring entries, and each takes enough of them to pay for looking up its query.
struct Spread {
  static constexpr int64_t kLanes = 32;
  static constexpr int kEach = 16;  // entries of an item, at most

  // An item's entries are `begin`, `begin + kLanes` and so on, up to `end`.
  struct Share {
    int64_t line;
    int64_t begin;
    int64_t end;
  };

  int64_t lines = 0;
  int64_t length = 0;
  int64_t piece = kEach * kLanes;  // the entries that kLanes items share

  VR_HOST_DEVICE int64_t per_line() const {
    return length < kLanes ? length : CeilDiv(length, piece) * kLanes;
  }
  int64_t items() const { return lines * per_line(); }

  VR_HOST_DEVICE Share operator[](int64_t item) const {
    const int64_t line = item / per_line();
    const int64_t within = item - line * per_line();
    const int64_t first = within / kLanes * piece;
    return {line, first + within % kLanes, first + piece < length ? first + piece : length};
  }
};

// Scores of either dtype. A double holds each of them exactly.
struct Scores {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  VR_HOST_DEVICE double operator[](int64_t i) const {
    return dtype == DType::kFloat32 ? static_cast<float*>(data)[i] : static_cast<double*>(data)[i];
  }
  VR_HOST_DEVICE void Set(int64_t i, double score) const {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[i] = static_cast<float>(score);
    } else {
      static_cast<double*>(data)[i] = score;
    }
  }
  Scores From(int64_t i) const {
    return {static_cast<std::byte*>(data) + i * SizeOf(dtype), dtype};
  }
};

// The best `k` of each query, closest first and padded with NaN and -1. Lines are `stride` apart.
struct Ranking {
  Scores scores;
  int64_t* indices = nullptr;
  int64_t k = 0;
  int64_t stride = 0;

  static Ranking In(Runner& runner, DType dtype, int64_t lines, int64_t k, int64_t stride) {
    return {{runner.ScratchBytes(lines * stride * SizeOf(dtype)), dtype},
            runner.Scratch<int64_t>(lines * stride),
            k,
            stride};
  }

  // The task that makes this of `input`, [lines, length], in which NaN stands for no match.
  SelectTask Of(Scores input, int64_t lines, int64_t length, bool less_is_closer) const {
    return {.input = input.data,
            .elements = lines * length,
            .vectors = lines,
            .length = length,
            .k = k,
            .smallest = less_is_closer,
            .skip_nan = true,
            .values = scores.data,
            .indices = indices,
            .output_stride = stride};
  }
};

}  // namespace vecreduce::kernels
