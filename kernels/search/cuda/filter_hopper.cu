// The filter's scan on Hopper. A block stays on its multiprocessor: one thread streams tiles of 128
// rows through a ring of stages with TMA, and two warpgroups multiply 64 rows each by all columns.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>

#include "kernels/search/cuda/filter_scan.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/search/cuda/hopper.cuh"
#endif

namespace vecreduce::kernels::cuda {
namespace {

constexpr int kConsumerWarps = kTileFragments;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kThreads = kConsumerThreads + 32;
constexpr int kLineBytes = FilterState::kRowAlignment;
constexpr int kSwizzleBytes = 8 * kLineBytes;

template <int kColumns>
struct SharedMemory {
  struct Stage {
    std::byte rows[kFilterTileRows * kLineBytes];
    std::byte columns[kColumns * kLineBytes];
  };
  static constexpr int kStages = std::min<int>(8, (192 << 10) / sizeof(Stage));

  Stage stages[kStages];
  uint64_t barriers[2 * kStages];
  typename Sieve<kColumns, kConsumerWarps>::Memory sieve;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A position in the ring of stages.
template <int kColumns>
class Cursor {
  using Memory = SharedMemory<kColumns>;

 public:
  __device__ explicit Cursor(Memory& memory) : memory_(&memory) {}

  __device__ typename Memory::Stage& stage() const { return memory_->stages[index_]; }
  __device__ Barrier& filled() const { return barrier(index_); }
  __device__ Barrier& drained() const { return barrier(Memory::kStages + index_); }
  // Of the turn around the ring.
  __device__ uint32_t parity() const { return parity_; }

  __device__ void Advance() {
    if (++index_ == Memory::kStages) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  __device__ Barrier& barrier(int i) const {
    return reinterpret_cast<Barrier*>(memory_->barriers)[i];
  }

  Memory* memory_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

template <int kColumns>
__device__ void Produce(const FilterScan& scan, const CUtensorMap& rows, const CUtensorMap& columns,
                        SharedMemory<kColumns>& memory) {
  Cursor<kColumns> at(memory);
  for (int tile = blockIdx.x; tile < scan.tiles; tile += gridDim.x) {
    for (int offset = 0; offset < scan.state.column_bytes; offset += kLineBytes, at.Advance()) {
      at.drained().WaitOrTrap(at.parity() ^ 1);  // at once, in the first turn
      at.filled().ArriveExpecting(sizeof(at.stage()));
      CopyBox(at.stage().rows, rows, offset, scan.FirstRow(tile), at.filled());
      CopyBox(at.stage().columns, columns, offset, 0, at.filled());
    }
  }
  // This thread sees every stage drained, so a stuck consumer cannot hang the card either.
  for (int i = 0; i < SharedMemory<kColumns>::kStages; ++i, at.Advance()) {
    at.drained().WaitOrTrap(at.parity() ^ 1);
  }
}

template <DType kDType, int kColumns>
__device__ __forceinline__ void Consume(const FilterScan& scan, SharedMemory<kColumns>& memory) {
  Sieve<kColumns, kConsumerWarps> sieve(scan, memory.sieve, 0);
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumerThreads) : "memory");

  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const bool leader = threadIdx.x % 32 == 0;
  const int steps = static_cast<int>(scan.state.column_bytes / kLineBytes);
  Cursor<kColumns> at(memory);
  Cursor<kColumns> behind(memory);
  const auto release = [&] {
    if (leader) behind.drained().Arrive();
    behind.Advance();
  };

