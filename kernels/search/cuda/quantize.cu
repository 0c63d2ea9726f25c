#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/search/quantize.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;

// Neighbouring lanes of a warp.
struct Team {
  int size;
  int lane = static_cast<int>(threadIdx.x) & (size - 1);

  // Which of `count` vectors it takes. Teams past the last take that again, to the same effect.
  __device__ int64_t number(int64_t count) const {
    return std::min((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(size) - 1), count - 1);
  }

  // Otherwise a lane would wait for memory once for each of its chunks.
  __device__ void Prefetch(const void* vector, int bytes) const {
#pragma unroll 1
    for (int at = 128 * lane; at < bytes; at += 128 * size)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const std::byte*>(vector) + at));
  }

  template <typename T>
  __device__ T Sum(T value) const {
#pragma unroll 1
    for (int step = size / 2; step > 0; step >>= 1) value += __shfl_xor_sync(~0U, value, step);
    return value;
  }

  __device__ float Max(float value) const {
#pragma unroll 1
    for (int step = size / 2; step > 0; step >>= 1)
      value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
    return value;
  }
};

template <typename Element>
__global__ void __launch_bounds__(kThreads) SketchRowsKernel(const SketchRows args, int team_size) {
  const Team team = {team_size};
  SketchRow<Element>(team, args, team.number(args.rows.count));
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, sizeof(Element) < 8 ? 4 : 3)
    SketchQueriesKernel(const SketchQueries args, int team_size) {
  const Team team = {team_size};
  SketchQuery<Element>(team, args, team.number(args.queries.count()));
}

// Few vectors want short chains. Many want several chunks for each thread, to pay for the sums.
int TeamSize(int64_t vectors, int64_t pitch) {
  const int64_t chunks = pitch / quantize::kChunk;
  const int64_t wanted = vectors < 4096 ? chunks : chunks / 4;
  return std::clamp(1 << CeilLog2(wanted), 2, 32);
}

}  // namespace

void Launch(const SketchRows& args, cuda::Context& context) {
  const int size = TeamSize(args.rows.count, args.sketch.digit_pitch());
  VisitDType(args.corpus.dtype, [&]<typename Element>(Element) {
    context.Start(SketchRowsKernel<Element>, CeilDiv(args.rows.count * size, kThreads), kThreads, 0,
                  args, size);
  });
}

void Launch(const SketchQueries& args, cuda::Context& context) {
  const int size = TeamSize(args.queries.count(), args.sketch.digit_pitch());
  VisitDType(args.dtype, [&]<typename Element>(Element) {
    context.Start(SketchQueriesKernel<Element>, CeilDiv(args.queries.count() * size, kThreads),
                  kThreads, 0, args, size);
  });
}

}  // namespace vecreduce::kernels
