#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/copy_rows.h"
#include "kernels/core/cuda/context.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 16;

template <typename Word>
__global__ void CopyRowsKernel(CopyRowsArgs args) {
  const int64_t row_words = args.row_bytes / static_cast<int64_t>(sizeof(Word));
  const int64_t words = args.rows * row_words;
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t word = int64_t{blockIdx.x} * kThreads + threadIdx.x; word < words; word += stride) {
    const int64_t i = word / row_words;
    const int64_t column = word - i * row_words;
    const int64_t from = args.from_rows != nullptr ? args.from_rows[i] : i;
    const int64_t to = args.to_rows != nullptr ? args.to_rows[i] : i;
    reinterpret_cast<Word*>(args.to)[to * row_words + column] =
        reinterpret_cast<const Word*>(args.from)[from * row_words + column];
  }
}

template <typename Word>
void Start(const CopyRowsArgs& args, cuda::Context& context) {
  const int64_t words = args.rows * args.row_bytes / static_cast<int64_t>(sizeof(Word));
  const int64_t blocks = std::min(CeilDiv(words, kThreads),
                                  int64_t{context.multiprocessors} * kBlocksPerMultiprocessor);
  context.Start(CopyRowsKernel<Word>, static_cast<unsigned>(blocks), kThreads, 0, args);
}

}  // namespace

void Launch(const CopyRowsArgs& args, cuda::Context& context) {
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(args.from) |
                              reinterpret_cast<uintptr_t>(args.to) |
                              static_cast<uintptr_t>(args.row_bytes);
  if (alignment % sizeof(uint4) == 0) {
    Start<uint4>(args, context);
  } else if (alignment % sizeof(uint32_t) == 0) {
    Start<uint32_t>(args, context);
  } else {
    Start<uint8_t>(args, context);
  }
}

}  // namespace vecreduce::kernels