  float products[kColumns / 2] = {};
  for (int tile = blockIdx.x; tile < scan.tiles; tile += gridDim.x) {
    const auto norms = sieve.LoadNorms(tile, warp);
    Pin(products);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.Advance()) {
      const uint64_t rows = DescribeLines(at.stage().rows + warp / 4 * 64 * kLineBytes);
      const uint64_t columns = DescribeLines(at.stage().columns);
      at.filled().Wait(at.parity());
      __syncwarp();
      BeginProducts();
#pragma unroll
      for (int packet = 0; packet < kLineBytes / 16; packet += 2) {
        Multiply<kDType, kColumns>(products, rows + packet, columns + packet, step | packet);
      }
      CommitProducts();
      AwaitProducts<1>();
      if (step > 0) release();
    }
    AwaitProducts<0>();
    Pin(products);
    release();
    sieve.Sift(tile, warp, norms, products);
  }
  sieve.Finish();
}

#endif

// Code for any other target is empty, and says so by taking a single thread.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kMaxThreads = kThreads;
#else
constexpr int kMaxThreads = 1;
#endif

template <DType kDType, int kColumns>
__global__ void __launch_bounds__(kMaxThreads, 1)
    HopperScanKernel(const __grid_constant__ FilterScan scan,
                     const __grid_constant__ CUtensorMap rows,
                     const __grid_constant__ CUtensorMap columns) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ std::byte shared[];
  const uint32_t padding = (0 - SharedAddress(shared)) % kSwizzleBytes;
  auto& memory = *reinterpret_cast<SharedMemory<kColumns>*>(shared + padding);
  if (threadIdx.x == 0) {
    for (Cursor<kColumns> at(memory); at.parity() == 0; at.Advance()) {
      at.filled().Init(1);
      at.drained().Init(kConsumerWarps);
    }
    PublishBarriers();
  }
  __syncthreads();
  if (__shfl_sync(~0U, threadIdx.x / 32, 0) < kConsumerWarps) {
    Consume<kDType>(scan, memory);
  } else if (threadIdx.x == kConsumerThreads) {
    Produce(scan, rows, columns, memory);
  }
#endif
}

bool HasHopperCode() {
  static const bool has_code = [] {
    cudaFuncAttributes attributes{};
    const auto kernel = HopperScanKernel<DType::kFloat16, 16>;
    return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess &&
           attributes.maxThreadsPerBlock >= kThreads;
  }();
  return has_code;
}

// For boxes of `box_lines` lines by kLineBytes. What lies outside the matrix reads as zeros.
CUtensorMap MapLines(const std::byte* matrix, uint64_t lines, uint64_t line_bytes,
                     uint32_t box_lines, Context& context) {
  // The server starts without a driver, so it cannot link against one.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {line_bytes, lines};
  const cuuint32_t box[] = {kLineBytes, box_lines};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  if (encode == nullptr ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<std::byte*>(matrix), sizes,
             /*globalStrides=*/sizes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    context.Check(cudaErrorInvalidValue);
  }
  return map;
}

template <int kColumns>
void LaunchWith(const FilterScan& scan, Context& context) {
  const DType dtype = scan.corpus.dtype;
  const auto kernel = dtype == DType::kFloat16    ? HopperScanKernel<DType::kFloat16, kColumns>
                      : dtype == DType::kBFloat16 ? HopperScanKernel<DType::kBFloat16, kColumns>
                                                  : HopperScanKernel<DType::kFloat32, kColumns>;
  context.Start(kernel, std::min(scan.tiles, context.multiprocessors), kThreads,
                sizeof(SharedMemory<kColumns>) + kSwizzleBytes, scan,
                MapLines(scan.corpus.data, scan.corpus.count, scan.corpus.width * SizeOf(dtype),
                         kFilterTileRows, context),
                MapLines(scan.state.operand, kColumns, scan.state.column_bytes, kColumns, context));
}

}  // namespace

bool LaunchHopperScan(const FilterScan& scan, Context& context) {
  const int64_t row_bytes = scan.corpus.width * SizeOf(scan.corpus.dtype);
  const bool aligned = (reinterpret_cast<uintptr_t>(scan.corpus.data) | row_bytes) % 16 == 0;
  if (context.compute_capability != 90 || !aligned || !HasHopperCode()) return false;
  if (scan.state.columns == 16) {
    LaunchWith<16>(scan, context);
  } else if (scan.state.columns == 64) {
    LaunchWith<64>(scan, context);
  } else if (scan.state.columns == 128) {
    LaunchWith<128>(scan, context);
  } else {
    LaunchWith<kFilterMaxColumns>(scan, context);
  }
  return true;
}

}  // namespace vecreduce::kernels::cuda
