// Answers several queries with a small k within one warp. Each has a team of lanes, which reads its
// cells and keeps its best rows. The teams list their rows together, and the whole warp scores
// them.
#include "kernels/search/cuda/resolve_in_teams.h"

#include <algorithm>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/score/cuda/list_score.cuh"
#include "kernels/search/cuda/result_words.cuh"
#include "kernels/search/cuda/survivor_list.cuh"
#include "kernels/select/cuda/lowest_words.cuh"

namespace vecreduce::kernels::cuda {
namespace {

using select::Lane;

constexpr int kWarps = 4;         // of a block. They never meet
constexpr int kCellsAtOnce = 4;   // of a lane
constexpr int kRoom = 256;        // of the list
constexpr int kMostCells = 4096;  // of a query
constexpr int kColumnBits = 26;   // in the list, a column has its team's number above these

// How a warp works, and where things lie in its shared memory, which begins with the scorer's.
struct TeamPlan {
  ListShape shape;
  int lanes_log2;  // of a team
  int cells;       // of a query, or 0 if there was no scan
  int groups;      // of its cells
  int seeds;       // places in the list. The last is for a query that is among the rows itself
  int capacity;    // of a team's words. Room for k more follows them
  int pitch;       // from one team's words to the next one's
  int budget;      // a query with more survivors is declined
  int teams_at;
  int words_at;
  int list_at;
  int bytes;
};

// Every lane of the warp calls each method.
template <typename T>
class TeamResolver {
 public:
  using Word = ResultWord<T>;
  using Scorer = ListScorer<T, /*kOneQuery=*/false>;

  // What the other lanes must know of a team.
  struct alignas(16) Team {
    Word worst;  // k rows are known to have this word or a lower one
    const Search* search;
    int64_t index;
    int words;  // it passes the capacity when there is no room
    int listed;

    __device__ Query query() const { return {*search, index}; }
  };

  __device__ TeamResolver(const Resolve& args, const TeamPlan& plan, std::byte* shared)
      : args_(args), plan_(plan), shared_(shared) {}

  // For the queries from `first_line` on. Without cells it scores all of `columns`.
  __device__ __forceinline__ void Run(int first_line, int columns) {
    const int cells = plan_.cells;
    const bool exists = first_line + team() < args_.queries.count();
    const int line = exists ? first_line + team() : first_line;
    if (member() == 0) {
      const Query query = args_.queries[line];
      const bool open = exists && (cells == 0 || args_.HasBounds(line));
      own() = {select::NoWord<Word>(), &query.search, query.index, 0, open ? 0 : plan_.budget + 1};
    }
    if (Lane() == 0) sizes() = {};
    __syncwarp();

    // Any first round scores the seeds, and each other the survivors among some more cells.
    bool seeding = cells > 0;
    int seen = 0;
#pragma unroll 1
    do {
      int singles = 0;
      int listed = ((columns + lanes() - 1) >> plan_.lanes_log2) * 32;
      if (cells > 0) {
        const float bar = declined(own()) ? INFINITY
                                          : BarOf<T>(plan_.shape.traits, args_.terms[line],
                                                     own().query(), select::KeyOf(own().worst));
        Cell* const line_cells = args_.cells.data + int64_t{line} * cells;
        const SurvivorList::Sizes found =
            seeding ? ListSeeds(line_cells, bar) : ListSurvivors(line_cells, bar, seen);
        singles = found.singles;
        listed = list().ColumnsIn(found);
      }
      bool sorted = true;
#pragma unroll 1
      for (int done = 0; done < listed; done += 32) {
        const Pair pair = cells > 0 ? ListedPair(done + Lane(), singles, listed)
                                    : OwnPair(done / 32 * lanes() + member(), columns);
        T score = PaddingScore<T>();
        if (__any_sync(~0U, pair.row >= 0)) {
          const VectorRef query = {teams()[pair.team].query().vector().data, args_.query_dtype};
          score = Scorer(plan_.shape, args_.corpus, shared_).Score(query, pair.row);
        }
        Offer(pair, score, /*sort=*/done + 32 >= listed, sorted);
      }
      seeding = false;
    } while (seen < cells);
    Finish(line, exists);
  }

 private:
  struct Pair {
    int team;
    int row;  // or -1
  };

  __device__ int lanes() const { return 1 << plan_.lanes_log2; }
  __device__ int team() const { return Lane() >> plan_.lanes_log2; }
  __device__ int member() const { return Lane() & (lanes() - 1); }
  __device__ bool less_is_closer() const { return plan_.shape.traits.less_is_closer; }
  __device__ bool declined(const Team& team) const { return team.listed > plan_.budget; }

  __device__ Team* teams() const { return reinterpret_cast<Team*>(shared_ + plan_.teams_at); }
  __device__ Team& own() const { return teams()[team()]; }
  __device__ Word* WordsOf(int team) const {
    return reinterpret_cast<Word*>(shared_ + plan_.words_at) + team * plan_.pitch;
  }
  __device__ SurvivorList list() const {
    return {reinterpret_cast<uint32_t*>(shared_ + plan_.list_at), kRoom, args_.cells};
  }
  __device__ SurvivorList::Sizes& sizes() const {
    return *reinterpret_cast<SurvivorList::Sizes*>(list().entries + kRoom);
  }

