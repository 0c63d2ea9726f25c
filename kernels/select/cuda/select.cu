// Top-k in one read of the input. A team of threads streams through each part of a vector and
// drops whatever cannot beat its k-th best so far; a second launch merges the parts of long
// vectors.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/work_list.h"
#include "kernels/select/cuda/select_radix.h"
#include "kernels/select/cuda/selectors.cuh"
#include "kernels/select/select.h"
#include "kernels/select/select_parts.h"

namespace vecreduce::kernels {
namespace select {
namespace {

constexpr int kLoadsInFlight = 8;
constexpr int64_t kMaxBlocks = 1 << 20;

// Offers `selector` the entries 0 up to `count`. `key_at` is the hot path; `entry_at` is asked
// only for the few whose key is good enough. With `later_loses`, ties rise with the position.
template <typename Key, typename Selector, typename KeyAt, typename EntryAt>
__device__ void Stream(Selector& selector, int64_t count, bool later_loses, const KeyAt& key_at,
                       const EntryAt& entry_at) {
  constexpr int kStep = Selector::kThreads;
  for (int64_t base = 0; base < count; base += kStep * kLoadsInFlight) {
    const int64_t first = base + Selector::Member();
    const int left = static_cast<int>(min(count - first, int64_t{kStep * kLoadsInFlight}));
    Key keys[kLoadsInFlight];
    // Past the end, read the last element again: a branch would make each load wait for the last.
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) keys[i] = key_at(first + min(i * kStep, left - 1));

    const bool strict = later_loses && !selector.bound().is_none();
    const Key worst = static_cast<Key>(selector.bound().key) - (strict ? 1 : 0);
    unsigned pending = 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (i * kStep < left && keys[i] <= worst) pending |= 1U << i;
    }

    // Each thread offers its best first, which tightens the bound on the rest.
    while (Selector::Any(pending != 0)) {
      int best = -1;
      Key best_key = ~Key{0};
#pragma unroll
      for (int i = kLoadsInFlight - 1; i >= 0; --i) {
        if ((pending >> i & 1) != 0 && keys[i] <= best_key) {
          best = i;
          best_key = keys[i];
        }
      }
      selector.Offer(best >= 0 ? entry_at(first + best * kStep) : Entry::None());
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i == best || keys[i] > static_cast<Key>(selector.bound().key)) pending &= ~(1U << i);
      }
    }
  }
}

template <typename T, typename Selector>
__device__ void WriteResults(const CutTask& task, const Part& part, Selector& selector) {
  selector.Finish(task.k,
                  [&](int64_t rank, const Entry& best) { task.Write<T>(part.vector, rank, best); });
}

template <typename T, typename Selector>
__global__ void __launch_bounds__(kBlockThreads) SelectInParts(WorkList<CutTask> work) {
  constexpr int kTeams = kBlockThreads / Selector::kThreads;
  for (int64_t item = int64_t{blockIdx.x} * kTeams + threadIdx.x / Selector::kThreads;
       item < work.items; item += int64_t{gridDim.x} * kTeams) {
    const auto found = work[item];
    const CutTask& task = found.task;
    const Part part = task.PartOf(found.number);
    if (!part.exists()) continue;

    const T* scores = static_cast<const T*>(task.input) + part.begin;
    const bool smallest = task.smallest;
    Selector selector(static_cast<int>(task.kept));
    Stream<RankKeyOf<T>>(
        selector, part.end - part.begin, task.ids == nullptr,
        [&](int64_t i) { return RankKey(__ldg(scores + i), smallest); },
        [&](int64_t i) { return task.EntryOf(__ldg(scores + i), part.begin + i, part); });

    if (part.whole()) {
      WriteResults<T>(task, part, selector);
    } else {
      Entry* partials = task.PartialsOf(part);
      selector.Finish(task.kept, [&](int64_t rank, const Entry& best) { partials[rank] = best; });
    }
  }
}

// A block for each window.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads) MergeParts(WorkList<CutTask> work) {
  const auto found = work[blockIdx.x];
  const CutTask& task = found.task;
  const Part vector = task.LongVector(found.number);
  if (!vector.exists()) return;

  const int64_t kept = task.kept;
  const Entry* first = task.PartialsOf(vector, 0);
  const Entry* later = task.PartialsOf(vector, 1);
  const auto at = [&](int64_t i) { return i < kept ? first + i : later + (i - kept); };
  BlockSelector selector(static_cast<int>(kept));
  Stream<uint64_t>(
      selector, task.PartsIn(vector) * kept, /*later_loses=*/false,
      [&](int64_t i) { return at(i)->key; }, [&](int64_t i) { return *at(i); });
  WriteResults<T>(task, vector, selector);
}

// A vector too short to occupy a warp goes to one thread, which holds its keys in registers and
// takes the best of them k times.
constexpr int kMostInThread = 32;

bool FitsThread(const CutTask& task) {
  return task.longest <= kMostInThread && task.k <= kMostInThread && task.ids == nullptr;
}

