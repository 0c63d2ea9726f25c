// Chooses the size of the blocks that resolve a query each.
#include <algorithm>
#include <bit>

#include "kernels/core/cuda/context.h"
#include "kernels/search/cuda/resolver.cuh"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels::cuda {
namespace {

// As many as a multiprocessor has registers for.
template <typename T>
constexpr int kMostThreads = sizeof(T) == 4 ? 1024 : 512;
constexpr int kStaticSharedBytes = 512;
template <typename T>
__global__ void __launch_bounds__(kMostThreads<T>, 1)
    ResolveKernel(const __grid_constant__ Resolve args, const __grid_constant__ BlockPlan plan) {
  extern __shared__ uint4 shared[];
  __shared__ typename Resolver<T>::Counts counts;
  const int64_t columns = args.column_count != nullptr ? *args.column_count : args.columns.count;
  if (columns > args.columns.count) return;
  Resolver<T> resolver(args, plan, counts, reinterpret_cast<std::byte*>(shared));
  const int survivors = resolver.Run(static_cast<int>(blockIdx.x), static_cast<int>(columns));
  if (threadIdx.x != 0 || args.tally == nullptr) return;
  if (survivors < 0) return args.Decline(blockIdx.x);
  AtomicAdd(args.tally->survivors, survivors);
}

template <typename T>
struct Blocks {
  Blocks(const Resolve& args, int threads)
      : threads(threads), plan{ListShape(args.metric, args.corpus)} {
    const int64_t k = std::min(args.k, args.columns.count);
    const int64_t expected = std::min(k, args.survivors);
    const bool bounded = args.cells.data != nullptr;
    plan.cells = bounded ? static_cast<int>(args.cells.per_query()) : 0;
    // Seeds beyond k raise the bar, and cost nothing where they would survive anyway.
    plan.seeds = 16 + static_cast<int>(std::min<int64_t>(
                          8 * (args.survivors - expected) / std::max<int64_t>(k, 1), 4));
    const int64_t grouped =
        bounded ? BlockPlan::kGroupsPerResult * expected : expected + expected / 2;
    plan.capacity =
        static_cast<int>(RoundUp(std::max(k + k / 8, std::min(grouped, k + 8192)) + threads, 8));

    // What a block scores in about 0.1 ms holds nobody up, unless it is much of a large corpus.
    const int64_t quick = (int64_t{threads} << 14) / std::max<int64_t>(args.corpus.width, 64);
    plan.budget = static_cast<int>(std::min<int64_t>(
        std::max(args.survivors * Resolve::kSpare,
                 std::min(quick, std::max<int64_t>(args.columns.count / 8, 2048))),
        1 << 30));
    plan.room = bounded ? static_cast<int>(std::max<int64_t>(2 * BlockPlan::kCellsAtOnce * threads,
                                                             k + k / 2 + 4))
                        : 0;
    plan.table_bits = args.listed ? std::max(CeilLog2(args.columns.count * 3 / 2), 2) : 0;

    plan.query_at = plan.capacity * sizeof(typename Resolver<T>::Word);
    plan.scorers_at = plan.query_at + plan.shape.chunks * sizeof(QueryChunk<T>);
    plan.list_at = plan.scorers_at + threads / 32 * ListScorer<T>::Bytes(plan.shape);
    holds_table = args.listed && 4 << plan.table_bits <= 256 * threads;
    bytes = plan.list_at + (holds_table ? 4 << plan.table_bits : 4 * plan.room);
  }

  int threads;
  BlockPlan plan;
  bool holds_table;
  int bytes;
};

template <typename T>
int ThreadsFor(const Resolve& args, int multiprocessors) {
  // Small blocks waste the least, so a query gets no more threads than fill the card. Long lines of
  // cells want a few warps all the same.
  const int64_t chunks = CeilDiv(args.corpus.width, kChunkTerms);
  const int64_t cells = args.cells.per_query();
  const int64_t each = int64_t{multiprocessors} * kMostThreads<T> / args.queries.count();
  const int64_t useful = std::max(args.survivors * chunks / 2, cells / 4);
  const int64_t wanted = std::max(std::min(each, useful), std::min<int64_t>(cells / 12, 128));
  auto threads =
      static_cast<int>(std::bit_floor(std::clamp<uint64_t>(wanted, 32, kMostThreads<T>)));
  // Shared memory must leave room for most warps, and for all where each would have much to do.
  const auto bytes_each = [&] {
    return ((args.survivors < 2 * threads ? 352 : 220) << 10) / kMostThreads<T>;
  };
  while (threads < kMostThreads<T> &&
         Blocks<T>(args, threads).bytes + 1024 > threads * bytes_each())
    threads *= 2;
  return threads;
}

// False if the card's shared memory is too small.
template <typename T>
bool ResolveInBlocks(const Resolve& args, Context& context) {
  for (int threads = ThreadsFor<T>(args, context.multiprocessors); threads >= 32; threads /= 2) {
    Blocks<T> blocks(args, threads);
    if (blocks.bytes > context.max_shared_bytes - kStaticSharedBytes) continue;
    if (args.listed && !blocks.holds_table) {
      blocks.plan.tables =
          context.runner.Scratch<uint32_t>(args.queries.count() << blocks.plan.table_bits);
    }
    context.Start(ResolveKernel<T>, static_cast<unsigned>(args.queries.count()), threads,
                  blocks.bytes, args, blocks.plan);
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
