// The scan of a sketch on the GPU. A block stays on its multiprocessor, and its work streams
// through a ring of stages in shared memory.
#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/roles.cuh"
#include "kernels/search/cuda/scan_tile.cuh"
#include "kernels/search/cuda/write_cells.cuh"

namespace vecreduce::kernels::cuda {
namespace {

template <int kPackets>
__device__ Stage<kPackets>* Stages() {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<Stage<kPackets>*>(shared + (0 - SharedAddress(shared)) % kStageAlignment /
                                                         sizeof(uint4));
}

// The same for all the warp's lanes, in a way that the compiler can see.
__device__ int Warp() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }

__device__ __forceinline__ void Carry(int (&products)[kLaneProducts]) {
#pragma unroll
  for (int i = 0; i < kLaneProducts; ++i) products[i] = Carried(products[i]);
}

// For any card: eight warps copy, multiply and write cells in step.
namespace in_step {

constexpr int kThreads = 256;
constexpr int kPackets = WarpProducts::kPackets;
// A T4 has room for two.
__host__ __device__ constexpr int StageCount(int architecture) {
  return architecture >= 80 ? 3 : 2;
}

__global__ void __launch_bounds__(kThreads, 1)
    Scan(const __grid_constant__ ScanSketch args, int tiles, int query_blocks, Steps steps) {
#ifdef __CUDA_ARCH__
  constexpr int kStages = StageCount(__CUDA_ARCH__ / 10);
  Stage<kPackets>* stages = Stages<kPackets>();
  const int line = Warp() * 16;
  Cursor at = {tiles, query_blocks, steps};
  Loader<kPackets, kThreads> loader(args, at);
  int products[kLaneProducts] = {};
#pragma unroll 1
  for (int turn = 1 - kStages; !at.done(); ++turn) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
#endif
    __syncthreads();  // this turn's stage is whole, and nobody still reads the one before it
    if (!loader.done()) loader.Fill(stages[(turn + kStages - 1) % kStages]);
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
    if (turn < 0) continue;
    const Stage<kPackets>& stage = stages[turn % kStages];
    if (at.first_query() + line < args.query_count) {
      WarpProducts::Add(stage.queries, stage.rows, products);
      if (at.step == steps.crossed - 1) Carry(products);
      if (at.step == steps.all - 1) {
        FinishTile(args, at, stage, line, products);
#pragma unroll
        for (int i = 0; i < kLaneProducts; ++i) products[i] = 0;
      }
    }
    at.Advance();
  }
#endif
}

}  // namespace in_step

// For Hopper: one warpgroup only copies. Two others multiply 64 queries each at their own pace, so
// the tensor cores work for one while the other writes its cells.
namespace specialized {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kPackets = WarpgroupProducts::kPackets;
constexpr int kStages = 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kStageBytes = kPackets * kPacketBytes;

class Barrier {
 public:
  __device__ void Expect(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ void ArriveForWarp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
    }
  }
  __device__ void ArriveWhenCopied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }
  // Returns once all have arrived for the lap with this number, from 0. Lap -1 has always ended.
  __device__ void Await(uint32_t lap) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
        "@!ended bra again; }" ::"r"(SharedAddress(this)),
        "r"(lap % 2)
        : "memory");
  }

 private:
  uint64_t state_;
};

struct Ring {
  Barrier filled[kStages];
  Barrier used[kStages];
};

