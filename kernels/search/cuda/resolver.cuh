// Answers a query within one block. It lists rows, its warps score them a batch at a time, and it
// keeps the best in shared memory as words that sort in the order of the results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/core/rank.h"
#include "kernels/score/cuda/list_score.cuh"
#include "kernels/search/cuda/cut.cuh"
#include "kernels/search/resolve.h"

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
  uint32_t* tables = nullptr;  // for each block, where shared memory is too small
};

// Every thread of the block calls each method.
template <typename T>
class Resolver {
 public:
  using Word = std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>;
  using Key = RankKeyOf<T>;

  // The list has single columns from its front, and crowded cells from its back.
  struct Counts {
    int words;
    int singles;
    int crowded;
    VectorRef vector;  // the query
    double inverse_norm;
    Cutter::Exchange exchange;
  };

  __device__ Resolver(const Resolve& args, const BlockPlan& plan, Counts& counts, std::byte* shared)
      : args_(args), plan_(plan), counts_(counts), shared_(shared), cutter_(counts.exchange) {}

  // Returns how many rows it listed, or -1 if the query must be declined. Without cells it lists
  // all of `columns`.
  __device__ __forceinline__ int Run(int line, int columns) {
    const int cells = plan_.cells;
    const bool bounded = cells > 0;
    if (bounded && !args_.HasBounds(line)) return -1;
    const Query query = args_.queries[line];
    const int k = static_cast<int>(std::min<int64_t>(query.k(), columns));
    const bool counts = query.search.counts();
    Begin(query);

    // Any first round scores the seeds, and each other the survivors among some more cells.
    bool seeding = bounded && !counts;
    int seen = 0;
    int all_listed = 0;
    int matches = 0;
#pragma unroll 1
    do {
      int singles = columns;
      int listed = columns;
      if (bounded) {
        const double score =
            worst_ == ~Key{0} ? query.search.threshold : ScoreOfKey<T>(worst_, less_is_closer());
        const float bar = Bar(plan_.shape.traits.dot_form, args_.terms[line], score);
        const int2 found =
            seeding ? ListSeeds(line, cells, k, bar) : ListSurvivors(line, cells, bar, seen);
        singles = found.x;
        listed = singles + found.y * args_.cells.columns;
        if (listed > plan_.budget - all_listed) return -1;
      }
      all_listed += listed;
#pragma unroll 1
      for (int done = 0; done < listed;) {
        const int each = min(32, (listed - done + warps() - 1) >> (__ffs(warps()) - 1));
        const int own = done + thread() / 32 * each + select::Lane();
        const int row = select::Lane() < each && own < listed ? RowOf(query, own, singles) : -1;
        done += each * warps();
        const T score = __any_sync(~0U, row >= 0)
                            ? Scorer().Score(counts_.vector, counts_.inverse_norm, row)
                            : PaddingScore<T>();
        const bool match = Reaches(less_is_closer(), score, query.search.threshold);
        // A query that only counts by now keeps no more words.
        Offer(match && !(counts && count_ > k), score, row);
        if (query.search.matches != nullptr) matches += __syncthreads_count(match);
        const bool full = count_ + threads() > plan_.capacity && (done < listed || seen < cells);
        if (!counts && count_ >= k && (full || (seeding && done >= listed)))
          Tighten(k, k + k / 32, full);
      }
      seeding = false;
    } while (seen < cells);

    if (thread() == 0) query.SetMatches(matches);
    if (!counts || matches <= k) Deliver(query, k);
    return all_listed;
  }

 private:
  static constexpr int kHalfBits = select::kHalfBits<Word>;
  // In the list, this says of a crowded cell's best column that it was a seed.
  static constexpr uint32_t kTaken = 1U << 31;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  __device__ static int warps() { return threads() / 32; }
  __device__ bool less_is_closer() const { return plan_.shape.traits.less_is_closer; }

  __device__ Cell* LineCells(int line) const {
    return args_.cells.data + int64_t{line} * plan_.cells;
  }
  __device__ Word* words() const { return reinterpret_cast<Word*>(shared_); }
  __device__ QueryChunk<T>* held() const {
    return reinterpret_cast<QueryChunk<T>*>(shared_ + plan_.query_at);
  }
  __device__ uint32_t* list() const { return reinterpret_cast<uint32_t*>(shared_ + plan_.list_at); }
  __device__ uint32_t* table() const {
    return plan_.tables != nullptr ? plan_.tables + (size_t{blockIdx.x} << plan_.table_bits)
                                   : list();
  }
  __device__ ListScorer<T> Scorer() const {
    return {plan_.shape, args_.corpus, held(),
            shared_ + plan_.scorers_at + thread() / 32 * ListScorer<T>::Bytes(plan_.shape)};
  }

