// A warp takes a slice of the columns of one tile. Its lanes form teams, each of which adds one
// group at a time: some lanes side by side for the columns, and as many such rows of lanes as the
// length of the tile's groups calls for.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/for_each.cuh"
#include "kernels/core/work_list.h"
#include "kernels/group/cuda/atomics.cuh"
#include "kernels/group/segments.h"

namespace vecreduce::kernels {
namespace {

using cuda::Atomic;

constexpr unsigned kAllLanes = 0xffff'ffffU;
constexpr int kLaneBits = 5;
constexpr int kLanes = 1 << kLaneBits;
constexpr int kWarps = 4;
constexpr int kWideColumns = 4;          // for each lane, where the width allows
constexpr int64_t kWarpsWanted = 24576;  // for a large task; several waves, so that none lags
constexpr int kLeastTileBitsPerLane = 5;
constexpr int kRowsPerLane = 16;      // what a team is sized for
constexpr int kMostRowsPerLane = 64;  // a group that has more waits for the whole warp
constexpr int kSettleThreads = 512;

struct Walk {
  SegmentsTask task;
  int column_bits;  // a row of lanes is 2^this long
  int tile_bits;
  int slices;
  int tally_words;
  int64_t tiles;

  int64_t* groups_before;  // [tiles + 1]
  // For groups that tiles share, at the first of those tiles.
  void* shared;       // tallies, [tiles, width]
  uint64_t* arrived;  // [tiles, slices]: the rows that have been added
  // The cells that are left to Settle. If there are more than the list holds, it takes all.
  uint64_t* unsettled;
  int64_t* list;
  int64_t list_size;

  // For ForEach, before the walk: finds each tile's groups, and clears what will be added to.
  __host__ __device__ int64_t items() const { return tiles * slices; }
  __device__ void Do(int64_t item) const {
    const int64_t tile = item / slices;
    const int64_t end = task.segments.GroupsBefore((tile + 1) << tile_bits);
    if (item % slices == 0) groups_before[tile + 1] = end;
    if (item == 0) groups_before[0] = *unsettled = 0;
    Portion last;
    last.Find(task.segments, end - 1, tile, tile_bits);
    if (last.first_tile != tile) return;
    arrived[item] = 0;
    const int64_t words = task.summands.width * tally_words;
    auto* const own = static_cast<uint64_t*>(shared) + tile * words;
    for (int64_t word = item % slices; word < words; word += slices) own[word] = 0;
  }
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Packed {
  T at[kCount];
};

// Applies `move` to each 32-bit word of a tally.
template <typename T, typename Move>
__device__ T MoveWords(const T& tally, const Move& move) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(tally);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = move(words[i], i);
  return std::bit_cast<T>(words);
}

// Loads every `step`-th of the `count` rows from `begin` on, as far as there is room. The places
// that are left over get zeros.
template <typename Number, int kAtOnce, int kColumns>
__device__ void LoadRows(const SegmentsTask& task, bool weighted, int64_t begin, int count,
                         int step, int64_t column, Number (&values)[kAtOnce][kColumns],
                         Number (&weights)[kAtOnce]) {
  const Summands& summands = task.summands;
  const auto load = [&](const auto& first_element_of) {
    VisitValues<Number>(summands, [&]<typename Stored>(const Stored* stored) {
      using Row = Packed<Stored, kColumns>;
      Row loaded[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i * step >= count) continue;
        loaded[i] = *reinterpret_cast<const Row*>(stored + column + first_element_of(i));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) values[i][c] = Cast<Number>(loaded[i].at[c]);
      }
    });
  };
  const int64_t width = summands.width;
#pragma unroll
  for (Number& weight : weights) weight = 1;
  if (task.order == nullptr && summands.take == nullptr && !weighted) {
    const int64_t stride = step * width;
    return load([&](int i) { return begin * width + i * stride; });
  }
  int64_t rows[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) rows[i] = begin + (i * step < count ? i * step : 0);
  const auto look_up = [&](const int64_t* in) {
    if (in == nullptr) return;
#pragma unroll
    for (int64_t& row : rows) row = __ldg(in + row);
  };
  look_up(task.order);
  if (weighted) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights[i] = summands.WeightAt<Number>(rows[i], column);
  }
  look_up(summands.take);
  load([&](int i) { return rows[i] * width; });
}

