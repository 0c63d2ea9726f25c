#include "kernels/filter/filter.h"

#include <algorithm>
#include <array>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/filter/steps.h"

namespace vecreduce::kernels {

void Launch(const FilterRows& args, cpu::Context& context) {
  constexpr int64_t kTileWords = 128;  // so that a few columns of its rows fit a core's own cache
  int64_t words = 0;
  for (const FilterTask& task : args.tasks) words = std::max(words, task.bitmap_words);
  if (words == 0) return;
  context.Start(CeilDiv(words, kTileWords), [&](int64_t tile, int /*worker*/) {
    const int64_t begin = tile * kTileWords;
    std::array<uint32_t, kTileWords> live{};
    const FilterTask* last = nullptr;
    for (const FilterTask& task : args.tasks) {
      if (begin >= task.bitmap_words) continue;
      if (last == nullptr || !task.HasLiveRowsOf(*last)) {
        for (int64_t i = 0; i < kTileWords; ++i) live[i] = task.Live<1>((begin + i) * 32);
      }
      last = &task;
      for (int64_t i = 0; i < std::min(kTileWords, task.bitmap_words - begin); ++i) {
        task.bitmap[begin + i] = task.Matching<1>((begin + i) * 32, live[i]);
      }
    }
  });
}

template void Launch(const ForEach<GatherTask>&, cpu::Context&);
template void Launch(const ForEach<ClaimGroupsTask>&, cpu::Context&);
template void Launch(const ForEach<DropFollowersTask>&, cpu::Context&);

}  // namespace vecreduce::kernels
