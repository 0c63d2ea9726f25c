#include "kernels/select/select.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/work_list.h"
#include "kernels/select/select_parts.h"

namespace vecreduce::kernels {
namespace {

using select::CutTask;
using select::Entry;
using select::Part;

constexpr int64_t kTileElements = 32 << 10;
constexpr int64_t kPartsPerThread = 4;

// Keeps the k lowest entries that it is offered.
class Selector {
 public:
  static int64_t Capacity(int64_t k) { return 2 * k; }

  Selector(Entry* buffer, int64_t k) : buffer_(buffer), k_(k) {}

  // Entries from this one on can no longer be among the best.
  const Entry& bound() const { return bound_; }

  void Offer(const Entry& entry) {
    if (!(entry < bound_)) return;
    if (k_ <= kMostKeptSorted) return Insert(entry);
    buffer_[count_++] = entry;
    if (count_ == Capacity(k_)) Shrink();
  }

  // Calls `write(rank, entry)` for each rank below `ranks`.
  template <typename Write>
  void Finish(int64_t ranks, const Write& write) {
    if (k_ > kMostKeptSorted) {
      if (count_ > k_) Shrink();
      std::sort(buffer_, buffer_ + count_);
    }
    for (int64_t rank = 0; rank < ranks; ++rank) {
      write(rank, rank < count_ ? buffer_[rank] : Entry::None());
    }
  }

 private:
  static constexpr int64_t kMostKeptSorted = 32;

  void Insert(const Entry& entry) {
    int64_t at = count_ < k_ ? count_++ : k_ - 1;
    for (; at > 0 && entry < buffer_[at - 1]; --at) buffer_[at] = buffer_[at - 1];
    buffer_[at] = entry;
    if (count_ == k_) bound_ = buffer_[k_ - 1];
  }

  void Shrink() {
    std::nth_element(buffer_, buffer_ + k_ - 1, buffer_ + count_);
    count_ = k_;
    bound_ = buffer_[k_ - 1];
  }

  Entry* buffer_;
  int64_t k_;
  int64_t count_ = 0;
  Entry bound_ = Entry::None();
};

// Whether no score of a run is better than `bound`, or NaN. The fixed count and the lack of
// branches let the compiler use SIMD.
constexpr int kRun = 16;
template <typename T>
bool NoneBetter(const T* scores, T bound, bool smallest) {
  int worse = 0;
  if (smallest) {
    for (int i = 0; i < kRun; ++i) worse += scores[i] >= bound ? 1 : 0;
  } else {
    for (int i = 0; i < kRun; ++i) worse += scores[i] <= bound ? 1 : 0;
  }
  return worse == kRun;
}

template <typename T>
void Scan(const CutTask& task, const Part& part, Selector& selector) {
  const T* input = static_cast<const T*>(task.input);
  for (int64_t begin = part.begin; begin < part.end; begin += kRun) {
    const int64_t end = std::min(begin + kRun, part.end);
    // Without ids a later element loses a tie, so only a better score matters.
    if (end - begin == kRun && task.ids == nullptr && !selector.bound().is_none()) {
      const auto key = static_cast<RankKeyOf<T>>(selector.bound().key);
      if (NoneBetter(input + begin, ScoreOfKey<T>(key, task.smallest), task.smallest)) continue;
    }
    for (int64_t at = begin; at < end; ++at) {
      if (RankKey(input[at], task.smallest) > selector.bound().key) continue;
      selector.Offer(task.EntryOf(input[at], at, part));
    }
  }
}

template <typename T>
void WriteResults(const CutTask& task, const Part& part, Selector& selector) {
  selector.Finish(task.k,
                  [&](int64_t rank, const Entry& best) { task.Write<T>(part.vector, rank, best); });
}

template <typename T>
void SelectInPart(const CutTask& task, const Part& part, Entry* buffer) {
  Selector selector(buffer, task.kept);
  Scan<T>(task, part, selector);
  if (part.whole()) return WriteResults<T>(task, part, selector);
  Entry* partials = task.PartialsOf(part);
  selector.Finish(task.kept, [&](int64_t rank, const Entry& best) { partials[rank] = best; });
}

template <typename T>
void MergeParts(const CutTask& task, const Part& vector, Entry* buffer) {
  Selector selector(buffer, task.kept);
  for (int64_t number = 0; number < task.PartsIn(vector); ++number) {
    const Entry* partials = task.PartialsOf(vector, number);
    for (int64_t rank = 0; rank < task.kept && partials[rank] < selector.bound(); ++rank) {
      selector.Offer(partials[rank]);
    }
  }
  WriteResults<T>(task, vector, selector);
}

int64_t VectorsPerTile(const CutTask& task) {
  return CeilDiv(kTileElements, task.elements / task.vectors + task.k);
}

template <typename T>
void SelectInTile(const CutTask& task, int64_t tile, Entry* buffer) {
  int64_t first = tile;
  int64_t last = tile + 1;
  if (tile >= task.windows) {
    first = task.windows + (tile - task.windows) * VectorsPerTile(task);
    last = std::min(first + VectorsPerTile(task), task.items());
  }
  for (int64_t item = first; item < last; ++item) {
    if (const Part part = task.PartOf(item); part.exists()) SelectInPart<T>(task, part, buffer);
  }
}

template <typename T>
void Run(std::span<const CutTask> tasks, cpu::Context& context) {
  const WorkList<CutTask> tiles(context.runner, tasks, [](const CutTask& task) {
    return task.windows + CeilDiv(task.vectors, VectorsPerTile(task));
  });
  const WorkList<CutTask> windows(context.runner, tasks,
                                  [](const CutTask& task) { return task.windows; });
  const int64_t capacity = Selector::Capacity(std::ranges::max(tasks, {}, &CutTask::kept).kept);
  // One tile needs one buffer, whichever worker takes it.
  const bool by_tile = tiles.items <= context.pool.threads();
  auto* buffers =
      context.runner.Scratch<Entry>(capacity * (by_tile ? tiles.items : context.pool.threads()));

  context.Start(tiles.items, [&](int64_t tile, int worker) {
    const auto [task, number] = tiles[tile];
    SelectInTile<T>(task, number, buffers + (by_tile ? tile : worker) * capacity);
  });
  if (windows.items == 0) return;
  context.Start(windows.items, [&](int64_t window, int worker) {
    const auto [task, number] = windows[window];
    const Part vector = task.LongVector(number);
    if (vector.exists())
      MergeParts<T>(task, vector, buffers + (by_tile ? window : worker) * capacity);
  });
}

}  // namespace

void Launch(const Select& args, cpu::Context& context) {
  std::vector<CutTask> tasks;
  for (const SelectTask& task : args.tasks) {
    if (task.vectors == 0) continue;
    CutTask& cut = tasks.emplace_back(task);
    const int64_t parts = kPartsPerThread * context.pool.threads();
    cut.CutInto(
        std::max(kTileElements, select::PartLength(cut.elements, cut.longest, cut.kept, parts)));
    if (cut.windows > 0) cut.partials = context.runner.Scratch<Entry>(2 * cut.windows * cut.kept);
  }
  if (tasks.empty()) return;
  select::VisitScoreType(args.dtype, [&]<typename T>(T) { Run<T>(tasks, context); });
}

}  // namespace vecreduce::kernels