  // Calls `visit` with this lane's share of the numbers below its team's `count`.
  __device__ __forceinline__ void ForEachInTeam(int count, const auto& visit) const {
#pragma unroll 1
    for (int i = member(); i < count; i += lanes()) visit(i);
    __syncwarp();
  }

  // Lists the best columns of each team's best groups. Their words borrow the memory of the others.
  __device__ __forceinline__ SurvivorList::Sizes ListSeeds(Cell* cells, float bar) const {
    auto* seeds = reinterpret_cast<uint64_t*>(WordsOf(team()));
    ForEachInTeam(plan_.groups, [&](int group) {
      seeds[group] = WordOfSeed(Resolve::SeedOf(cells, plan_.cells, group, plan_.groups));
    });
    const int wanted = static_cast<int>(args_.k + args_.k / 4) + (own().search->skips_self ? 1 : 0);
    int taken = 0;
    ForEachInTeam(plan_.groups, [&](int group) {
      const int rank = select::RankAmong(seeds, plan_.groups, seeds[group]);
      if (rank >= plan_.seeds) return;
      const Resolve::Seed seed = SeedOfWord(seeds[group]);
      const bool take = rank < wanted && seed.bound >= bar;
      taken += take ? 1 : 0;
      list().entries[team() * plan_.seeds + rank] =
          take ? Resolve::Take(cells, args_.cells, seed) | team() << kColumnBits
               : SurvivorList::kNoColumn;
    });
    Count(taken);
    return {plan_.seeds << (5 - plan_.lanes_log2), 0};
  }

  // Goes on from `seen` cells until they end or the list may fill up.
  __device__ __forceinline__ SurvivorList::Sizes ListSurvivors(const Cell* cells, float bar,
                                                               int& seen) const {
    SurvivorList::Sizes found;
    int added = 0;
#pragma unroll 1
    do {
      Cell loaded[kCellsAtOnce];
#pragma unroll
      for (int i = 0; i < kCellsAtOnce; ++i) {
        const int slot = seen + i * lanes() + member();
        loaded[i] = slot < plan_.cells ? cells[slot] : Cell{kNoBound, kNoBound};
      }
#pragma unroll
      for (int i = 0; i < kCellsAtOnce; ++i) {
        added += list().Add(sizes(), seen + i * lanes() + member(), loaded[i], bar,
                            team() << kColumnBits);
      }
      seen += kCellsAtOnce * lanes();
      __syncwarp();
      found = sizes();
      __syncwarp();
    } while (seen < plan_.cells && found.singles + found.crowded + 32 * kCellsAtOnce <= kRoom);
    if (Lane() == 0) sizes() = {};
    Count(added);
    return found;
  }

  __device__ __forceinline__ void Count(int listed) const {
    if (listed > 0) atomicAdd(&own().listed, listed);
    __syncwarp();
  }

  __device__ __forceinline__ Pair PairIfAllowed(int team, int64_t row) const {
    const bool wanted = !declined(teams()[team]) && teams()[team].query().Allows(row);
    return {team, wanted ? static_cast<int>(row) : -1};
  }

  __device__ __forceinline__ Pair ListedPair(int i, int singles, int listed) const {
    const uint32_t entry = i < listed ? list().At(i, singles) : SurvivorList::kNoColumn;
    const uint32_t column = entry & ((1U << kColumnBits) - 1);
    if (column >= args_.columns.count) return {0, -1};
    return PairIfAllowed(static_cast<int>(entry >> kColumnBits), args_.columns[column]);
  }

  // Without cells, each team goes through its own columns or candidates.
  __device__ __forceinline__ Pair OwnPair(int column, int columns) const {
    if (column >= columns) return {team(), -1};
    const Search& search = *own().search;
    const int64_t row = args_.listed
                            ? search.candidates[own().index * search.candidate_stride + column]
                            : args_.columns[column];
    return row >= 0 && row < args_.corpus.count ? PairIfAllowed(team(), row) : Pair{team(), -1};
  }

  // Whether a candidate is met for the first time, unless it has been dropped before.
  __device__ __forceinline__ bool IsNew(Pair pair, Word word, bool wanted) const {
    const unsigned same =
        __match_any_sync(~0U, int64_t{pair.team} << 32 | static_cast<uint32_t>(pair.row));
    wanted &= __ffs(static_cast<int>(same)) - 1 == Lane();
#pragma unroll 1
    for (int i = 0; wanted && i < teams()[pair.team].words; ++i)
      wanted = WordsOf(pair.team)[i] != word;
    __syncwarp();
    return wanted;
  }

