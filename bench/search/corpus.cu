#include "bench/search/corpus.h"

namespace vecreduce::bench {
namespace {

template <typename T>
__global__ void FillKernel(T* matrix, const RowSource source) {
  for (int64_t column = threadIdx.x; column < source.width; column += blockDim.x) {
    matrix[blockIdx.x * source.width + column] = Cast<T>(source.Element(blockIdx.x, column));
  }
}

}  // namespace

void FillRows(void* matrix, DType dtype, int64_t rows, const RowSource& source,
              cudaStream_t stream) {
  constexpr int kThreads = 128;
  if (dtype == DType::kFloat16) {
    FillKernel<<<rows, kThreads, 0, stream>>>(static_cast<Float16*>(matrix), source);
  } else if (dtype == DType::kBFloat16) {
    FillKernel<<<rows, kThreads, 0, stream>>>(static_cast<BFloat16*>(matrix), source);
  } else {
    FillKernel<<<rows, kThreads, 0, stream>>>(static_cast<float*>(matrix), source);
  }
}

}  // namespace vecreduce::bench
