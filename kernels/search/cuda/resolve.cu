// Chooses the size of the blocks that resolve a query each.
#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/search/cuda/resolver.cuh"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels::cuda {
namespace {

// As many as a multiprocessor has registers for.
template <typename T>
constexpr int kMostThreads = sizeof(T) == 4 ? 1024 : 512;
constexpr int64_t kListedPerThread = 16;
constexpr int kStaticSharedBytes = 512;

template <typename T>
__global__ void __launch_bounds__(kMostThreads<T>, 1)
    ResolveKernel(const __grid_constant__ Resolve args,
                  const __grid_constant__ BlockMemory memory) {
  extern __shared__ uint4 shared[];
  __shared__ typename Resolver<T>::Counts counts;
  Resolver<T> resolver(args, memory, counts, shared);
  int64_t survivors = 0;
  for (int64_t line = blockIdx.x; line < args.queries.count(); line += gridDim.x) {
    const int found = resolver.Run(line);
    if (found < 0 && threadIdx.x == 0) args.Decline(line);
    survivors += max(found, 0);
  }
  if (threadIdx.x == 0 && args.tally != nullptr) AtomicAdd(args.tally->survivors, survivors);
}

template <typename T>
int ThreadsFor(const Resolve& args, int64_t k, int multiprocessors) {
  const int64_t chunks = CeilDiv(args.corpus.width, kChunkTerms);
  // A small k is ranked by a thread for each word. Queries that only count expect fewer.
  const int64_t kept = std::min(k + k / 3, args.survivors);
  const int64_t listed = args.listed ? 4 * args.survivors : args.survivors;
  const int64_t needed = std::max(
      {chunks / 4, k / 4, std::min<int64_t>(kept, 128), std::min<int64_t>(listed / 16, 256)});
  // Few queries get more threads than they need.
  const int64_t each = int64_t{multiprocessors} * kMostThreads<T> / args.queries.count();
  const int64_t useful = std::max(args.survivors * chunks / 2, args.cells.per_query() / 8);
  int bits = CeilLog2(std::max(needed, std::min(each, useful)));
  // Smaller blocks that all run at once beat a second round that is mostly idle.
  if (each < int64_t{1} << bits && 3 * each > int64_t{2} << bits) --bits;
  return 1 << std::clamp(bits, CeilLog2(32), CeilLog2(kMostThreads<T>));
}

// False if the card's shared memory is too small.
template <typename T>
bool ResolveInBlocks(const Resolve& args, Context& context) {
  constexpr int64_t kWordBytes = sizeof(typename Resolver<T>::Word);
  const int64_t k = std::min(args.k, args.columns.count);
  for (int threads = ThreadsFor<T>(args, k, context.multiprocessors); threads >= 32; threads /= 2) {
    BlockMemory memory = {ListShape(args.metric, args.corpus, threads)};
    const int64_t sum_bytes = memory.shape.sums * int64_t{sizeof(T)};
    const int64_t fitting =
        (context.max_shared_bytes - kStaticSharedBytes - sum_bytes) / kWordBytes / 8 * 8;
    if (fitting < k + k / 4 + threads) continue;
    const int64_t more = args.survivors < k ? k / 4 : k;
    memory.capacity = static_cast<int>(std::min(RoundUp(k + more + threads, 8), fitting));

    const int64_t room =
        args.cells.data == nullptr
            ? args.columns.count
            : std::max(args.survivors * Resolve::kSpare,
                       std::min(threads * kListedPerThread, Resolve::kMostListedOnChip));
    memory.room = static_cast<uint32_t>(room);
    memory.table_bits = args.listed ? CeilLog2(room + room / 2) + (room < 2 ? 1 : 0) : 0;
    const int64_t bytes = memory.capacity * kWordBytes + sum_bytes;
    const bool own_list = room > Resolve::kMostListedOnChip ||
                          bytes + 4 * room > context.max_shared_bytes - kStaticSharedBytes;
    const bool own_table = int64_t{4} << memory.table_bits > sum_bytes;
    const int64_t at_once = int64_t{context.multiprocessors} * kMostThreads<T> / threads;
    const int64_t blocks = std::min(args.queries.count(), at_once * (own_list ? 2 : 8));
    if (own_list) memory.lists = context.runner.Scratch<uint32_t>(blocks * room);
    if (own_table) memory.tables = context.runner.Scratch<uint32_t>(blocks << memory.table_bits);
    context.Start(ResolveKernel<T>, static_cast<unsigned>(blocks), threads,
                  static_cast<int>(bytes + (own_list ? 0 : 4 * room)), args, memory);
    return true;
  }
  return false;
}

}  // namespace
}  // namespace vecreduce::kernels::cuda

namespace vecreduce::kernels {

void Launch(const Resolve& args, cuda::Context& context) {
  const bool done = args.in_blocks && (ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32
                                           ? cuda::ResolveInBlocks<float>(args, context)
                                           : cuda::ResolveInBlocks<double>(args, context));
  if (!done) ResolveInMemory(args, context);
}

}  // namespace vecreduce::kernels
