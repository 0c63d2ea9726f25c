// Answers a query within one block. It lists rows, its warps score them a batch at a time, and it
// keeps the best in shared memory as words that sort in the order of the results.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/rank.h"
#include "kernels/score/cuda/list_score.cuh"
#include "kernels/search/cuda/result_words.cuh"
#include "kernels/search/cuda/survivor_list.cuh"
#include "kernels/search/resolve.h"
#include "kernels/select/cuda/lowest_words.cuh"

namespace vecreduce::kernels::cuda {

// How a block works, and where things lie in its shared memory, which begins with the words.
struct BlockPlan {
  // A thread looks at this many cells between two barriers.
  static constexpr int kCellsAtOnce = 4;
  // Of cells. Fewer would lose more of the best rows to each other, and so set a lower bar.
  static constexpr int kGroupsPerResult = 3;

  ListShape shape;
  int cells;       // of a query, or 0 if there was no scan
  int capacity;    // of words: a multiple of 8, with room for a batch more than are ever kept
  int seeds;       // in sixteenths, for each result
  int budget;      // a query with more survivors is declined
  int room;        // of the list
  int table_bits;  // of a hash table of candidates, which takes the list's place
  int query_at;
  int scorers_at;
  int list_at;
  int bytes;
  uint32_t* tables = nullptr;  // for each block, where shared memory is too small
};

// Every thread of the block calls each method.
template <typename T>
class BlockResolver {
 public:
  using Word = ResultWord<T>;
  using Key = RankKeyOf<T>;
  using Scorer = ListScorer<T, /*kOneQuery=*/true>;

  struct Counts {
    int words;
    SurvivorList::Sizes listed;
    VectorRef vector;  // the query
    double inverse_norm;
  };

  __device__ BlockResolver(const Resolve& args, const BlockPlan& plan, Counts& counts,
                           std::byte* shared)
      : args_(args), plan_(plan), counts_(counts), shared_(shared) {}

