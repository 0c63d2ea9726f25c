// Top-k in one read of the input. A short vector is sorted in the registers of a few lanes. Through
// each part of a longer one streams a warp or a block, which drops whatever cannot beat its k-th
// best so far, and a second launch merges the parts.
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

using Work = InlineWorkList<CutTask>;

constexpr int kWarpsInBlock = 8;  // of the kernels whose warps work alone
constexpr int kMostThreads = 1024;
constexpr int64_t kLongestPart = 1 << 30;  // so that an int counts its elements
constexpr int64_t kMaxBlocks = 1 << 16;

// The elements of a part.
template <typename T, typename Word>
class Scores {
 public:
  __device__ Scores(const CutTask& task, const Part& part)
      : scores_(static_cast<const T*>(task.input) + part.begin),
        ids_(task.ids != nullptr ? task.ids + part.begin : nullptr),
        first_index_(part.begin - part.vector_begin + task.index_base),
        smallest_(task.smallest),
        skip_nan_(task.skip_nan) {}

  __device__ T Load(int i) const { return __ldg(scores_ + i); }
  __device__ auto Key(T score) const { return RankKey(score, smallest_); }
  __device__ Word WordAt(int i, T score) const {
    const int64_t index = ids_ != nullptr ? __ldg(ids_ + i) : first_index_ + i;
    const bool left_out = (skip_nan_ && score != score) || index < 0;
    return left_out ? NoWord<Word>() : WordOf<Word>(Entry::Of(score, index, smallest_));
  }

 private:
  const T* scores_;
  const int64_t* ids_;
  int64_t first_index_;
  bool smallest_;
  bool skip_nan_;
};

// The best of each of a vector's parts.
template <typename Word>
struct Partials {
  const Word* first;
  const Word* later;
  int kept;

  __device__ Word Load(int i) const { return *(i < kept ? first + i : later + (i - kept)); }
  __device__ auto Key(Word word) const { return KeyOf(word); }
  __device__ Word WordAt(int /*i*/, Word word) const { return word; }
};

template <typename T, typename Word>
__device__ auto WriterOf(const CutTask& task, const Part& part) {
  Word* const partials = part.whole() ? nullptr : task.PartialsOf<Word>(part);
  return [&, partials](int64_t rank, Word word) {
    if (partials == nullptr) return task.Write<T>(part.vector, rank, EntryOf(word));
    partials[rank] = word;
  };
}

__device__ void ForEachWarpItem(int64_t items, const auto& visit) {
  for (int64_t item = int64_t{blockIdx.x} * kWarpsInBlock + threadIdx.x / 32; item < items;
       item += int64_t{gridDim.x} * kWarpsInBlock) {
    visit(item);
  }
}

// A team has this power of two of lanes.
VR_HOST_DEVICE int TeamLog2(const CutTask& task) {
  return CeilLog2(CeilDiv(std::min(task.longest, int64_t{kPerWarp}), kPerThread));
}

// Takes the vectors of up to kPerWarp elements, and leaves any others.
template <typename T, typename Word>
__global__ void __launch_bounds__(32 * kWarpsInBlock)
    SortShortVectors(const __grid_constant__ Work work) {
  __shared__ Word shared[kWarpsInBlock][kPerWarp];
  ForEachWarpItem(work.items(), [&](int64_t item) {
    const auto found = work[item];
    const CutTask& task = found.task;
    const int lanes = 1 << TeamLog2(task);
    const int member = Lane() & (lanes - 1);
    const int64_t number = (found.number * 32 + Lane()) >> TeamLog2(task);
    const Part vector = number < task.vectors ? task.Vector(number) : Part{};
    const bool taken = vector.exists() && vector.end - vector.begin <= kPerWarp;
    if (__any_sync(kAllLanes, taken) == 0) return;

    const int length = taken ? static_cast<int>(vector.end - vector.begin) : 0;
    const Scores<T, Word> source{task, vector};
    T scores[kPerThread];
    HeldWords<Word> held;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      scores[i] = member + i * lanes < length ? source.Load(member + i * lanes) : T{0};
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int at = member + i * lanes;
      held.at[i] = at < length ? source.WordAt(at, scores[i]) : NoWord<Word>();
    }

    // For a few results, it is cheaper to take the best of the lanes' best again and again.
    const bool few = 2 * task.k <= lanes;
    held.Sort(few ? 1 : lanes);
    const SharedWords<Word> sorted{shared[threadIdx.x / 32]};
    const int first = (Lane() - member) * kPerThread;
    for (int rank = 0; few && rank < task.k; ++rank) {
      Word best = held.at[0];
      for (int bit = 1; bit < lanes; bit *= 2) best = Keep(best, FromLane(best, Lane() ^ bit), 0);
      if (member == 0) sorted[first + rank] = best;
      if (held.at[0] != best) continue;
#pragma unroll
      for (int i = 1; i < kPerThread; ++i) held.at[i - 1] = held.at[i];
      held.at[kPerThread - 1] = NoWord<Word>();
    }
#pragma unroll
    for (int i = 0; !few && i < kPerThread; ++i) sorted[Lane() * kPerThread + i] = held.at[i];
    __syncwarp();
    const CutTask output = task;  // which the compiler then knows that no result overwrites
    for (int64_t rank = member; taken && rank < output.k; rank += lanes) {
      output.Write<T>(
          number, rank,
          rank < length ? EntryOf(sorted[first + static_cast<int>(rank)]) : Entry::None());
    }
    __syncwarp();
  });
}

