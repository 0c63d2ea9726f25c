// Merges in rounds while they pay: the whole card finds every cluster's nearest, and all pairs that
// are each other's nearest merge at once. That gives the same tree as merging the closest pair each
// time. When few pairs are mutual, one block finishes with the nearest-neighbour chain.
//
// The kernels decide for themselves which of the two is at work, and the others return at once.
#include <cub/block/block_scan.cuh>

#include "kernels/cluster/cluster.h"
#include "kernels/cluster/cluster_chain.h"
#include "kernels/cluster/cuda/cluster_rows.cuh"
#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/for_each.cuh"

namespace vecreduce::kernels {
namespace cuda {
namespace {

// When rounds stop. These can change the last bits of heights, and the order of ties. A round that
// merges a fixed share of the clusters keeps all the rounds' work quadratic.
constexpr int kMinRoundClusters = 64;
constexpr int kMinRoundPairs = 4;
constexpr int kMaxClustersPerPair = 256;

constexpr int kChainSteps = 2048;  // of one launch
constexpr int kRowThreads = 256;
constexpr int kLoneThreads = 1024;  // of the kernels that have one block

template <typename T>
__device__ bool InRounds(const Forest<T>& forest) {
  return forest.progress->rounds_stalled == 0 &&
         forest.count - forest.progress->merges >= kMinRoundClusters;
}

// A block for each slot.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) ReadRowsKernel(const Forest<T> forest) {
  if (!InRounds(forest) || forest.born[blockIdx.x] == Forest<T>::kGone) return;
  RowTeam<T, kRowThreads>(forest).Read(blockIdx.x, forest.progress->merges);
}

// Lists the round's merges after those already made, in the order of their slots.
template <typename T>
__global__ void __launch_bounds__(kLoneThreads) PairKernel(const Forest<T> forest) {
  if (!InRounds(forest)) return;
  auto* merges = forest.merges + forest.progress->merges;
  int pairs = 0;
  for (int first = 0; first < forest.count; first += kLoneThreads) {
    const int slot = first + threadIdx.x;
    const bool alive = slot < forest.count && forest.born[slot] != Forest<T>::kGone;
    const int nearest = alive ? forest.readings[slot].nearest : 0;
    const bool leads = slot < nearest && forest.readings[nearest].nearest == slot;
    int place = 0;
    int found = 0;
    cub::BlockScan<int, kLoneThreads, cub::BLOCK_SCAN_WARP_SCANS>().ExclusiveSum(leads, place,
                                                                                 found);
    if (leads) {
      merges[pairs + place] = {slot, nearest, forest.readings[slot].distance, forest.sizes[slot],
                               forest.sizes[nearest]};
    }
    pairs += found;
    __syncthreads();
  }
  if (threadIdx.x == 0) forest.progress->pairs = pairs;
}

// A block for each pair. The merges count as made one after another, so a row takes in those listed
// before its own, which it can do from what it holds, and learns of the others when it is next
// read.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) LinkRowsKernel(const Forest<T> forest) {
  if (!InRounds(forest) || blockIdx.x >= forest.progress->pairs) return;
  const auto* merges = forest.merges + forest.progress->merges;
  const auto merge = merges[blockIdx.x];
  T* kept = forest.row(merge.kept);
  const T* gone = forest.row(merge.gone);
  for (int j = threadIdx.x; j < forest.count; j += kRowThreads) {
    if (j == merge.kept || forest.born[j] == Forest<T>::kGone) continue;
    kept[j] = Linked(forest.linkage, merge, kept[j], gone[j], forest.sizes[j]);
  }
  __syncthreads();
  for (int p = threadIdx.x; p < blockIdx.x; p += kRowThreads) {
    const auto earlier = merges[p];
    kept[earlier.kept] = Linked(forest.linkage, earlier, kept[earlier.kept], kept[earlier.gone],
                                merge.kept_size + merge.gone_size);
  }
}

template <typename T>
__global__ void __launch_bounds__(kLoneThreads) EndRoundKernel(const Forest<T> forest) {
  if (!InRounds(forest)) return;
  const int first = forest.progress->merges;
  const int pairs = forest.progress->pairs;
  for (int index = first + threadIdx.x; index < first + pairs; index += kLoneThreads) {
    const auto merge = forest.merges[index];
    forest.Record(index, merge);
    forest.readings[merge.kept] = {index + 1, Forest<T>::kGone, Forest<T>::kFar};
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  forest.progress->merges = first + pairs;
  forest.progress->rounds_stalled =
      pairs < max(kMinRoundPairs, (forest.count - first) / kMaxClustersPerPair);
}

template <typename T>
__global__ void __launch_bounds__(kLoneThreads) ChainKernel(const Forest<T> forest) {
  if (InRounds(forest)) return;
  RowTeam<T, kLoneThreads> team(forest);
  FollowChain(forest, kChainSteps, team);
}

}  // namespace
}  // namespace cuda

template <typename T>
void Launch(const MergeSome<T>& args, cuda::Context& context) {
  const Forest<T>& forest = args.forest;
  if (forest.count >= cuda::kMinRoundClusters) {
    context.Start(cuda::ReadRowsKernel<T>, forest.count, cuda::kRowThreads, 0, forest);
    context.Start(cuda::PairKernel<T>, 1, cuda::kLoneThreads, 0, forest);
    context.Start(cuda::LinkRowsKernel<T>, forest.count / 2, cuda::kRowThreads, 0, forest);
    context.Start(cuda::EndRoundKernel<T>, 1, cuda::kLoneThreads, 0, forest);
  }
  context.Start(cuda::ChainKernel<T>, 1, cuda::kLoneThreads, 0, forest);
}

template void Launch(const ForEach<MeasureElementsTask>&, cuda::Context&);
template void Launch(const ForEach<PlantRowsTask<float>>&, cuda::Context&);
template void Launch(const ForEach<PlantRowsTask<double>>&, cuda::Context&);
template void Launch(const MergeSome<float>&, cuda::Context&);
template void Launch(const MergeSome<double>&, cuda::Context&);

}  // namespace vecreduce::kernels