__device__ __forceinline__ void Copy(const ScanSketch& args, Cursor at, Ring& ring) {
  Loader<kPackets, kGroupThreads> loader(args, at);
#pragma unroll 1
  for (uint32_t turn = 0; !loader.done(); ++turn) {
    ring.used[turn % kStages].Await(turn / kStages - 1);
    loader.Fill(Stages<kPackets>()[turn % kStages]);
    ring.filled[turn % kStages].ArriveWhenCopied();
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Multiplies the next `bytes` of the lines, or a stage of them. The group's queries begin at
// `line`.
template <bool kFresh>
__device__ __forceinline__ void StartStage(Ring& ring, uint32_t turn, int line, int bytes,
                                           int (&products)[kLaneProducts]) {
  const Stage<kPackets>& stage = Stages<kPackets>()[turn % kStages];
  ring.filled[turn % kStages].Await(turn / kStages);
  WarpgroupProducts::Start<kFresh>(stage.queries + line * kPackets, stage.rows, bytes, products);
}

// Adds the stages of so many `bytes`, and gives up the one before each.
__device__ __forceinline__ void AddStages(Ring& ring, uint32_t& turn, int line, int bytes,
                                          int (&products)[kLaneProducts]) {
#pragma unroll 1
  for (; bytes > 0; bytes -= kStageBytes, ++turn) {
    StartStage<false>(ring, turn, line, bytes, products);
    WarpgroupProducts::Await<1>(products);
    ring.used[(turn - 1) % kStages].ArriveForWarp();
  }
  WarpgroupProducts::Await<0>(products);
}

__device__ __forceinline__ void Multiply(const ScanSketch& args, Cursor at, Ring& ring, int warp) {
  // With few queries, both groups have the same ones and take tiles in turn. Warps four apart share
  // a scheduler, so the second group then has them in its last warps if they fit. Its first warps
  // multiply whatever comes before them.
  const int group = warp / 4;
  const bool few = args.query_count <= kBlockQueries / 2;
  const int group_line = group * (!few ? 64 : args.query_count <= 32 ? -32 : 0);
  const int line = group_line + warp % 4 * 16;
  const auto pitch = static_cast<int>(args.sketch.pitch);
  uint32_t turn = 0;
#pragma unroll 1
  for (int number = 0; !at.done(); ++number, at.NextPair()) {
    if (few ? number % 2 != group : at.first_query() + group_line >= args.query_count) {
      for (int step = 0; step < at.steps.all; ++step, ++turn) {
        ring.filled[turn % kStages].Await(turn / kStages);
        ring.used[turn % kStages].ArriveForWarp();
      }
      continue;
    }
    int products[kLaneProducts];
    StartStage<true>(ring, turn++, group_line, pitch, products);
    AddStages(ring, turn, group_line, pitch - kStageBytes, products);
    if (at.steps.crossed > 0) {
      Carry(products);
      AddStages(ring, turn, group_line, pitch / 2, products);
    }
    if (line >= 0) FinishTile(args, at, Stages<kPackets>()[(turn - 1) % kStages], line, products);
    ring.used[(turn - 1) % kStages].ArriveForWarp();
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    Scan(const __grid_constant__ ScanSketch args, int tiles, int query_blocks, Steps steps) {
  __shared__ Ring ring;
  if (threadIdx.x < kStages) {
    ring.filled[threadIdx.x].Expect(kGroupThreads);
    ring.used[threadIdx.x].Expect(2 * kGroupThreads / 32);
  }
  __syncthreads();
  const int warp = Warp();
  if (warp >= 2 * kGroupThreads / 32) {
    LeaveRegisters<72>();
    Copy(args, {tiles, query_blocks, steps}, ring);
  } else {
    TakeRegisters<216>();
    Multiply(args, {tiles, query_blocks, steps}, ring, warp);
  }
}
#else
// Other cards get an empty kernel, which says so by taking a single thread.
__global__ void __launch_bounds__(1, 1) Scan(const __grid_constant__ ScanSketch /*args*/,
                                             int /*tiles*/, int /*query_blocks*/, Steps /*steps*/) {
}
#endif

bool IsCompiled() {
  static const bool compiled = [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, Scan) == cudaSuccess &&
           attributes.maxThreadsPerBlock >= kThreads;
  }();
  return compiled;
}

}  // namespace specialized

template <int kPackets, typename Kernel>
void Start(Kernel kernel, int threads, int stages, const ScanSketch& args, Context& context) {
  const auto tiles = static_cast<int>(CeilDiv(args.columns.count, kTileRows));
  const auto query_blocks = static_cast<int>(CeilDiv(args.query_count, kBlockQueries));
  const auto stages_for = [](int64_t bytes) {
    return static_cast<int>(CeilDiv(bytes, kPackets * kPacketBytes));
  };
  const int crossed = args.sketch.digits == 2 ? stages_for(args.sketch.pitch) : 0;
  const Steps steps = {crossed, crossed + stages_for(args.sketch.digit_pitch())};
  context.Start(kernel, std::min(tiles * query_blocks, context.multiprocessors), threads,
                stages * sizeof(Stage<kPackets>) + kStageAlignment, args, tiles, query_blocks,
                steps);
}

}  // namespace
}  // namespace vecreduce::kernels::cuda

namespace vecreduce::kernels {

void Launch(const ScanSketch& args, cuda::Context& context) {
  if (!args.portable && cuda::specialized::IsCompiled()) {
    using namespace cuda::specialized;  // NOLINT(google-build-using-namespace)
    cuda::Start<kPackets>(Scan, kThreads, kStages, args, context);
  } else {
    using namespace cuda::in_step;  // NOLINT(google-build-using-namespace)
    cuda::Start<kPackets>(Scan, kThreads, StageCount(cuda::RunningArchitecture()), args, context);
  }
}

}  // namespace vecreduce::kernels
