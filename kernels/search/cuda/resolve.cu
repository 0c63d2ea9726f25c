// Chooses the size of the blocks that resolve a query each.
#include <algorithm>
#include <bit>

#include "kernels/core/cuda/context.h"
#include "kernels/search/cuda/block_resolver.cuh"
#include "kernels/search/cuda/resolve_in_teams.h"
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
  __shared__ typename BlockResolver<T>::Counts counts;
  const int64_t columns = args.column_count != nullptr ? *args.column_count : args.columns.count;
  if (columns > args.columns.count) return;
  BlockResolver<T> resolver(args, plan, counts, reinterpret_cast<std::byte*>(shared));
  const int survivors = resolver.Run(static_cast<int>(blockIdx.x), static_cast<int>(columns));
  if (threadIdx.x != 0 || args.tally == nullptr) return;
  if (survivors < 0) return args.Decline(blockIdx.x);
  AtomicAdd(args.tally->survivors, survivors);
}

// The plan of blocks that have `most_bytes` of shared memory at most.
template <typename T>
struct Blocks {
  Blocks(const Resolve& args, int threads, int most_bytes)
      : plan{ListShape(args.metric, args.corpus)} {
    constexpr int kWordBytes = sizeof(typename BlockResolver<T>::Word);
    const auto k = static_cast<int>(std::min(args.k, args.columns.count));
    const auto expected = static_cast<int>(std::min<int64_t>(k, args.survivors));
    const bool bounded = args.cells.data != nullptr;
    plan.cells = bounded ? static_cast<int>(args.cells.per_query()) : 0;
    // Seeds beyond k raise the bar, and cost nothing where they would survive anyway.
    plan.seeds = 16 + static_cast<int>(
                          std::min<int64_t>(8 * (args.survivors - expected) / std::max(k, 1), 4));
    plan.budget = args.Budget(threads);
    plan.room = bounded ? std::max(2 * BlockPlan::kCellsAtOnce * threads, k + k / 2 + 4) : 0;
    plan.table_bits = args.listed ? std::max(CeilLog2(args.columns.count * 3 / 2), 2) : 0;

    const int query_bytes = plan.shape.chunks * sizeof(QueryChunk<T>);
    const int scorer_bytes = threads / 32 * BlockResolver<T>::Scorer::Bytes(plan.shape);
    const int table_bytes = 4 << plan.table_bits;
    const auto with_batch = [&](int words) {
      return static_cast<int>(RoundUp(words + threads, 8));
    };
    const int least = with_batch(k + k / 8);
    const int wanted = std::max(least, with_batch(bounded ? BlockPlan::kGroupsPerResult * expected
                                                          : expected + expected / 2));
    const int left = most_bytes - query_bytes - scorer_bytes;
    holds_table = args.listed && table_bytes <= std::min(256 * threads, left - wanted * kWordBytes);
    const int list_bytes = holds_table ? table_bytes : 4 * plan.room;
    plan.capacity = std::min(wanted, (left - list_bytes) / kWordBytes / 8 * 8);
    // Too few groups would set a low bar, which costs more than having fewer threads does.
    fits = plan.capacity >= (threads > 256 ? std::min(wanted, with_batch(2 * k)) : least);

    plan.query_at = plan.capacity * kWordBytes;
    plan.scorers_at = plan.query_at + query_bytes;
    plan.list_at = plan.scorers_at + scorer_bytes;
    const int ranking_bytes = select::Spare::Wanted(k, threads) - 2 * k;
    plan.bytes =
        std::max(plan.list_at + list_bytes, std::min(plan.scorers_at + ranking_bytes, most_bytes));
  }

  BlockPlan plan;
  bool fits;
  bool holds_table;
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
         Blocks<T>(args, threads, INT32_MAX).plan.bytes + 1024 > threads * bytes_each())
    threads *= 2;
  return threads;
}

template <typename T>
void ResolveInBlocks(const Resolve& args, Context& context) {
  for (int threads = ThreadsFor<T>(args, context.multiprocessors); threads >= 32; threads /= 2) {
    Blocks<T> blocks(args, threads, context.max_shared_bytes - kStaticSharedBytes);
    if (!blocks.fits) continue;
    if (args.listed && !blocks.holds_table) {
      blocks.plan.tables =
          context.runner.Scratch<uint32_t>(args.queries.count() << blocks.plan.table_bits);
    }
    context.Start(ResolveKernel<T>, static_cast<unsigned>(args.queries.count()), threads,
                  blocks.plan.bytes, args, blocks.plan);
    return;
  }
  context.Check(cudaErrorInvalidValue);  // the caller has not asked Resolve::FitsBlock
}

}  // namespace
}  // namespace vecreduce::kernels::cuda

namespace vecreduce::kernels {

void Launch(const Resolve& args, cuda::Context& context) {
  if (!args.in_blocks) return ResolveInMemory(args, context);
  if (cuda::ResolveInTeams(args, context)) return;
  if (ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32)
    return cuda::ResolveInBlocks<float>(args, context);
  cuda::ResolveInBlocks<double>(args, context);
}

}  // namespace vecreduce::kernels
