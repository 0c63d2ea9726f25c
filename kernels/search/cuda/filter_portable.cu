// The filter's scan with mma.sync and cp.async. A block multiplies 128 rows by up to 128 columns.
#include <algorithm>

#include "kernels/search/cuda/filter_scan.cuh"

namespace vecreduce::kernels::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kWarpFragments = kTileFragments / kWarps;
constexpr int kMaxBlockColumns = 128;
constexpr int kBlocksPerMultiprocessor = 8;

// A stage holds this many 16-byte packets of each row and column. Three stages fit a T4.
constexpr int kStagePackets = 4;
constexpr int kStageBytes = 16 * kStagePackets;
constexpr int kStages = 3;

template <int kColumns>
struct SharedMemory {
  uint4 stages[kStages][(kFilterTileRows + kColumns) * kStagePackets];
  typename Sieve<kColumns, kWarps>::Memory sieve;
};

// Where a stage keeps a packet of a line, which is a row or a column. The same packet of eight
// neighbouring lines falls into eight different groups of banks.
__device__ int PlaceOf(int line, int packet) {
  return line * kStagePackets + (packet ^ (line / 2 % kStagePackets));
}

template <typename Word>
__device__ __forceinline__ void CopyWords(uint4* to, const std::byte* from, int bytes) {
#pragma unroll
  for (int i = 0; i < 16 / static_cast<int>(sizeof(Word)); ++i) {
    Word* word = reinterpret_cast<Word*>(to) + i;
    const Word* source = reinterpret_cast<const Word*>(from) + i;
    if (i * static_cast<int>(sizeof(Word)) >= bytes) {
      *word = Word{};
#if __CUDA_ARCH__ >= 800
    } else if constexpr (sizeof(Word) == 16) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(SharedAddress(word)),
                   "l"(source)
                   : "memory");
    } else if constexpr (sizeof(Word) == 4) {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(SharedAddress(word)),
                   "l"(source)
                   : "memory");
#endif
    } else {
      *word = *source;
    }
  }
}

// For rows that are aligned to 2 bytes only, which cp.async cannot copy.
__device__ __forceinline__ uint4 LoadHalves(const std::byte* from, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t half = 2 * i < bytes ? __ldg(reinterpret_cast<const uint16_t*>(from) + i) : 0;
    words[i / 2] |= half << (i % 2 * 16);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Starts copying the bytes from `offset` on of a tile's rows and the block's columns.
template <int kColumns>
__device__ __forceinline__ void FillStage(const FilterScan& scan, int first_row, int first_column,
                                          int offset, uint4* stage) {
  const int row_bytes = static_cast<int>(scan.corpus.width) * SizeOf(scan.corpus.dtype);
  const auto alignment = reinterpret_cast<uintptr_t>(scan.corpus.data) | row_bytes;
  const int packet = threadIdx.x % kStagePackets;
  const int at = offset + 16 * packet;
  constexpr int kLinesAtOnce = kThreads / kStagePackets;
  if (offset < row_bytes) {
    const auto for_each_row = [&](auto copy) {
#pragma unroll
      for (int i = 0; i < kFilterTileRows / kLinesAtOnce; ++i) {
        const int line = i * kLinesAtOnce + threadIdx.x / kStagePackets;
        copy(stage + PlaceOf(line, packet),
             scan.corpus.data + int64_t{first_row + line} * row_bytes + at,
             first_row + line < scan.corpus.count ? row_bytes - at : 0);
      }
    };
    if (alignment % 16 == 0) {
      for_each_row([](auto... copy) { CopyWords<uint4>(copy...); });
    } else if (alignment % 4 == 0) {
      for_each_row([](auto... copy) { CopyWords<uint32_t>(copy...); });
    } else {
      for_each_row([](uint4* to, auto... from) { *to = LoadHalves(from...); });
    }
    for (int line = threadIdx.x / kStagePackets; line < kColumns; line += kLinesAtOnce) {
      CopyWords<uint4>(stage + PlaceOf(kFilterTileRows + line, packet),
                       scan.state.operand + (first_column + line) * scan.state.column_bytes + at,
                       16);
    }
  }
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

__device__ __forceinline__ void AwaitOldestStage() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
#endif
  __syncthreads();
}

__device__ __forceinline__ uint4 LoadMatrices(const uint4* packet) {
  uint4 registers;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers.x), "=r"(registers.y), "=r"(registers.z), "=r"(registers.w)
               : "r"(SharedAddress(packet))
               : "memory");
  return registers;
}

