// CUB is slow to compile, so this is its one instantiation.
#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/core/cuda/sort_pairs.h"

namespace vecreduce::kernels::cuda {

void SortPairs(Pairs& pairs, Pairs& spare, uint32_t count, int bits, Context& context) {
  cub::DoubleBuffer<uint32_t> keys(pairs.keys, spare.keys);
  cub::DoubleBuffer<uint32_t> payloads(pairs.payloads, spare.payloads);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    context.Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, payloads, count, 0, bits,
                                                  context.stream));
  };
  sort(nullptr);  // only sets `bytes`
  if (context.error != cudaSuccess) return;
  std::byte* scratch = context.runner.ScratchBytes(bytes);
  context.runner.BeginLaunch();
  sort(scratch);
  pairs = {keys.Current(), payloads.Current()};
  spare = {keys.Alternate(), payloads.Alternate()};
}

}  // namespace vecreduce::kernels::cuda
