// The arithmetic that defines a pair's score on the GPU.
//
// A chunk is 16 consecutive terms, summed in order by FMAs. A run is 8 consecutive chunks, added
// in order. Runs are added in order into a Total of twice the precision. A term is thus rounded at
// most 24 times, at any width. Padding with zeros changes nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels::cuda {

// Editing these changes the last bits of scores.
inline constexpr int kChunkTerms = 16;
inline constexpr int kRunChunks = 8;
inline constexpr int kRunTerms = kChunkTerms * kRunChunks;

template <typename T>
struct Total;

template <>
struct Total<float> {
  double sum = 0;

  __device__ void Add(float run) { sum += run; }
  __device__ double value() const { return sum; }
};

template <>
struct Total<double> {
  double sum = 0;
  double lost = 0;

  __device__ void Add(double run) {
    const double next = sum + run;
    const double taken = next - sum;
    lost += (sum - (next - taken)) + (run - taken);
    sum = next;
  }
  __device__ double value() const { return isfinite(sum) ? sum + lost : sum; }
};

template <bool kDistance, typename T>
__device__ __forceinline__ T AddTerm(T a, T b, T sum) {
  if constexpr (kDistance) return fma(a - b, a - b, sum);
  return fma(a, b, sum);
}

template <bool kDistance, typename T>
__device__ __forceinline__ T SumChunk(const T (&a)[kChunkTerms], const T (&b)[kChunkTerms]) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < kChunkTerms; ++i) sum = AddTerm<kDistance>(a[i], b[i], sum);
  return sum;
}

// A vector in global memory. One without data reads as zeros.
struct VectorRef {
  const std::byte* data;
  DType dtype;
};

template <typename Element, typename T>
__device__ __forceinline__ void LoadChunkOf(const std::byte* data, int64_t begin, int64_t width,
                                            T (&chunk)[kChunkTerms]) {
  constexpr int kPerLoad = 16 / sizeof(Element);
  struct alignas(16) Packet {
    Element elements[kPerLoad];
  };
  const Element* from = reinterpret_cast<const Element*>(data) + begin;
  const int count = width - begin < kChunkTerms ? static_cast<int>(width - begin) : kChunkTerms;
  if (count == kChunkTerms && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kChunkTerms / kPerLoad; ++i) {
      const auto packet = std::bit_cast<Packet>(__ldg(reinterpret_cast<const uint4*>(from) + i));
#pragma unroll
      for (int j = 0; j < kPerLoad; ++j) chunk[i * kPerLoad + j] = Cast<T>(packet.elements[j]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChunkTerms; ++i) chunk[i] = i < count ? Cast<T>(from[i]) : T{0};
  }
}

// The elements from `begin` on, times `scale`, and zeros past `width`.
template <typename T>
__device__ __forceinline__ void LoadChunk(VectorRef vector, int64_t begin, int64_t width, T scale,
                                          T (&chunk)[kChunkTerms]) {
  if (vector.data == nullptr || begin >= width) {
#pragma unroll
    for (T& element : chunk) element = 0;
  } else if (std::is_same_v<T, double> || vector.dtype == DType::kFloat32) {
    LoadChunkOf<T>(vector.data, begin, width, chunk);
  } else if (vector.dtype == DType::kFloat16) {
    LoadChunkOf<Float16>(vector.data, begin, width, chunk);
  } else {
    LoadChunkOf<BFloat16>(vector.data, begin, width, chunk);
  }
  if (scale != 1) {
#pragma unroll
    for (T& element : chunk) element *= scale;
  }
}

template <typename T>
__device__ __forceinline__ T ElementOf(VectorRef vector, int64_t i) {
  if (std::is_same_v<T, double> || vector.dtype == DType::kFloat32) {
    return reinterpret_cast<const T*>(vector.data)[i];
  }
  return vector.dtype == DType::kFloat16
             ? Cast<T>(reinterpret_cast<const Float16*>(vector.data)[i])
             : Cast<T>(reinterpret_cast<const BFloat16*>(vector.data)[i]);
}

// The power of two by which a cosine takes a vector, given the vector's own sum of squares. It is
// 1 unless that sum came near overflow or underflow.
template <typename T>
__device__ T CosineScale(VectorRef vector, int64_t width, double squares) {
  if (vector.data == nullptr || (squares >= 0x1p-40 && squares <= 0x1p80)) return 1;
  T largest = 0;
  for (int64_t i = 0; i < width; ++i) largest = fmax(largest, fabs(ElementOf<T>(vector, i)));
  if (largest == 0 || !isfinite(largest)) return 1;
  return ldexp(T{1}, min(-ilogb(largest), std::numeric_limits<T>::max_exponent - 2));
}

// `sum` is of products, or of squared differences. The sums of squares matter to a cosine only.
template <typename T>
__device__ __forceinline__ T ScoreOf(Metric metric, double sum, double squares_a,
                                     double squares_b) {
  if (metric == Metric::kCosine) {
    const double squares = squares_a * squares_b;
    if (!isfinite(squares)) return std::numeric_limits<T>::quiet_NaN();
    sum = squares == 0 ? 0 : fmin(fmax(sum / sqrt(squares), -1.0), 1.0);
  } else if (metric == Metric::kEuclidean) {
    sum = sqrt(sum);
  }
  // One zero and one NaN, as selection returns them.
  return sum == sum ? static_cast<T>(sum) + T{0} : std::numeric_limits<T>::quiet_NaN();
}

// The run whose chunks are held by a team: kRunChunks neighbouring lanes.
template <typename T>
__device__ __forceinline__ T SumRun(T chunk) {
  T run = 0;
#pragma unroll
  for (int i = 0; i < kRunChunks; ++i) run += __shfl_sync(~0U, chunk, i, kRunChunks);
  return run;
}

// Each team scores a pair of its own, and all its lanes get the score. The whole warp calls this,
// with one metric and width.
template <typename T>
__device__ __forceinline__ T ScoreByTeam(Metric metric, VectorRef a, VectorRef b, int64_t width) {
  const int first = threadIdx.x % kRunChunks * kChunkTerms;
  T scale_a = 1;
  T scale_b = 1;
  for (bool rescaled = false;; rescaled = true) {
    Total<T> sum;
    Total<T> squares_a;
    Total<T> squares_b;
    for (int64_t run = 0; run < width; run += kRunTerms) {
      T x[kChunkTerms];
      T y[kChunkTerms];
      LoadChunk(a, run + first, width, scale_a, x);
      LoadChunk(b, run + first, width, scale_b, y);
      sum.Add(SumRun(IsDistance(metric) ? SumChunk<true>(x, y) : SumChunk<false>(x, y)));
      if (metric == Metric::kCosine) {
        squares_a.Add(SumRun(SumChunk<false>(x, x)));
        squares_b.Add(SumRun(SumChunk<false>(y, y)));
      }
    }
    if (metric == Metric::kCosine && !rescaled) {
      scale_a = CosineScale<T>(a, width, squares_a.value());
      scale_b = CosineScale<T>(b, width, squares_b.value());
      if (__any_sync(~0U, scale_a != 1 || scale_b != 1)) continue;
    }
    return ScoreOf<T>(metric, sum.value(), squares_a.value(), squares_b.value());
  }
}

}  // namespace vecreduce::kernels::cuda