// Adds every `step`-th row from `begin` up to `end`.
template <typename T, int kColumns>
__device__ void AddRows(const SegmentsTask& task, int64_t group, int64_t begin, int64_t end,
                        int step, int64_t column, T (&tallies)[kColumns]) {
  using Number = typename T::Number;
  constexpr bool kPlainFloats = T::kPass == Pass::kPlain && std::is_same_v<Number, float>;
  constexpr int kAtOnce = (kColumns == 1 ? 8 : 4) * (kPlainFloats ? 2 : 1);
  const bool weighted = T::kMayWeigh && task.summands.weights != nullptr;
  const bool skip_nan = task.summands.skip_nan;
  const bool halves = task.summands.dtype == DType::kFloat16;
  Center<typename T::Real> centers[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    centers[c] = task.CenterOf<T>(group * task.summands.width + column + c);
  }
  for (int count = static_cast<int>(end - begin); count > 0; count -= kAtOnce * step) {
    Number values[kAtOnce][kColumns];
    Number weights[kAtOnce];
    LoadRows(task, weighted, end - count, count, step, column, values, weights);
    if constexpr (kPlainFloats) {
      if (halves) {  // a double adds a few of them exactly
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          double sum = values[0][c];
#pragma unroll
          for (int i = 1; i < kAtOnce; ++i) sum += values[i][c];
          tallies[c].sums[0].Add(sum);
        }
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i * step >= count) break;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        tallies[c].Add(T::EntryOf(values[i][c], weights[i], centers[c], skip_nan), weighted);
      }
    }
  }
}

// Adds a portion to its group's shared tallies. The warp that adds the last gets the totals.
template <typename T, int kColumns>
__device__ bool Share(const Walk& walk, const Portion& portion, int slice, int64_t column,
                      bool holds_tallies, T (&tallies)[kColumns]) {
  T* shared = static_cast<T*>(walk.shared) + portion.first_tile * walk.task.summands.width + column;
  const bool weighted = walk.task.summands.weights != nullptr;
  if (holds_tallies) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) shared[c].template Merge<Atomic>(tallies[c], weighted);
  }
  __threadfence();
  __syncwarp();
  uint64_t rows = portion.end - portion.begin;
  if (threadIdx.x % kLanes == 0) {
    rows += Atomic::Add(walk.arrived[portion.first_tile * walk.slices + slice], rows);
  }
  if (__shfl_sync(kAllLanes, rows, 0) != portion.group_rows || !holds_tallies) return false;
  __threadfence();
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    tallies[c] = MoveWords(tallies[c], [&](uint32_t /*own*/, int i) {
      return __ldcg(reinterpret_cast<const uint32_t*>(shared + c) + i);
    });
  }
  return true;
}

