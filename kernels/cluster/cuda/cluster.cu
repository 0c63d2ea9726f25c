// Merges in rounds while they pay: the whole card finds every cluster's nearest, and all pairs that
// are each other's nearest merge at once. That gives the same tree as merging the closest pair each
// time. When few pairs are mutual, one block finishes with the nearest-neighbour chain.
//
// The kernels decide for themselves which of the two is at work, and the others return at once.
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
constexpr int kPlantRows = 8;       // of threads

template <typename T>
__global__ void PlantKernel(const PlantRows<T> args) {
  constexpr int kSide = Forest<T>::kAlignment;
  __shared__ T square[kSide][kSide + 1];
  if (blockIdx.x < blockIdx.y) return;
  const Forest<T>& forest = args.forest;
  const int first_row = static_cast<int>(args.rows.begin) + blockIdx.y * kSide;
  const int first_column = static_cast<int>(args.rows.begin) + blockIdx.x * kSide;
  const int column = first_column + threadIdx.x;
  for (int i = threadIdx.y; i < kSide && first_row + i < forest.count; i += kPlantRows) {
    T* element = forest.row(first_row + i) + column;
    T distance = Forest<T>::kFar;
    if (column < forest.count && column != first_row + i) {
      distance = args.DistanceOf(*element);
    }
    *element = square[i][threadIdx.x] = distance;
  }
  if (first_row == first_column) {
    if (threadIdx.y == 0) forest.Plant(column);
    return;
  }
  __syncthreads();
  for (int j = threadIdx.y; j < kSide && first_column + j < forest.count; j += kPlantRows) {
    forest.row(first_column + j)[first_row + threadIdx.x] = square[threadIdx.x][j];
  }
}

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
  __shared__ int warp_pairs[kLoneThreads / 32];
  if (!InRounds(forest)) return;
  auto* merges = forest.merges + forest.progress->merges;
  int pairs = 0;
  for (int first = 0; first < forest.count; first += kLoneThreads) {
    const int slot = first + threadIdx.x;
    const bool alive = slot < forest.count && forest.born[slot] != Forest<T>::kGone;
    const int nearest = alive ? forest.readings[slot].nearest : 0;
    const bool leads = slot < nearest && forest.readings[nearest].nearest == slot;
    const unsigned leaders = __ballot_sync(~0U, leads);
    if (threadIdx.x % 32 == 0) warp_pairs[threadIdx.x / 32] = __popc(leaders);
    __syncthreads();
    int place = pairs + __popc(leaders & ((1U << threadIdx.x % 32) - 1));
    for (int warp = 0; warp < kLoneThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) place += warp_pairs[warp];
      pairs += warp_pairs[warp];
    }
    if (leads) {
      merges[place] = {slot, nearest, forest.readings[slot].distance, forest.sizes[slot],
                       forest.sizes[nearest]};
    }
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
void Launch(const PlantRows<T>& args, cuda::Context& context) {
  constexpr int kSide = Forest<T>::kAlignment;
  const dim3 grid(CeilDiv(args.forest.count - args.rows.begin, kSide),
                  CeilDiv(args.rows.size(), kSide));
  context.Start(cuda::PlantKernel<T>, grid, dim3(kSide, cuda::kPlantRows), 0, args);
}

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
template void Launch(const PlantRows<float>&, cuda::Context&);
template void Launch(const PlantRows<double>&, cuda::Context&);
template void Launch(const MergeSome<float>&, cuda::Context&);
template void Launch(const MergeSome<double>&, cuda::Context&);

}  // namespace vecreduce::kernels