template <typename T, typename Word>
__global__ void __launch_bounds__(32 * kWarpsInBlock)
    SelectInWarps(const __grid_constant__ Work work) {
  ForEachWarpItem(work.items(), [&](int64_t item) {
    const auto found = work[item];
    const CutTask& task = found.task;
    const Part part = task.PartOf(found.number);
    if (!part.exists()) return;
    WarpSelector<Word> selector(static_cast<int>(task.kept));
    selector.Stream(Scores<T, Word>{task, part}, static_cast<int>(part.end - part.begin),
                    task.ids == nullptr);
    selector.Finish(part.whole() ? task.k : task.kept, WriterOf<T, Word>(task, part));
  });
}

// Leaves the vectors that SortShortVectors takes. With kMerges, an item is a window, and the block
// merges the parts of the vector whose second begins there.
template <typename T, typename Word, bool kMerges>
__global__ void __launch_bounds__(kMostThreads, 1)
    SelectInBlocks(const __grid_constant__ Work work, int capacity, int spare_bytes) {
  extern __shared__ uint4 shared[];
  for (int64_t item = blockIdx.x; item < work.items(); item += gridDim.x) {
    const auto found = work[item];
    const CutTask& task = found.task;
    const Part part = kMerges ? task.LongVector(found.number) : task.PartOf(found.number);
    if (!part.exists() || part.vector_end - part.vector_begin <= kPerWarp) continue;
    BlockSelector<T, Word> selector(static_cast<int>(task.kept), capacity, spare_bytes, shared);
    if constexpr (kMerges) {
      selector.Stream(Partials<Word>{task.PartialsOf<Word>(part, 0), task.PartialsOf<Word>(part, 1),
                                     static_cast<int>(task.kept)},
                      static_cast<int>(task.PartsIn(part) * task.kept));
    } else {
      selector.Stream(Scores<T, Word>{task, part}, static_cast<int>(part.end - part.begin));
    }
    selector.Finish(part.whole() ? task.k : task.kept, part.whole(), WriterOf<T, Word>(task, part));
  }
}

template <typename T, typename Word>
class Launcher {
 public:
  explicit Launcher(cuda::Context& context) : context_(context) {}

  void Run(std::span<const CutTask> tasks) {
    std::vector<CutTask> by_team;
    std::vector<CutTask> by_warp;
    std::vector<CutTask> by_block;
    std::vector<CutTask> by_radix;
    const auto suits_warp = [](const CutTask& task) {
      return task.kept <= WarpSelector<Word>::kMaxK;
    };
    const bool has_warps = std::ranges::any_of(
        tasks, [&](const CutTask& task) { return suits_warp(task) && task.longest > kPerWarp; });
    for (const CutTask& task : tasks) {
      if (has_warps && suits_warp(task)) {  // even a short one, which saves a launch
        by_warp.push_back(task);
      } else if (task.longest <= kPerWarp) {
        by_team.push_back(task);
      } else if (SuitsBlock(task)) {
        by_block.push_back(task);
        if (task.offsets != nullptr || task.counts != nullptr) by_team.push_back(task);
      } else {
        by_radix.push_back(task);
      }
    }
    StartWarps(SortShortVectors<T, Word>, by_team,
               [](const CutTask& task) { return CeilDiv(task.vectors, 32 >> TeamLog2(task)); });
    Cut(by_warp, 64);
    StartWarps(SelectInWarps<T, Word>, by_warp, [](const CutTask& task) { return task.items(); });
    const Blocks blocks = BlocksFor(by_block);
    Cut(by_block, kMostThreads / blocks.threads);
    StartBlocks(SelectInBlocks<T, Word, false>, blocks, by_block,
                [](const CutTask& task) { return task.items(); });

    by_block.insert(by_block.end(), by_warp.begin(), by_warp.end());
    std::erase_if(by_block, [](const CutTask& task) { return task.windows == 0; });
    StartBlocks(SelectInBlocks<T, Word, true>, BlocksFor(by_block), by_block,
                [](const CutTask& task) { return task.windows; });
    if (!by_radix.empty()) SelectByRadix<T, Word>(by_radix, context_);
  }

