// A thread takes a block of the columns of one tile, and adds its groups one after another.
#include "kernels/group/segments.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/work_list.h"
#include "kernels/group/cpu/simd_tallies.h"

namespace vecreduce::kernels {
namespace {

using cpu::Cells;
using cpu::kBlockColumns;

constexpr int kTileElementBits = 16;
constexpr int64_t kLeastElementsForSimd = 48;

// A block of the columns of a group that tiles share.
struct Shared {
  std::mutex mutex;
  std::vector<uint64_t> tallies;
  int64_t rows = 0;  // that have been added
};

struct Walk {
  const SegmentsTask* task;
  int tile_bits;
  int64_t blocks;
  Shared* shared;  // [tiles, blocks]

  int64_t items() const {
    return CeilDiv(task->segments.places(), int64_t{1} << tile_bits) * blocks;
  }
};

template <typename T>
void AddRows(const SegmentsTask& task, const Portion& portion, const Cells& cells, T* tallies) {
  using Number = typename T::Number;
  const Summands& summands = task.summands;
  if ((portion.end - portion.begin) * cells.columns >= kLeastElementsForSimd) {
    return cpu::TallyWithSimd(task, portion, cells, tallies);
  }
  const bool weighted = T::kMayWeigh && summands.weights != nullptr;
  VisitValues<Number>(summands, [&](const auto* values) {
    for (int c = 0; c < cells.columns; ++c) {
      const int64_t column = cells.first_column + c;
      const auto center = task.CenterOf<T>(cells.first + c);
      T tally = {};
      for (int64_t row = portion.begin; row < portion.end; ++row) {
        const auto value = Cast<Number>(values[task.StoredRow(row) * summands.width + column]);
        const Number weight = weighted ? summands.WeightAt<Number>(task.Row(row), column) : 1;
        tally.Add(T::EntryOf(value, weight, center, summands.skip_nan), weighted);
      }
      tallies[c] = tally;
    }
  });
}

// Adds a portion to its group's shared tallies. The thread that adds the last gets the totals.
template <typename T>
bool Share(Shared& shared, const Portion& portion, int columns, bool weighted, T* tallies) {
  const std::scoped_lock lock(shared.mutex);
  const size_t bytes = columns * sizeof(T);
  shared.tallies.resize(bytes / sizeof(uint64_t));
  for (int c = 0; c < columns; ++c) {
    T earlier;
    std::memcpy(&earlier, &shared.tallies[c * sizeof(T) / sizeof(uint64_t)], sizeof(T));
    tallies[c].Merge(earlier, weighted);
  }
  std::memcpy(shared.tallies.data(), tallies, bytes);
  shared.rows += portion.end - portion.begin;
  return shared.rows == portion.group_rows;
}

template <typename T>
void Settle(const SegmentsTask& task, int64_t group, int64_t column) {
  const int64_t cell = group * task.summands.width + column;
  typename T::Exact sums[T::kSums] = {};
  double not_finite[T::kSums] = {};
  uint64_t count = 0;
  for (int64_t row = task.segments.Begin(group); row < task.segments.Begin(group + 1); ++row) {
    count += task.SplitElement<T>(
        row, column, cell, not_finite,
        [&](int sum, int limb, int amount) { sums[sum].limbs[limb] += amount; });
  }
  task.Settle<T>(sums, not_finite, count, cell);
}

template <typename T>
void AddTile(const Walk& walk, int64_t tile, int64_t block) {
  const SegmentsTask task = *walk.task;
  const bool weighted = task.summands.weights != nullptr;
  const int64_t first_column = block * kBlockColumns;
  const auto columns =
      static_cast<int>(std::min<int64_t>(kBlockColumns, task.summands.width - first_column));
  T tallies[kBlockColumns];
  // From the last group before the tile, which may reach into it.
  const int64_t first =
      std::max<int64_t>(task.segments.GroupsBefore(tile << walk.tile_bits) - 1, 0);
  const int64_t end = task.segments.GroupsBefore((tile + 1) << walk.tile_bits);
  for (int64_t group = first; group < end; ++group) {
    Portion portion;
    if (!portion.Find(task.segments, group, tile, walk.tile_bits)) continue;
    const Cells cells = {first_column, columns, group * task.summands.width + first_column};
    AddRows(task, portion, cells, tallies);
    if (portion.first_tile >= 0 && !Share(walk.shared[portion.first_tile * walk.blocks + block],
                                          portion, columns, weighted, tallies)) {
      continue;
    }
    for (int c = 0; c < columns; ++c) {
      if constexpr (T::kPass == Pass::kPlain) tallies[c].count = portion.group_rows;
      const bool settled =
          tallies[c].Finish(task.answers, cells.first + c, cells.first + c, weighted);
      if constexpr (!T::kWhole) {
        if (!settled) Settle<T>(task, group, first_column + c);
      }
    }
    if (block == 0 && task.answers.rows != nullptr) task.answers.rows[group] = portion.group_rows;
  }
}

}  // namespace

void Launch(const TallySegments& args, cpu::Context& context) {
  std::vector<Walk> walks;
  int64_t items = 0;
  for (const SegmentsTask& task : args.tasks) {
    const int64_t width = task.summands.width;
    walks.push_back({&task, kTileElementBits - CeilLog2(std::min<int64_t>(width, kBlockColumns)),
                     CeilDiv(width, kBlockColumns)});
    items += walks.back().items();
  }
  if (items == 0) return;
  std::vector<Shared> shared(items);
  Shared* next = shared.data();
  for (Walk& walk : walks) {
    walk.shared = next;
    next += walk.items();
  }
  const WorkList<Walk> work(context.runner, walks, [](const Walk& walk) { return walk.items(); });
  context.Start(items, [&](int64_t item, int /*worker*/) {
    const auto found = work[item];
    const Walk& walk = found.task;
    const SegmentsTask& task = *walk.task;
    VisitTally(task.summands.number, PassOf(task.summands, task.answers),
               [&]<typename T>(const T& /*type*/) {
                 AddTile<T>(walk, found.number / walk.blocks, found.number % walk.blocks);
               });
  });
}

}  // namespace vecreduce::kernels
