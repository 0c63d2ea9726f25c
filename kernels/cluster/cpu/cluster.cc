// One thread follows the chain. A row's distances to clusters that are gone are made infinite, so
// that reading and merging rows are plain vector loops.
#include "kernels/cluster/cluster.h"

#include <algorithm>
#include <array>

#include "kernels/cluster/cluster_chain.h"
#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/reduce/cpu/loops.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kElementsPerLaunch = int64_t{1} << 25;

template <typename T>
class Soloist {
 public:
  using Merge = typename Forest<T>::Merge;

  explicit Soloist(const Forest<T>& forest) : forest_(forest) {}

  template <typename Function>
  void Alone(Function function) {
    function();
  }

  void Read(int32_t slot, int32_t time) {
    CatchUp(slot, time);
    FindNearest(slot, time);
  }

  void Join(const Merge& merge, int32_t time) {
    CatchUp(merge.kept, time);
    CatchUp(merge.gone, time);
    LinkRows<Linkage::kAverage, Linkage::kSingle, Linkage::kComplete, Linkage::kWard>(merge);
    T* row = forest_.row(merge.kept);
    row[merge.kept] = row[merge.gone] = Forest<T>::kFar;
    forest_.merges[time] = merge;
    forest_.Record(time, merge);
    FindNearest(merge.kept, time + 1);
  }

 private:
  // Applies to a row the merges made since it was last read.
  void CatchUp(int32_t slot, int32_t time) {
    T* row = forest_.row(slot);
    // Listed first and fetched afterwards, so that no mispredicted branch parts the cache misses.
    constexpr int32_t kBatch = 256;
    std::array<int32_t, kBatch> younger;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int32_t begin = forest_.readings[slot].time; begin < time; begin += kBatch) {
      int count = 0;
      for (int32_t m = begin, end = std::min(begin + kBatch, time); m < end; ++m) {
        const Merge& merge = forest_.merges[m];
        row[merge.gone] = Forest<T>::kFar;
        younger[count] = merge.kept;
        count += forest_.born[merge.kept] == m + 1 ? 1 : 0;
      }
      for (int i = 0; i < count; ++i) row[younger[i]] = forest_.row(younger[i])[slot];
    }
  }

  // A loop of its own for each linkage, so that the compiler vectorizes it.
  template <Linkage kLinkage = Linkage::kWardOfSquares, Linkage... kOthers>
  void LinkRows(Merge merge) {
    if (kLinkage != Linkage::kWardOfSquares && kLinkage != forest_.linkage)
      return LinkRows<kOthers...>(merge);
    T* kept = forest_.row(merge.kept);
    const T* gone = forest_.row(merge.gone);
    const T* sizes = forest_.sizes;
    for (int32_t j = 0; j < forest_.count; ++j) {
      kept[j] = Linked(kLinkage, merge, kept[j], gone[j], sizes[j]);
    }
  }

  void FindNearest(int32_t slot, int32_t time) {
    const int32_t bounds[] = {0, forest_.count};
    double distance = 0;
    double nearest = 0;
    loops_.fold(Loop::kMin, {forest_.row(slot), bounds, 1, forest_.count}, &distance, &nearest);
    forest_.readings[slot] = {time, static_cast<int32_t>(nearest), static_cast<T>(distance)};
  }

  const Forest<T> forest_;
  const cpu::RowLoops<T>& loops_ = cpu::ChooseRowLoops<T>();
};

}  // namespace

template <typename T>
void Launch(const MergeSome<T>& args, cpu::Context& context) {
  context.Start(1, [&](int64_t, int) {
    Soloist<T> soloist(args.forest);
    FollowChain(args.forest, static_cast<int>(CeilDiv(kElementsPerLaunch, args.forest.count)),
                soloist);
  });
}

template void Launch(const ForEach<MeasureElementsTask>&, cpu::Context&);
template void Launch(const ForEach<PlantRowsTask<float>>&, cpu::Context&);
template void Launch(const ForEach<PlantRowsTask<double>>&, cpu::Context&);
template void Launch(const MergeSome<float>&, cpu::Context&);
template void Launch(const MergeSome<double>&, cpu::Context&);

}  // namespace vecreduce::kernels