template <typename T, int kColumns>
__device__ void Finish(const Walk& walk, int64_t group, int64_t column, int64_t rows,
                       T (&tallies)[kColumns]) {
  const Answers answers = walk.task.answers;
  const int64_t cell = group * walk.task.summands.width + column;
  if (column == 0 && answers.rows != nullptr) answers.rows[group] = rows;
  const bool weighted = walk.task.summands.weights != nullptr;
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if constexpr (T::kPass == Pass::kPlain) tallies[c].count = rows;
    if (tallies[c].Finish(answers, cell + c, cell + c, weighted)) continue;
    const uint64_t place = Atomic::Add(*walk.unsettled, 1);
    if (place < walk.list_size) walk.list[place] = cell + c;
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kWarps* kLanes, T::kPass == Pass::kSpread && kColumns > 1 ? 3 : 4)
    AddGroups(WorkList<Walk> blocks) {
  cuda::AwaitPrevious();
  const auto block = blocks[blockIdx.x];
  const Walk& walk = block.task;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const auto warp = static_cast<uint32_t>(block.number * kWarps + threadIdx.x / kLanes);
  const int64_t tile = warp / walk.slices;
  if (tile >= walk.tiles) return;
  const int slice = static_cast<int>(warp % walk.slices);
  const int column_bits = walk.column_bits;
  const int64_t column =
      ((int64_t{slice} << column_bits) + (lane & ((1 << column_bits) - 1))) * kColumns;
  const bool has_column = column < walk.task.summands.width;

  // From the last group before the tile, which may reach into it.
  int64_t first = max(walk.groups_before[tile] - 1, int64_t{0});
  const int64_t end = walk.groups_before[tile + 1];
  const int64_t tile_places = min(int64_t{1} << walk.tile_bits, walk.task.segments.places());
  const int row_bits = CeilLog2(tile_places / kRowsPerLane) - CeilLog2(end - first);
  const int small_team_bits = min(column_bits + max(row_bits, 0), kLaneBits);

  // Each round is for the teams' next groups, or for one that was too long for its team.
  for (unsigned waiting = 0; first < end;) {
    const bool whole_warp = waiting != 0 || small_team_bits == kLaneBits;
    const int team_bits = whole_warp ? kLaneBits : small_team_bits;
    const int member = lane & ((1 << team_bits) - 1);
    const int step = 1 << (team_bits - column_bits);
    const int64_t group = first + ((waiting != 0 ? __ffs(waiting) - 1 : lane) >> small_team_bits);
    Portion portion;
    bool busy = group < end && portion.Find(walk.task.segments, group, tile, walk.tile_bits);
    if (whole_warp) {
      waiting &= waiting - 1;
    } else {
      const bool too_long = portion.group_rows > kMostRowsPerLane * step || portion.first_tile >= 0;
      waiting = __ballot_sync(kAllLanes, busy && too_long && member == 0);
      busy &= !too_long;
    }
    if (waiting == 0) first += kLanes >> small_team_bits;

    T tallies[kColumns] = {};
    if (busy && has_column) {
      AddRows(walk.task, group, portion.begin + (member >> column_bits), portion.end, step, column,
              tallies);
    }
    for (int flip = 1 << column_bits; flip < 1 << team_bits; flip *= 2) {
#pragma unroll
      for (T& tally : tallies) {
        const T other = MoveWords(tally, [&](uint32_t word, int /*i*/) {
          return __shfl_xor_sync(kAllLanes, word, flip);
        });
        tally.Merge(other, walk.task.summands.weights != nullptr);
      }
    }
    bool finishes = busy && has_column && member >> column_bits == 0;
    if (busy && portion.first_tile >= 0) {
      finishes = Share(walk, portion, slice, column, finishes, tallies);
    }
    if (finishes) Finish(walk, group, column, portion.group_rows, tallies);
  }
}

__host__ __device__ int64_t SettleBlocks(const Walk& walk) {
  const int64_t elements = walk.task.summands.rows * walk.task.summands.width;
  return std::clamp<int64_t>(std::min(elements / 4096, walk.task.cells()), 1, 512);
}

// A block at a time adds each unsettled cell again, exactly.
template <typename T>
__global__ void __launch_bounds__(kSettleThreads) Settle(WorkList<Walk> blocks) {
  constexpr int kLimbs = T::Exact::kLimbs;
  static_assert(kLimbs <= kSettleThreads);
  __shared__ typename T::Exact sums[T::kSums];
  __shared__ int32_t narrow[T::kSums][kLimbs];
  __shared__ double not_finite[T::kSums];
  __shared__ uint64_t count;
  cuda::AwaitPrevious();
  const auto block = blocks[blockIdx.x];
  const Walk& walk = block.task;
  const SegmentsTask& task = walk.task;
  const bool listed = *walk.unsettled <= walk.list_size;
  const int64_t cells = listed ? *walk.unsettled : task.cells();
  const unsigned own = threadIdx.x;
  for (int64_t i = block.number; i < cells; i += SettleBlocks(walk)) {
    const int64_t cell = listed ? walk.list[i] : i;
    const int64_t group = cell / task.summands.width;
    for (int sum = 0; own < kLimbs && sum < T::kSums; ++sum) {
      sums[sum].limbs[own] = narrow[sum][own] = 0;
    }
    if (own < T::kSums) not_finite[own] = 0;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    uint64_t own_count = 0;
    double own_not_finite[T::kSums] = {};
    const int64_t end = task.segments.Begin(group + 1);
    for (int64_t row = task.segments.Begin(group) + threadIdx.x; row < end; row += kSettleThreads) {
      own_count +=
          task.SplitElement<T>(row, cell - group * task.summands.width, cell, own_not_finite,
                               [&](int sum, int limb, int32_t amount) {
                                 if (cuda::AddNarrow(narrow[sum][limb], amount) >= 0) return;
                                 Atomic::Add(reinterpret_cast<uint64_t&>(sums[sum].limbs[limb]),
                                             cuda::LostByWrapping(amount));
                               });
    }
    if (own_count != 0) Atomic::Add(count, own_count);
    for (int sum = 0; sum < T::kSums; ++sum) {
      if (own_not_finite[sum] != 0) Atomic::Add(not_finite[sum], own_not_finite[sum]);
    }
    __syncthreads();
    for (int sum = 0; own < kLimbs && sum < T::kSums; ++sum)
      sums[sum].limbs[own] += narrow[sum][own];
    __syncthreads();
    if (threadIdx.x == 0) task.Settle<T>(sums, not_finite, count, cell);
    __syncthreads();
  }
}

