#include "server/ops/similarity/match_sorter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/core/running_sums.h"
#include "kernels/select/select.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {
namespace {

using kernels::MatchTally;

// Classes up to this one are sorted in the same launches. Longer lines want blocks of their own
// size, unless they are too few to fill a GPU.
constexpr int kLastShortClass = 4;
constexpr int64_t kFewLines = 512;
// Select takes at most this much scratch at a time, unless one line needs more.
constexpr int64_t kSelectBytes = kPassBytes / 2;

int64_t SelectBytesPerLine(const MatchTally::Class& lines, int64_t limit) {
  return kernels::SelectScratchBytes(lines.longest, 1, lines.longest, limit) + 1;
}

// Each launch takes as many of the tasks as there is scratch for.
void Select(device::Workspace& workspace, DType dtype, std::span<const kernels::SelectTask> tasks) {
  while (!tasks.empty()) {
    size_t count = 0;
    for (int64_t bytes = 0; count < tasks.size(); ++count) {
      const kernels::SelectTask& task = tasks[count];
      bytes += kernels::SelectScratchBytes(task.elements, task.vectors, task.length, task.k);
      if (count > 0 && bytes > kSelectBytes) break;
    }
    const device::Workspace::ScratchScope scope(workspace);
    workspace.Launch(kernels::Select{dtype, tasks.first(count)});
    tasks = tasks.subspan(count);
  }
}

}  // namespace

MatchSorter::MatchSorter(device::Workspace& workspace, DType score_dtype,
                         std::vector<Entry> entries)
    : workspace_(workspace), dtype_(score_dtype), entries_(std::move(entries)) {
  for (const Entry& entry : entries_) lines_ += entry.lines;
  // The first of the sums is the zero after the counts.
  const int64_t tally_words = std::ssize(entries_) * int64_t{sizeof(MatchTally) / sizeof(int64_t)};
  int64_t* zeros = workspace.Counters(tally_words + 2 * lines_ + 1);
  tallies_ = reinterpret_cast<MatchTally*>(zeros);
  counts_ = zeros + tally_words;
  sums_ = counts_ + lines_;
  places_ = workspace.Scratch<int64_t>(lines_);
  int64_t* counts = counts_;
  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    entry.list.row_bits = kernels::CeilLog2(entry.rows);
    entry.list.found = &tallies_[i].found;
    entry.list.counts = std::exchange(counts, counts + entry.lines);
  }
}

kernels::MatchLines MatchSorter::LinesOf(const Entry& entry) const {
  const int64_t first = entry.list.counts - counts_;
  return {entry.lines, entry.list.counts, places_ + first, sums_ + first};
}

void MatchSorter::Count() {
  std::vector<kernels::TallyMatchesTask> tasks;
  tasks.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    tasks.push_back({LinesOf(entry), entry.limit, tallies_ + tasks.size(), entry.short_lines,
                     entry.first_line});
  }
  LaunchEach(workspace_, tasks);
  const std::span<const MatchTally> tallies = workspace_.Read(tallies_, std::ssize(entries_));
  if (std::ranges::any_of(entries_, [](const Entry& entry) { return entry.stride == 0; }))
    workspace_.Launch(kernels::RunningSums{sums_, lines_ + 1});
  workspace_.Wait();
  for (size_t i = 0; i < entries_.size(); ++i) entries_[i].tally = tallies[i];
}

int64_t MatchSorter::ScratchBytes(const Entry& entry) const {
  int64_t matrices = 0;
  int64_t all = 0;
  int64_t most = kSelectBytes;
  for (const MatchTally::Class& lines : entry.tally.classes) {
    matrices += lines.lines * (12 + lines.longest * (8 + SizeOf(dtype_)));
    all += lines.lines * SelectBytesPerLine(lines, entry.limit);
    most = std::max(most, SelectBytesPerLine(lines, entry.limit));
  }
  return matrices + std::min(all, most);
}

void MatchSorter::Sort() {
  const device::Workspace::ScratchScope scope(workspace_);
  const auto sorted = [](const Entry& entry) {
    return entry.indices != nullptr && entry.complete();
  };
  int64_t vectors = 0;
  int64_t elements = 0;
  std::vector<MatchTally> tallies;
  for (Entry& entry : entries_) {
    if (!sorted(entry)) continue;
    for (MatchTally::Class& lines : entry.tally.classes) {
      lines.first_vector = std::exchange(vectors, vectors + lines.lines);
      lines.first_element = std::exchange(elements, elements + lines.lines * lines.longest);
    }
    tallies.push_back(entry.tally);
  }
  const MatchTally* tally = workspace_.Upload(tallies);
  auto* lengths = workspace_.Scratch<uint32_t>(vectors);
  auto* starts = workspace_.Scratch<int64_t>(vectors);
  const auto matrices = kernels::Ranking::In(workspace_, dtype_, 1, elements, elements);

  std::vector<kernels::LayOutMatchesTask> layouts;
  std::vector<kernels::PlaceMatchesTask> placings;
  std::array<std::vector<kernels::SelectTask>, MatchTally::kClasses> selects;
  for (const Entry& entry : entries_) {
    layouts.push_back({LinesOf(entry), sorted(entry) ? tally++ : nullptr, lengths, starts,
                       entry.stride, entry.offsets});
    if (!sorted(entry)) continue;
    placings.push_back(
        {entry.list, entry.tally.found, LinesOf(entry).places, matrices.scores, matrices.indices});
    for (int number = 0; number < MatchTally::kClasses; ++number) {
      const MatchTally::Class& lines = entry.tally.classes[number];
      const int64_t step =
          std::max<int64_t>(kSelectBytes / SelectBytesPerLine(lines, entry.limit), 1);
      for (int64_t first = 0; first < lines.lines; first += step) {
        const int64_t count = std::min(step, lines.lines - first);
        const int64_t element = lines.first_element + first * lines.longest;
        selects[vectors <= kFewLines ? 0 : std::max(number, kLastShortClass)].push_back(
            {.input = matrices.scores.From(element).data,
             .elements = count * lines.longest,
             .vectors = count,
             .length = lines.longest,
             .counts = lengths + lines.first_vector + first,
             .ids = matrices.indices + element,
             .id_limit = entry.rows,
             .k = std::min(entry.limit, lines.longest),
             .smallest = entry.less_is_closer,
             .values = entry.scores.data,
             .indices = entry.indices,
             .output_starts = starts + lines.first_vector + first});
      }
    }
  }
  LaunchEach(workspace_, layouts);
  LaunchEach(workspace_, placings);
  for (const std::vector<kernels::SelectTask>& tasks : selects) Select(workspace_, dtype_, tasks);
}

}  // namespace vecreduce::ops
