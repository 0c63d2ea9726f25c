// Each block lists the rows of one stretch of the bitmap, and counts those before it by itself.
#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/search/list_rows.h"
#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 1024;

// The sum of `value` over the threads before this one, and over all.
__device__ longlong2 Sums(int64_t value) {
  __shared__ int64_t all;
  const int64_t before = select::SumBefore(value);
  if (threadIdx.x == kThreads - 1) all = before + value;
  __syncthreads();
  return {before, all};
}

__global__ void __launch_bounds__(kThreads) ListRowsKernel(const ListRows args, int64_t stretch) {
  const int64_t begin = blockIdx.x * stretch;
  const int64_t end = min(begin + stretch, args.words);
  int64_t earlier = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < begin; i += kThreads) earlier += __popcll(args.bits[i]);
  int64_t listed = Sums(earlier).y;
  for (int64_t first = begin; first < end; first += kThreads) {
    const int64_t word = first + threadIdx.x;
    uint64_t bits = word < end ? args.bits[word] : 0;
    const longlong2 sums = Sums(__popcll(bits));
    for (int64_t at = listed + sums.x; bits != 0 && at < args.room; ++at, bits &= bits - 1) {
      args.rows[at] = word * 64 + __ffsll(static_cast<int64_t>(bits)) - 1;
    }
    listed += sums.y;
  }
  if (end == args.words && threadIdx.x == 0) *args.count = listed;
}

}  // namespace

void Launch(const ListRows& args, cuda::Context& context) {
  const int64_t stretch = std::max<int64_t>(CeilDiv(args.words, context.multiprocessors), 128);
  context.Start(ListRowsKernel, std::max<int64_t>(CeilDiv(args.words, stretch), 1), kThreads, 0,
                args, stretch);
}

}  // namespace vecreduce::kernels