int ColumnsPerLane(const SegmentsTask& task) {
  const Summands& summands = task.summands;
  const bool one_weight = summands.weights == nullptr || summands.weights_per_row;
  const bool wide = summands.number == DType::kFloat32 && summands.width % kWideColumns == 0;
  return wide && one_weight ? kWideColumns : 1;
}

Walk Plan(const SegmentsTask& task, int columns_per_lane) {
  Walk walk = {task};
  const int64_t lanes = task.summands.width / columns_per_lane;
  walk.column_bits = std::min(CeilLog2(lanes), kLaneBits);
  walk.slices = static_cast<int>(CeilDiv(lanes, kLanes));
  const int64_t places = task.segments.places();
  // Rows within a tile are counted in 32 bits.
  walk.tile_bits = std::clamp(CeilLog2(places * walk.slices / kWarpsWanted),
                              kLeastTileBitsPerLane + kLaneBits - walk.column_bits, 29);
  walk.tiles = CeilDiv(places, int64_t{1} << walk.tile_bits);
  walk.list_size = CeilDiv(task.cells(), 32) + std::min<int64_t>(task.cells(), 32);
  return walk;
}

template <typename T, int kColumns>
void Run(std::vector<Walk>& walks, cuda::Context& context) {
  for (Walk& walk : walks) {
    const Segments& segments = walk.task.segments;
    const int64_t longest = segments.offsets != nullptr ? segments.rows : segments.length;
    const int64_t shared_tiles = longest > int64_t{1} << walk.tile_bits ? walk.tiles : 0;
    walk.tally_words = sizeof(T) / sizeof(uint64_t);
    walk.groups_before = context.runner.Scratch<int64_t>(walk.tiles + 1 + walk.list_size);
    walk.list = walk.groups_before + walk.tiles + 1;
    walk.unsettled = context.runner.Scratch<uint64_t>(
        1 + shared_tiles * (walk.slices + walk.task.summands.width * walk.tally_words));
    walk.arrived = walk.unsettled + 1;
    walk.shared = walk.arrived + shared_tiles * walk.slices;
  }
  const WorkList<Walk> adding(context.runner, walks,
                              [](const Walk& walk) { return CeilDiv(walk.items(), kWarps); });
  const WorkList<Walk> settling(context.runner, walks, SettleBlocks);
  Launch(ForEach<Walk>{walks}, context);
  context.StartEarly(AddGroups<T, kColumns>, static_cast<unsigned>(adding.items), kWarps * kLanes,
                     adding);
  if constexpr (!T::kWhole) {
    context.StartEarly(Settle<T>, static_cast<unsigned>(settling.items), kSettleThreads, settling);
  }
}

}  // namespace

void Launch(const TallySegments& args, cuda::Context& context) {
  std::map<std::tuple<DType, Pass, int>, std::vector<Walk>> kinds;
  for (const SegmentsTask& task : args.tasks) {
    const int columns = ColumnsPerLane(task);
    kinds[{task.summands.number, PassOf(task.summands, task.answers), columns}].push_back(
        Plan(task, columns));
  }
  for (auto& kind : kinds) {
    VisitTally(std::get<DType>(kind.first), std::get<Pass>(kind.first), [&]<typename T>(const T&) {
      if constexpr (std::is_same_v<typename T::Number, float>) {
        if (std::get<int>(kind.first) > 1) return Run<T, kWideColumns>(kind.second, context);
      }
      Run<T, 1>(kind.second, context);
    });
  }
}

}  // namespace vecreduce::kernels