  __device__ __forceinline__ void Begin(const Query& query) {
    HoldQuery(plan_.shape, query.vector(), args_.corpus.width, held());
    if (args_.listed) {
      auto* slots = reinterpret_cast<uint4*>(table());
#pragma unroll 1
      for (int i = thread(); i < 1 << (plan_.table_bits - 2); i += threads())
        slots[i] = {~0U, ~0U, ~0U, ~0U};
    }
    if (thread() == 0) {
      counts_.words = counts_.singles = counts_.crowded = 0;
      counts_.vector = query.vector();
    }
    __syncthreads();
    if (!plan_.shape.traits.needs_norms) return;
    if (thread() == 0) counts_.inverse_norm = InverseNormOf(held(), plan_.shape.chunks);
    __syncthreads();
  }

  // How many single columns and crowded cells the list has. It passes two barriers.
  __device__ __forceinline__ int2 Listed() const {
    __syncthreads();
    const int2 found = {counts_.singles, counts_.crowded};
    __syncthreads();
    return found;
  }

  // Returns what Listed found, and lets the next entries begin a new list.
  __device__ __forceinline__ int2 Closed(int2 found) const {
    if (thread() == 0) counts_.singles = counts_.crowded = 0;
    __syncthreads();
    return found;
  }

  // Lists the best columns of a few more than k of the best groups. Their words borrow the memory
  // of the others.
  __device__ __forceinline__ int2 ListSeeds(int line, int cells, int k, float bar) {
    auto* seeds = reinterpret_cast<uint64_t*>(shared_);
    const int groups = min(
        min((BlockPlan::kGroupsPerResult * k + threads() - 1) & -threads(), plan_.capacity), cells);
#pragma unroll 1
    for (int group = thread(); group < groups; group += threads()) {
      const Resolve::Seed seed = Resolve::SeedOf(LineCells(line), cells, group, groups);
      if (seed.bound < bar) continue;
      seeds[atomicAdd(&counts_.words, 1)] = uint64_t{RankKey(seed.bound, false)} << 32 | seed.slot;
    }
    __syncthreads();
    const int count = counts_.words;
    const int least = k * plan_.seeds / 16 + 1;
    const uint64_t cut = count <= least
                             ? ~uint64_t{0}
                             : cutter_.Cut(seeds, count, least, least + least / 16 + 1, false);
#pragma unroll 1
    for (int i = thread(); i < count; i += threads()) {
      const uint64_t word = seeds[i];
      const Resolve::Seed seed = {ScoreOfKey<float>(select::KeyOf(word), false),
                                  static_cast<int>(word)};
      if (word <= cut)
        list()[atomicAdd(&counts_.singles, 1)] = Resolve::Take(LineCells(line), args_.cells, seed);
    }
    const int2 found = Listed();
    if (thread() == 0) counts_.words = 0;
    return Closed(found);
  }