// Calls `visit` with constant positions, up to a little past `length`.
template <typename Visit>
__device__ void ForEachRegister(int length, const Visit& visit) {
#pragma unroll
  for (int first = 0; first < kMostInThread; first += kLoadsInFlight) {
    if (first >= length) break;
#pragma unroll
    for (int i = first; i < first + kLoadsInFlight; ++i) visit(i);
  }
}

template <typename T>
__device__ void SelectInThread(const CutTask task, const Part& vector) {
  const T* scores = static_cast<const T*>(task.input) + vector.begin;
  const int length = static_cast<int>(vector.end - vector.begin);
  RankKeyOf<T> keys[kMostInThread] = {};
  unsigned left = 0;
  ForEachRegister(length, [&](int i) {
    const T score = __ldg(scores + min(i, length - 1));
    keys[i] = RankKey(score, task.smallest);
    if (i < length && !(task.skip_nan && score != score)) left |= 1U << i;
  });

  int rank = 0;
  for (; rank < task.k && left != 0; ++rank) {
    int best = __ffs(static_cast<int>(left)) - 1;
    auto best_key = ~RankKeyOf<T>{0};
    ForEachRegister(length, [&](int i) {
      if ((left >> i & 1) != 0 && keys[i] < best_key) {
        best = i;
        best_key = keys[i];
      }
    });
    left &= ~(1U << best);
    task.Write<T>(vector.vector, rank,
                  task.EntryOf(__ldg(scores + best), vector.begin + best, vector));
  }
  for (; rank < task.k; ++rank) task.Write<T>(vector.vector, rank, Entry::None());
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads) SelectInThreads(WorkList<CutTask> work) {
  for (int64_t item = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; item < work.items;
       item += int64_t{gridDim.x} * kBlockThreads) {
    const auto found = work[item];
    SelectInThread<T>(found.task, found.task.Vector(found.number));
  }
}

unsigned BlocksFor(int64_t items, int items_per_block) {
  return std::min(CeilDiv(items, items_per_block), kMaxBlocks);
}

template <typename T, typename Selector>
void LaunchTeams(std::vector<CutTask>& tasks, cuda::Context& context) {
  // About as many parts as there can be teams on the card at once.
  const int64_t parts = int64_t{context.multiprocessors} * (2048 / Selector::kThreads);
  for (CutTask& task : tasks) {
    task.CutInto(PartLength(task.elements, task.longest, task.kept, parts));
    if (task.windows > 0)
      task.partials = context.runner.Scratch<Entry>(2 * task.windows * task.kept);
  }
  const WorkList<CutTask> work(context.runner, tasks,
                               [](const CutTask& task) { return task.items(); });
  context.Start(SelectInParts<T, Selector>,
                BlocksFor(work.items, kBlockThreads / Selector::kThreads), kBlockThreads, 0, work);
}

struct Tiers {
  std::vector<CutTask> by_thread;
  std::vector<CutTask> by_warp;
  std::vector<CutTask> by_block;
  std::vector<CutTask> by_radix;

  std::vector<CutTask>& For(const CutTask& task) {
    if (FitsThread(task)) return by_thread;
    if (task.kept <= WarpSelector<uint32_t>::kMaxK) return by_warp;
    // A block sorts its k again and again, in each part. Histograms only need the vector to be
    // long.
    const bool histograms_pay =
        task.kept > 256 && task.offsets == nullptr && task.length >= 1 << 17;
    return task.kept > BlockSelector::kMaxK || histograms_pay ? by_radix : by_block;
  }
};

template <typename T>
void LaunchOnChip(Tiers& tiers, cuda::Context& context) {
  const WorkList<CutTask> vectors(context.runner, tiers.by_thread,
                                  [](const CutTask& task) { return task.vectors; });
  context.Start(SelectInThreads<T>, BlocksFor(vectors.items, kBlockThreads), kBlockThreads, 0,
                vectors);
  LaunchTeams<T, WarpSelector<RankKeyOf<T>>>(tiers.by_warp, context);
  LaunchTeams<T, BlockSelector>(tiers.by_block, context);

  std::vector<CutTask> cut = tiers.by_warp;
  cut.insert(cut.end(), tiers.by_block.begin(), tiers.by_block.end());
  const WorkList<CutTask> windows(context.runner, cut,
                                  [](const CutTask& task) { return task.windows; });
  context.Start(MergeParts<T>, static_cast<unsigned>(windows.items), kBlockThreads, 0, windows);
}

}  // namespace
}  // namespace select

void Launch(const Select& args, cuda::Context& context) {
  select::Tiers tiers;
  for (const SelectTask& task : args.tasks) {
    const select::CutTask cut(task);
    if (task.vectors > 0) tiers.For(cut).push_back(cut);
  }
  select::VisitScoreType(
      args.dtype, [&](auto score) { select::LaunchOnChip<decltype(score)>(tiers, context); });
  if (!tiers.by_radix.empty()) select::SelectByRadix(args.dtype, tiers.by_radix, context);
}

}  // namespace vecreduce::kernels