// Adds the products of 16 rows and 8 columns over 32 bytes of each.
template <DType kDType>
__device__ __forceinline__ void Multiply(float* d, uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define VR_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kDType == DType::kFloat16) VR_MMA("m16n8k16", "f16");
  if constexpr (kDType == DType::kBFloat16) VR_MMA("m16n8k16", "bf16");
  if constexpr (kDType == DType::kFloat32) VR_MMA("m16n8k8", "tf32");
#undef VR_MMA
#else
  // Only FLOAT16 comes here: see HasTensorCoresFor.
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8},"
      "{%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9},"
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

template <DType kDType, int kColumns>
__device__ __forceinline__ void MultiplyStage(const uint4* stage,
                                              float (&products)[kWarpFragments][kColumns / 2]) {
  const int lane = threadIdx.x % 32;
  const int first_line = threadIdx.x / 32 * kWarpFragments * kFragmentRows;
#pragma unroll
  for (int packet = 0; packet < kStagePackets; packet += 2) {
    uint4 rows[kWarpFragments];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      const int line = first_line + f * kFragmentRows + lane % 16;
      rows[f] = LoadMatrices(stage + PlaceOf(line, packet + lane / 16));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const int line = kFilterTileRows + column + lane / 16 * 8 + lane % 8;
      const uint4 columns = LoadMatrices(stage + PlaceOf(line, packet + lane / 8 % 2));
#pragma unroll
      for (int f = 0; f < kWarpFragments; ++f) {
        Multiply<kDType>(&products[f][column / 2], rows[f], columns.x, columns.y);
        Multiply<kDType>(&products[f][column / 2 + 4], rows[f], columns.z, columns.w);
      }
    }
  }
}

template <DType kDType, int kColumns>
__global__ void __launch_bounds__(kThreads)
    PortableScanKernel(const __grid_constant__ FilterScan scan) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<SharedMemory<kColumns>*>(shared);
  const int first_column = blockIdx.x * kColumns;
  const int first_fragment = threadIdx.x / 32 * kWarpFragments;
  const int steps = static_cast<int>(CeilDiv(scan.corpus.width * SizeOf(kDType), kStageBytes));
  Sieve<kColumns, kWarps> sieve(scan, memory.sieve, first_column);

  for (int tile = blockIdx.y; tile < scan.tiles; tile += gridDim.y) {
    __syncthreads();  // the last tile's stages have been read
    float products[kWarpFragments][kColumns / 2] = {};
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      const int ahead = step + kStages - 1;
      if (step >= 0) AwaitOldestStage();
      FillStage<kColumns>(scan, scan.FirstRow(tile), first_column, ahead * kStageBytes,
                          memory.stages[ahead % kStages]);
      if (step >= 0) MultiplyStage<kDType, kColumns>(memory.stages[step % kStages], products);
    }
    // The fragments take turns in the first one's registers, which keeps one copy of the code.
    static_assert(kWarpFragments == 2);
#pragma unroll 1
    for (int fragment = first_fragment; fragment < first_fragment + 2; ++fragment) {
      sieve.Sift(tile, fragment, sieve.LoadNorms(tile, fragment), products[0]);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) products[0][i] = products[1][i];
    }
  }
  sieve.Finish();
}

template <int kColumns>
void LaunchWith(const FilterScan& scan, Context& context) {
  const DType dtype = scan.corpus.dtype;
  const auto kernel = dtype == DType::kFloat16    ? PortableScanKernel<DType::kFloat16, kColumns>
                      : dtype == DType::kBFloat16 ? PortableScanKernel<DType::kBFloat16, kColumns>
                                                  : PortableScanKernel<DType::kFloat32, kColumns>;
  // Blocks that read the same rows start together, and share them in L2.
  const dim3 grid(scan.state.columns / kColumns,
                  std::min(scan.tiles, kBlocksPerMultiprocessor * context.multiprocessors));
  static_assert(sizeof(SharedMemory<kColumns>) <= 64 << 10);
  context.Start(kernel, grid, kThreads, sizeof(SharedMemory<kColumns>), scan);
}

}  // namespace

void LaunchPortableScan(const FilterScan& scan, Context& context) {
  if (scan.state.columns == 16) return LaunchWith<16>(scan, context);
  if (scan.state.columns == 64) return LaunchWith<64>(scan, context);
  LaunchWith<kMaxBlockColumns>(scan, context);
}

}  // namespace vecreduce::kernels::cuda