  // Goes on from `seen` cells until they end or the list may fill up.
  __device__ __forceinline__ int2 ListSurvivors(int line, int cells, float bar, int& seen) {
    constexpr int kAtOnce = BlockPlan::kCellsAtOnce;
    const Cell* line_cells = LineCells(line);
    int2 found;
#pragma unroll 1
    do {
      Cell loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = seen + i * threads() + thread();
        loaded[i] = slot < cells ? line_cells[slot] : Cell{kNoBound, kNoBound};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Cell cell = loaded[i];
        if (fmaxf(cell.first, cell.second) < bar) continue;
        const uint32_t best = BestColumn(args_.cells, seen + i * threads() + thread(), cell.first);
        const bool taken = cell.first < bar;
        if (cell.second < bar || (taken && args_.cells.columns == 2)) {
          list()[atomicAdd(&counts_.singles, 1)] = taken ? best ^ 1 : best;
        } else {
          list()[plan_.room - 1 - atomicAdd(&counts_.crowded, 1)] = taken ? best | kTaken : best;
        }
      }
      seen += kAtOnce * threads();
      found = Listed();
    } while (seen < cells && found.x + found.y + kAtOnce * threads() <= plan_.room);
    return Closed(found);
  }

  // The i-th row of the round, or -1 if the query may not match it or has it already.
  __device__ __forceinline__ int RowOf(const Query& query, int i, int singles) const {
    int64_t row = 0;
    if (args_.listed) {
      row = query.search.candidates[query.index * query.search.candidate_stride + i];
      if (row < 0 || row >= args_.corpus.count || !IsNew(static_cast<uint32_t>(row))) return -1;
    } else if (plan_.cells == 0) {
      row = args_.columns[i];
    } else if (i < singles) {
      row = args_.columns[list()[i]];
    } else {
      const uint32_t within = args_.cells.columns - 1;
      const uint32_t entry = list()[plan_.room - 1 - ((i - singles) >> __popc(within))];
      const uint32_t column = (entry & ~kTaken & ~within) | ((i - singles) & within);
      if ((column | kTaken) == entry || column >= args_.columns.count) return -1;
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

  __device__ __forceinline__ void Append(bool wanted, Word word) {
    if (wanted) words()[atomicAdd(&counts_.words, 1)] = word;
    count_ += __syncthreads_count(wanted);
  }

  // Adds a match to the words if it may be among the best.
  __device__ __forceinline__ void Offer(bool match, T score, int row) {
    const Key key = RankKey(score, less_is_closer());
    Append(match && key <= worst_, Word{key} << kHalfBits | static_cast<uint32_t>(row));
  }

  // Notes a key that from k to `most` words reach, and with `drop`, keeps only those.
  __device__ __forceinline__ void Tighten(int k, int most, bool drop) {
    const Word cut = cutter_.Cut(words(), count_, k, most, true);
    worst_ = select::KeyOf(cut);
    if (!drop) return;
    if (thread() == 0) counts_.words = 0;
    const int count = count_;
    count_ = 0;
    // A word moves only to a place that has been read.
#pragma unroll 1
    for (int first = 0; first < count; first += threads()) {
      const Word word = words()[min(first + thread(), count - 1)];
      __syncthreads();
      Append(first + thread() < count && word <= cut, word);
    }
  }

  __device__ __forceinline__ void Deliver(const Query& query, int k) {
    T* scores = static_cast<T*>(query.search.scores.data) + query.first_result();
    int64_t* indices = query.search.indices + query.first_result();
    const auto write = [&](int rank, Word word) {
      scores[rank] = ScoreOfKey<T>(select::KeyOf(word), less_is_closer());
      indices[rank] = static_cast<uint32_t>(word);
    };
    // Up to this many words, counting those before each beats a sorting network.
    const int few = min(max(threads(), 96), 192);
    const int most = k + k / 8 < few ? max(k + k / 8, 32) : min(1 << CeilLog2(k), k + k / 8);
    if (count_ > most + (k < few ? 16 : 0)) Tighten(k, most, true);
    if (count_ <= few) {
#pragma unroll 1
      for (int i = thread(); i < count_; i += threads()) {
        const int rank = RankAmong(words(), count_, words()[i]);
        if (rank < k) write(rank, words()[i]);
      }
    } else {
      // The network sees the words in another order, which differs only within eights.
      const select::SharedWords<Word> sorted = {words()};
      const int padded = (count_ + 7) & -8;
      if (count_ + thread() < padded) words()[count_ + thread()] = select::NoWord<Word>();
      __syncthreads();
      select::SortInBlock(sorted, padded);
#pragma unroll 1
      for (int rank = thread(); rank < min(count_, k); rank += threads()) write(rank, sorted[rank]);
    }
    if (query.search.matches != nullptr) return;
#pragma unroll 1
    for (int64_t rank = min(count_, k) + thread(), ranks = query.k(); rank < ranks;
         rank += threads()) {
      scores[rank] = PaddingScore<T>();
      indices[rank] = -1;
    }
  }

  const Resolve& args_;
  const BlockPlan& plan_;
  Counts& counts_;
  std::byte* const shared_;
  Cutter cutter_;
  int count_ = 0;        // of the words
  Key worst_ = ~Key{0};  // k rows are known to have this key or a lower one
};

}  // namespace vecreduce::kernels::cuda