 private:
  struct Blocks {
    int threads;
    int capacity;
    int spare_bytes;
  };

  int MostBytes() const {
    constexpr int kStaticBytes = 512;
    return context_.max_shared_bytes - kStaticBytes;
  }
  int WordsBeside(int spare_bytes) const {
    return (MostBytes() - spare_bytes) / static_cast<int>(sizeof(Word)) / kPerThread * kPerThread;
  }

  // A few large selections from long vectors are better shared by the whole card. That reads them
  // several times, so it stops paying once their parts are enough to keep many blocks busy.
  bool SuitsBlock(const CutTask& task) const {
    const bool large = task.kept * sizeof(Word) > 64 << 10 && task.longest > 16 * task.kept;
    if (large && task.vectors <= context_.multiprocessors / 8 && task.elements < 2048 * task.kept)
      return false;
    return LeastWords(task) <= WordsBeside(Spare::Least(kMostThreads));
  }
  static int64_t LeastWords(const CutTask& task) {
    return RoundUp(std::min(task.longest, task.kept + task.kept / 4), kPerThread);
  }

  Blocks BlocksFor(std::span<const CutTask> tasks) const {
    int64_t kept = 0;
    int64_t longest = 0;
    int64_t vectors = 0;
    int64_t least = 0;
    for (const CutTask& task : tasks) {
      kept = std::max(kept, task.kept);
      longest = std::max(longest, task.longest);
      vectors += task.vectors;
      least = std::max(least, LeastWords(task));
    }
    // Small blocks wait less at their barriers, if there are enough of them to fill the card.
    const bool many = vectors >= 4 * context_.multiprocessors;
    int threads = kept > 2048 || vectors < context_.multiprocessors ? kMostThreads : 512;
    if (many && kept <= 4096) threads = 512;
    if (kept <= 2048 && (many || longest <= 2048)) threads = kept <= 512 ? 128 : 256;
    if (many && kept <= 256 && longest <= 4096) threads = 64;
    const int spare_bytes = Spare::Wanted(static_cast<int>(kept), threads);
    const int64_t wanted = std::min(longest, std::max<int64_t>(3 * kept, 12 * threads));
    const auto capacity = static_cast<int>(
        std::max(std::min<int64_t>(RoundUp(wanted, kPerThread), WordsBeside(spare_bytes)), least));
    return {threads, capacity, std::min<int>(spare_bytes, MostBytes() - capacity * sizeof(Word))};
  }

  // Into about as many parts as there can be teams on the card at once.
  void Cut(std::vector<CutTask>& tasks, int teams_per_multiprocessor) {
    const int64_t teams = int64_t{context_.multiprocessors} * teams_per_multiprocessor;
    for (CutTask& task : tasks) {
      const int64_t parts = task.offsets != nullptr
                                ? teams
                                : std::max(teams / task.vectors, int64_t{1}) * task.vectors;
      task.CutInto(std::min(PartLength(task.elements + parts - 1, task.longest, task.kept, parts),
                            kLongestPart));
      if (task.windows > 0)
        task.partials = context_.runner.Scratch<Word>(2 * task.windows * task.kept);
    }
  }

  void StartWarps(auto kernel, std::span<const CutTask> tasks, const auto& items_of) {
    if (tasks.empty()) return;
    const Work work(context_.runner, tasks, items_of);
    context_.Start(kernel, std::min(CeilDiv(work.items(), kWarpsInBlock), kMaxBlocks),
                   32 * kWarpsInBlock, 0, work);
  }

  void StartBlocks(auto kernel, Blocks blocks, std::span<const CutTask> tasks,
                   const auto& items_of) {
    if (tasks.empty()) return;
    const Work work(context_.runner, tasks, items_of);
    context_.Start(kernel, std::min(work.items(), kMaxBlocks), blocks.threads,
                   blocks.capacity * sizeof(Word) + blocks.spare_bytes, work, blocks.capacity,
                   blocks.spare_bytes);
  }

  cuda::Context& context_;
};

}  // namespace
}  // namespace select

void Launch(const Select& args, cuda::Context& context) {
  std::vector<select::CutTask> tasks;
  bool narrow = args.dtype == DType::kFloat32;
  for (const SelectTask& task : args.tasks) {
    if (task.vectors == 0) continue;
    const select::CutTask& cut = tasks.emplace_back(task);
    narrow &= (task.ids != nullptr ? task.id_limit : task.index_base + cut.longest) < int64_t{1}
                                                                                          << 31;
  }
  if (narrow) return select::Launcher<float, uint64_t>(context).Run(tasks);
  select::VisitScoreType(
      args.dtype, [&]<typename T>(T) { select::Launcher<T, __uint128_t>(context).Run(tasks); });
}

}  // namespace vecreduce::kernels
