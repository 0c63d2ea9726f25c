#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/search/quantize.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;

// Neighbouring lanes of a warp. Teams of one warp may take different branches.
struct Team {
  int size;
  int lane = static_cast<int>(threadIdx.x) & (size - 1);
  unsigned mask = (~0U >> (32 - size)) << (threadIdx.x % 32 - lane);

  __device__ int64_t number() const {
    return (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> CeilLog2(size);
  }

  template <typename T>
  __device__ T Sum(T value) const {
    for (int step = size / 2; step > 0; step /= 2) value += __shfl_xor_sync(mask, value, step);
    return value;
  }

  __device__ float Max(float value) const {
    for (int step = size / 2; step > 0; step /= 2) {
      value = fmaxf(value, __shfl_xor_sync(mask, value, step));
    }
    return value;
  }
};

template <typename Element>
__global__ void __launch_bounds__(kThreads) SketchRowsKernel(const SketchRows args, int team_size) {
  const Team team = {team_size};
  if (team.number() < args.rows.count) SketchRow<Element>(team, args, team.number());
}

__global__ void __launch_bounds__(kThreads)
    SketchQueriesKernel(const SketchQueries args, int team_size) {
  const Team team = {team_size};
  const int64_t i = team.number();
  if (i >= args.queries.count()) return;
  VisitDType(args.queries[i].vector().dtype,
             [&]<typename Element>(Element) { SketchQuery<Element>(team, args, i); });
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
  context.Start(SketchQueriesKernel, CeilDiv(args.queries.count() * size, kThreads), kThreads, 0,
                args, size);
}

}  // namespace vecreduce::kernels
