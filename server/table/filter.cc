#include "server/table/filter.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "kernels/search/allowed.h"

namespace vecreduce::table {
namespace {

using kernels::Bitmap;
using kernels::FilterStep;
using kernels::FilterTask;

// What a table's rows and their deaths alone decide.
FilterTask LiveRowsOf(const WantedBitmap& wanted) {
  const Snapshot& table = *wanted.filter->table;
  FilterTask task = {.rows = table.rows, .bitmap_words = Bitmap::WordsFor(wanted.rows)};
  if (table.live_rows == table.rows) return task;
  task.died = reinterpret_cast<const int64_t*>(table.died->data);
  task.version = static_cast<int64_t>(table.version);
  return task;
}

// One of a batch's bitmaps. Those that compare equal have the same bits.
struct Distinct {
  FilterTask task;
  const Filter* filter;

  bool operator==(const Distinct& other) const {
    return task.HasLiveRowsOf(other.task) && task.bitmap_words == other.task.bitmap_words &&
           (filter == other.filter ||
            (filter->steps == other.filter->steps && filter->words == other.filter->words));
  }

  template <typename State>
  friend State AbslHashValue(State state, const Distinct& one) {
    for (const FilterStep& step : one.filter->steps) {
      state = State::combine(std::move(state), step.values, step.first, step.extent);
    }
    // The ends of long lists tell nearly all of them apart.
    const std::vector<uint64_t>& words = one.filter->words;
    if (!words.empty()) state = State::combine(std::move(state), words.front(), words.back());
    return State::combine(std::move(state), one.task.died, one.task.version, one.task.rows);
  }
};

// Waits for the device.
std::span<const uint32_t> Download(device::Workspace& workspace, const Filter& filter) {
  WantedBitmap wanted = {&filter, filter.table->rows};
  MakeBitmaps(workspace, {&wanted, 1});
  const auto bits = workspace.Read(wanted.bits, Bitmap::WordsFor(wanted.rows));
  workspace.Wait();
  return bits;
}

}  // namespace

FilterStep StepOn(const Column& column, FilterStep::Kind kind) {
  return {
      .kind = kind,
      .dtype = column.dtype,
      .values = column.values->data,
      .present = column.present ? reinterpret_cast<const uint8_t*>(column.present->data) : nullptr,
      .items = column.items ? reinterpret_cast<const int32_t*>(column.items->data) : nullptr};
}

void Filter::RequireValue(const Column& column) {
  if (!column.present) return;
  steps.push_back({.kind = FilterStep::Kind::kInterval,
                   .dtype = DType::kUint8,
                   .values = column.present->data,
                   .first = 1,
                   .extent = 254});
}

void Filter::RequireNonzero(const Column& column) {
  RequireValue(column);
  if (column.type != Type::kNumber) return RequireOneOf(column, {0}, /*negated=*/true);
  const double nan = std::numeric_limits<double>::quiet_NaN();
  RequireOneOf(column, {kernels::FilterKey(0.0), kernels::FilterKey(nan)}, /*negated=*/true);
}

void Filter::RequireInterval(const Column& column, uint64_t first, uint64_t extent) {
  FilterStep& step = steps.emplace_back(StepOn(column, FilterStep::Kind::kInterval));
  step.first = first;
  step.extent = extent;
  // A missing value is stored as zero, so mostly it fails the test anyway.
  const uint64_t zero = column.type == Type::kNumber ? kernels::FilterKey(0.0) : 0;
  if (zero - first > extent) step.present = nullptr;
}

void Filter::RequireOneOf(const Column& column, std::vector<uint64_t> keys, bool negated) {
  std::ranges::sort(keys);
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  if (keys.empty()) {
    steps.push_back({.kind = FilterStep::Kind::kNever});
  } else if (keys.size() == 1) {
    RequireInterval(column, keys.front(), 0);
  } else {
    FilterStep& step = steps.emplace_back(StepOn(column, FilterStep::Kind::kListed));
    step.first = words.size();
    step.extent = keys.size();
    words.insert(words.end(), keys.begin(), keys.end());
  }
  steps.back().negated = negated;
}

int64_t Filter::work_bytes() const {
  int64_t each_row = 0;
  for (const FilterStep& step : steps) {
    const bool quick = step.kind == FilterStep::Kind::kInterval || step.values == nullptr;
    each_row += quick ? 1 : 8 + 2 * kernels::CeilLog2(step.extent);
  }
  return each_row * table->rows;
}

void MakeBitmaps(device::Workspace& workspace, std::span<WantedBitmap> wanted) {
  absl::flat_hash_map<Distinct, int64_t> offsets;  // of each one's bitmap
  offsets.reserve(wanted.size());
  std::vector<int64_t> offset_of;
  offset_of.reserve(wanted.size());
  int64_t bitmap_words = 0;
  std::vector<FilterStep> steps;
  for (const WantedBitmap& one : wanted) {
    const auto [entry, added] = offsets.try_emplace({LiveRowsOf(one), one.filter}, bitmap_words);
    offset_of.push_back(entry->second);
    if (added) bitmap_words += entry->first.task.bitmap_words;
  }
  if (wanted.empty()) return;
  auto* bitmaps = workspace.Scratch<uint32_t>(bitmap_words + 1);
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i].bits = bitmaps + offset_of[i];

  std::vector<FilterTask> tasks;
  tasks.reserve(offsets.size());
  for (const auto& [distinct, offset] : offsets) {
    const Filter& filter = *distinct.filter;
    FilterTask& task = tasks.emplace_back(distinct.task);
    task.bitmap = bitmaps + offset;
    task.step_count = std::ssize(filter.steps);
    if (!filter.words.empty()) task.words = workspace.Upload(filter.words);
    steps.insert(steps.end(), filter.steps.begin(), filter.steps.end());
  }
  const FilterStep* next = steps.empty() ? nullptr : workspace.Upload(steps);
  for (FilterTask& task : tasks) task.steps = std::exchange(next, next + task.step_count);
  std::ranges::sort(tasks, {}, [](const FilterTask& task) {
    return std::tuple(task.bitmap_words, task.rows, task.version);
  });
  workspace.Launch(kernels::FilterRows{tasks});
}

int64_t CountRows(device::Workspace& workspace, const Filter& filter) {
  if (filter.steps.empty() || filter.table->live_rows == 0) return filter.table->live_rows;
  int64_t count = 0;
  for (const uint32_t bits : Download(workspace, filter)) count += std::popcount(bits);
  return count;
}

std::vector<int64_t> ListRows(device::Workspace& workspace, const Filter& filter, int64_t first,
                              int64_t limit) {
  std::vector<int64_t> rows;
  if (first >= filter.table->rows) return rows;
  const std::span<const uint32_t> bitmap = Download(workspace, filter);
  for (int64_t word = first / 32; word < std::ssize(bitmap); ++word) {
    for (uint32_t bits = bitmap[word]; bits != 0; bits &= bits - 1) {
      if (std::ssize(rows) >= limit) return rows;
      const int64_t row = word * 32 + std::countr_zero(bits);
      if (row >= first) rows.push_back(row);
    }
  }
  return rows;
}

}  // namespace vecreduce::table
