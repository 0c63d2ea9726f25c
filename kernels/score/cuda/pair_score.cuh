// The arithmetic that defines a pair's score on the GPU.
//
// A chunk is 16 consecutive terms, summed in order by FMAs. A run is 8 consecutive chunks, added
// in order. Runs are added in order into a Total of twice the precision. A term is thus rounded at
// most 24 times, at any width. Padding with zeros changes nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/dtype.h"
#include "kernels/score/second_try.h"

namespace vecreduce::kernels::cuda {

// Editing these changes the last bits of scores.
inline constexpr int kChunkTerms = 16;
inline constexpr int kRunChunks = 8;
inline constexpr int kRunTerms = kChunkTerms * kRunChunks;

// A team is this many neighbouring lanes, which hold the chunks of a run.
inline constexpr int kTeamLanes = kRunChunks;

template <typename T>
struct Total : CompensatedSum<T> {};

template <>
struct Total<float> {
  double sum = 0;

  __device__ void Add(float run) { sum += run; }
  __device__ double value() const { return sum; }
};

template <typename M, typename T>
__device__ __forceinline__ T SumChunk(const T (&a)[kChunkTerms], const T (&b)[kChunkTerms]) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < kChunkTerms; ++i) sum = M::Add(a[i], b[i], sum);
  return sum;
}

// The elements from `begin` on, and zeros past `width`. A vector without data reads as zeros.
template <typename T>
__device__ __forceinline__ void LoadChunk(VectorRef vector, int64_t begin, int64_t width,
                                          T (&chunk)[kChunkTerms]) {
  const int count = vector.data ? std::clamp<int64_t>(width - begin, 0, int{kChunkTerms}) : 0;
  VisitDType(vector.dtype, [&]<typename Element>(Element) {
    const Element* from = reinterpret_cast<const Element*>(vector.data) + begin;
    if (count == kChunkTerms && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      std::array<uint4, sizeof(Element)> words;
#pragma unroll
      for (int i = 0; i < words.size(); ++i)
        words[i] = __ldg(reinterpret_cast<const uint4*>(from) + i);
      const auto elements = std::bit_cast<std::array<Element, kChunkTerms>>(words);
#pragma unroll
      for (int i = 0; i < kChunkTerms; ++i) chunk[i] = ExactOrNan<T>(elements[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkTerms; ++i) chunk[i] = i < count ? ExactOrNan<T>(from[i]) : T{0};
    }
  });
}

template <typename T>
__device__ __forceinline__ T SumRun(T chunk) {
  T run = 0;
#pragma unroll
  for (int i = 0; i < kRunChunks; ++i) run += __shfl_sync(~0U, chunk, i, kRunChunks);
  return run;
}

// The final score of a team's pair whose `first` is in doubt.
template <typename T>
__device__ __noinline__ T SettleByTeam(Metric metric, VectorRef a, VectorRef b, int64_t width,
                                       T first) {
  const int lane = threadIdx.x % kTeamLanes;
  const unsigned team = ((1U << kTeamLanes) - 1) << (threadIdx.x % 32 - lane);
  const bool extreme =
      HasExtremes<T>(a, width, lane, kTeamLanes) || HasExtremes<T>(b, width, lane, kTeamLanes);
  return __any_sync(team, extreme) ? ScoreWidely<T>(metric, a, b, width) : first;
}

// Each team scores a pair of its own, and all its lanes get the score. The whole warp calls this,
// with one metric and width. An idle team passes a `b` without data.
template <typename T>
__device__ __forceinline__ T ScoreByTeam(Metric metric, VectorRef a, VectorRef b, int64_t width) {
  const int first = threadIdx.x % kTeamLanes * kChunkTerms;
  const bool needs_norms = TraitsOf(metric).needs_norms;
  Total<T> sum;
  Total<T> squares_a;
  Total<T> squares_b;
  for (int64_t run = 0; run < width; run += kRunTerms) {
    T x[kChunkTerms];
    T y[kChunkTerms];
    LoadChunk(a, run + first, width, x);
    LoadChunk(b, run + first, width, y);
    T chunk = 0;
    VisitTerm(metric, [&]<typename M>(M) { chunk = SumChunk<M>(x, y); });
    sum.Add(SumRun(chunk));
    if (needs_norms) {
      squares_a.Add(SumRun(SumChunk<metrics::Dot>(x, x)));
      squares_b.Add(SumRun(SumChunk<metrics::Dot>(y, y)));
    }
  }
  const FirstTry<T> tried(metric, sum.value(),
                          needs_norms ? InverseNorm<T>(sqrt(squares_a.value())) *
                                            InverseNorm<T>(sqrt(squares_b.value()))
                                      : 1);
  if (!tried.in_doubt || b.data == nullptr) return tried.score;
  return SettleByTeam(metric, a, b, width, tried.score);
}

}  // namespace vecreduce::kernels::cuda