  // Adds each lane's row to its team's words if it may be among the best. With `sort`, it leaves
  // all teams' words sorted.
  __device__ __forceinline__ void Offer(Pair pair, T score, bool sort, bool& sorted) const {
    Team& team = teams()[pair.team];
    const Word word = WordOfResult(score, pair.row, less_is_closer());
    bool pending = !isnan(score) && word < team.worst;
    if (args_.listed) pending = IsNew(pair, word, pending);
#pragma unroll 1
    while (true) {
      sorted &= !__any_sync(~0U, pending);
      const int place = pending ? atomicAdd(&team.words, 1) : 0;
      if (pending && place < plan_.capacity) WordsOf(pair.team)[place] = word;
      pending = place >= plan_.capacity;
      __syncwarp();
      if (sorted || !(sort || __any_sync(~0U, pending))) return;
      KeepBest();
      sorted = true;
      pending &= word < team.worst;
    }
  }

  // Sorts each team's words, and keeps k of them.
  __device__ __forceinline__ void KeepBest() const {
    Word* const words = WordsOf(team());
    Word* const best = words + plan_.capacity;
    const int count = min(own().words, plan_.capacity);
    const auto k = static_cast<int>(own().search->k);
    ForEachInTeam(count, [&](int i) {
      const int rank = select::RankAmong(words, count, words[i]);
      if (rank < k) best[rank] = words[i];
    });
    if (member() == 0) own().words = min(count, k);
    if (member() == 0 && count >= k) own().worst = best[k - 1];
    ForEachInTeam(min(count, k), [&](int i) { words[i] = best[i]; });
  }

  __device__ __forceinline__ void Finish(int line, bool exists) const {
    const bool answered = !declined(own());
    if (answered) {
      const Results<T> results(own().query(), less_is_closer());
#pragma unroll 1
      for (int rank = member(); rank < own().words; rank += lanes())
        results.Write(rank, WordsOf(team())[rank]);
      results.Pad(own().words + member(), own().search->k, lanes());
    }
    if (args_.tally == nullptr) return;
    if (exists && !answered && member() == 0) args_.Decline(line);
    __syncwarp();
    AtomicAddTogether(args_.tally->survivors, answered && member() == 0 ? own().listed : 0);
  }

  const Resolve& args_;
  const TeamPlan& plan_;
  std::byte* const shared_;
};

template <typename T>
__global__ void __launch_bounds__(32 * kWarps, (sizeof(T) == 4 ? 32 : 16) / kWarps)
    ResolveInTeamsKernel(const __grid_constant__ Resolve args,
                         const __grid_constant__ TeamPlan plan) {
  extern __shared__ uint4 shared[];
  const int64_t columns = args.column_count != nullptr ? *args.column_count : args.columns.count;
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const int first_line = (static_cast<int>(blockIdx.x) * kWarps + warp) << (5 - plan.lanes_log2);
  if (columns > args.columns.count || first_line >= args.queries.count()) return;
  TeamResolver<T>(args, plan, reinterpret_cast<std::byte*>(shared) + warp * plan.bytes)
      .Run(first_line, static_cast<int>(columns));
}

template <typename T>
void StartTeams(const Resolve& args, Context& context) {
  using Resolver = TeamResolver<T>;
  const auto k = static_cast<int>(args.k);
  TeamPlan plan = {ListShape(args.metric, args.corpus)};
  plan.cells = args.cells.data != nullptr ? static_cast<int>(args.cells.per_query()) : 0;
  // Small teams waste the least, but their warps must fill the card, and a query with much to do
  // should not keep the others waiting.
  const int64_t filling = int64_t{context.multiprocessors} * 16 * 32 / args.queries.count();
  const int64_t busy =
      std::max({args.k / 3, args.survivors * args.corpus.width / 400, int64_t{plan.cells / 32}});
  plan.lanes_log2 = std::clamp(CeilLog2(std::max(filling, busy)), 1, 4);
  const int lanes = 1 << plan.lanes_log2;
  const int teams = 32 / lanes;
  plan.groups = std::min<int>(RoundUp(2 * k, lanes), plan.cells);
  plan.seeds = std::min(k + k / 4 + 1, plan.groups);
  plan.capacity = std::max(plan.groups, k + std::max(k / 2, 2 * lanes));
  plan.pitch = (plan.capacity + k) | 1;
  plan.budget = args.Budget(32);
  plan.teams_at = Resolver::Scorer::Bytes(plan.shape);
  plan.words_at = plan.teams_at + teams * sizeof(typename Resolver::Team);
  plan.list_at = plan.words_at + teams * plan.pitch * sizeof(typename Resolver::Word);
  plan.bytes =
      static_cast<int>(RoundUp(plan.list_at + 4 * kRoom + sizeof(SurvivorList::Sizes), 16));
  context.Start(ResolveInTeamsKernel<T>, CeilDiv(args.queries.count(), kWarps * teams), 32 * kWarps,
                kWarps * plan.bytes, args, plan);
}

}  // namespace

bool ResolveInTeams(const Resolve& args, Context& context) {
  if (!Resolve::InTeams(args.queries.count(), args.k, args.survivors, args.corpus.width) ||
      args.cells.per_query() > kMostCells || args.columns.count >= (1 << kColumnBits) - 1) {
    return false;
  }
  const bool narrow = ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32;
  narrow ? StartTeams<float>(args, context) : StartTeams<double>(args, context);
  return true;
}

}  // namespace vecreduce::kernels::cuda