  // Returns how many rows it listed, or -1 if the query must be declined. Without cells it lists
  // all of `columns`.
  __device__ __forceinline__ int Run(int line, int columns) {
    const int cells = plan_.cells;
    const bool bounded = cells > 0;
    if (bounded && !args_.HasBounds(line)) return -1;
    const Query query = args_.queries[line];
    const int k = static_cast<int>(std::min<int64_t>(query.search.k, columns));
    Begin(query);

    // Any first round scores the seeds, and each other the survivors among some more cells.
    bool seeding = bounded;
    int seen = 0;
    int all_listed = 0;
#pragma unroll 1
    do {
      int singles = columns;
      int listed = columns;
      if (bounded) {
        const float bar = BarOf<T>(plan_.shape.traits, args_.terms[line], query, worst_);
        const SurvivorList::Sizes found =
            seeding ? ListSeeds(line, cells, k, bar) : ListSurvivors(line, cells, bar, seen);
        singles = found.singles;
        listed = list().ColumnsIn(found);
        if (listed > plan_.budget - all_listed) return -1;
      }
      all_listed += listed;
#pragma unroll 1
      for (int done = 0; done < listed;) {
        const int each = min(32, (listed - done + warps() - 1) >> (__ffs(warps()) - 1));
        const int own = done + thread() / 32 * each + select::Lane();
        const int row = select::Lane() < each && own < listed ? RowOf(query, own, singles) : -1;
        done += each * warps();
        const T score =
            __any_sync(~0U, row >= 0) ? scorer().Score(counts_.vector, row) : PaddingScore<T>();
        Offer(score, row);
        const bool full = count_ + threads() > plan_.capacity && (done < listed || seen < cells);
        if (count_ >= k && (full || (seeding && done >= listed))) Tighten(k, full);
      }
      seeding = false;
    } while (seen < cells);

    Deliver(query, k);
    return all_listed;
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  __device__ static int warps() { return threads() / 32; }
  __device__ bool less_is_closer() const { return plan_.shape.traits.less_is_closer; }

  __device__ Cell* LineCells(int line) const {
    return args_.cells.data + int64_t{line} * plan_.cells;
  }
  __device__ Word* words() const { return reinterpret_cast<Word*>(shared_); }
  __device__ HeldQuery<T> held() const {
    return {reinterpret_cast<QueryChunk<T>*>(shared_ + plan_.query_at), &counts_.inverse_norm};
  }
  __device__ SurvivorList list() const {
    return {reinterpret_cast<uint32_t*>(shared_ + plan_.list_at), plan_.room, args_.cells};
  }
  __device__ uint32_t* table() const {
    return plan_.tables != nullptr ? plan_.tables + (size_t{blockIdx.x} << plan_.table_bits)
                                   : list().entries;
  }
  __device__ Scorer scorer() const {
    return {plan_.shape, args_.corpus,
            shared_ + plan_.scorers_at + thread() / 32 * Scorer::Bytes(plan_.shape), held()};
  }
  // Between batches, the scorers' memory is free. At the end, so is the list's.
  __device__ select::Spare spare() const {
    return {reinterpret_cast<int*>(shared_ + plan_.scorers_at), plan_.bytes - plan_.scorers_at};
  }

  __device__ __forceinline__ void Begin(const Query& query) {
    if (args_.listed) {
      auto* slots = reinterpret_cast<uint4*>(table());
#pragma unroll 1
      for (int i = thread(); i < 1 << (plan_.table_bits - 2); i += threads())
        slots[i] = {~0U, ~0U, ~0U, ~0U};
    }
    if (thread() == 0) {
      counts_.words = 0;
      counts_.listed = {};
      counts_.vector = query.vector();
    }
    held().Hold(plan_.shape, query.vector(), args_.corpus.width);
  }

  // It passes two barriers.
  __device__ __forceinline__ SurvivorList::Sizes Listed() const {
    __syncthreads();
    const SurvivorList::Sizes found = counts_.listed;
    __syncthreads();
    return found;
  }

  // Returns what Listed found, and lets the next entries begin a new list.
  __device__ __forceinline__ SurvivorList::Sizes Closed(SurvivorList::Sizes found) const {
    if (thread() == 0) counts_.listed = {};
    __syncthreads();
    return found;
  }

  // Lists the best columns of a few more than k of the best groups. Their words borrow the memory
  // of the others.
  __device__ __forceinline__ SurvivorList::Sizes ListSeeds(int line, int cells, int k, float bar) {
    auto* seeds = reinterpret_cast<uint64_t*>(shared_);
    const int groups = min(
        min((BlockPlan::kGroupsPerResult * k + threads() - 1) & -threads(), plan_.capacity), cells);
#pragma unroll 1
    for (int group = thread(); group < groups; group += threads()) {
      const Resolve::Seed seed = Resolve::SeedOf(LineCells(line), cells, group, groups);
      if (seed.bound >= bar) seeds[atomicAdd(&counts_.words, 1)] = WordOfSeed(seed);
    }
    __syncthreads();
    const int count = counts_.words;
    const int least = k * plan_.seeds / 16 + 1;
    const int most = least + least / 16 + 1;
    const uint64_t cut =
        count <= most ? ~uint64_t{0} : select::CutLowest(seeds, count, least, most, spare()).bound;
    select::ForEachInBlock(count, [&](int i) {
      if (seeds[i] > cut) return;
      list().entries[atomicAdd(&counts_.listed.singles, 1)] =
          Resolve::Take(LineCells(line), args_.cells, SeedOfWord(seeds[i]));
    });
    const SurvivorList::Sizes found = Listed();
    if (thread() == 0) counts_.words = 0;
    return Closed(found);
  }

  // Goes on from `seen` cells until they end or the list may fill up.
  __device__ __forceinline__ SurvivorList::Sizes ListSurvivors(int line, int cells, float bar,
                                                               int& seen) {
    constexpr int kAtOnce = BlockPlan::kCellsAtOnce;
    const Cell* line_cells = LineCells(line);
    SurvivorList::Sizes found;
#pragma unroll 1
    do {
      Cell loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = seen + i * threads() + thread();
        loaded[i] = slot < cells ? line_cells[slot] : Cell{kNoBound, kNoBound};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        list().Add(counts_.listed, seen + i * threads() + thread(), loaded[i], bar);
      seen += kAtOnce * threads();
      found = Listed();
    } while (seen < cells && found.singles + found.crowded + kAtOnce * threads() <= plan_.room);
    return Closed(found);
  }

  // The i-th row of the round, or -1 if the query may not match it or has it already.
  __device__ __forceinline__ int RowOf(const Query& query, int i, int singles) const {
    int64_t row = 0;
    if (args_.listed) {
      row = query.search.candidates[query.index * query.search.candidate_stride + i];
      if (row < 0 || row >= args_.corpus.count || !IsNew(static_cast<uint32_t>(row))) return -1;
    } else {
      const uint32_t column = plan_.cells == 0 ? i : list().At(i, singles);
      if (column >= args_.columns.count) return -1;
      row = args_.columns[column];
    }
    return query.Allows(row) ? static_cast<int>(row) : -1;
  }

  __device__ __forceinline__ bool IsNew(uint32_t row) const {
    const int bits = plan_.table_bits;
#pragma unroll 1
    for (uint32_t slot = row * 0x9e37'79b9U >> (32 - bits);;
         slot = (slot + 1) & ((1U << bits) - 1)) {
      const uint32_t taken = atomicCAS(table() + slot, ~0U, row);
      if (taken == ~0U || taken == row) return taken != row;
    }
  }

  // Adds a row to the words if it may be among the best.
  __device__ __forceinline__ void Offer(T score, int row) {
    const Word word = WordOfResult(score, row, less_is_closer());
    const bool wanted = !isnan(score) && select::KeyOf(word) <= worst_;
    if (wanted) words()[atomicAdd(&counts_.words, 1)] = word;
    count_ += __syncthreads_count(wanted);
  }

  // Notes a key that hardly more than k words reach, and with `drop`, keeps only those.
  __device__ __forceinline__ void Tighten(int k, bool drop) {
    const select::Cut<Word> cut = select::CutLowest(words(), count_, k, k + k / 32, spare());
    worst_ = min(worst_, select::KeyOf(cut.bound));
    if (!drop) return;
    select::DropAbove(words(), count_, cut.bound, counts_.words);
    count_ = cut.count;
  }

  __device__ __forceinline__ void Deliver(const Query& query, int k) {
    const Results<T> results(query, less_is_closer());
    select::RankLowest<T>(words(), count_, k, spare(),
                          [&](int rank, Word word) { results.Write(rank, word); });
    results.Pad(min(count_, k) + thread(), query.search.k, threads());
  }

  const Resolve& args_;
  const BlockPlan& plan_;
  Counts& counts_;
  std::byte* const shared_;
  int count_ = 0;        // of the words
  Key worst_ = ~Key{0};  // k rows are known to have this key or a lower one
};

}  // namespace vecreduce::kernels::cuda
