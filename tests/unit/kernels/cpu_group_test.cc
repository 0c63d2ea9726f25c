#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/group/cpu/group_scatter.h"
#include "kernels/group/group.h"
#include "tests/unit/kernels/cpu_kernel_test.h"

namespace vecreduce::test::cpu_group_test {
namespace {

using Ints = std::vector<int64_t>;

template <typename Key>
std::vector<Key> RandomKeys(int64_t rows, Key low, Key high) {
  std::mt19937_64 random(rows);
  std::uniform_int_distribution<Key> uniform(low, high);
  std::vector<Key> keys(rows);
  for (Key& key : keys) key = uniform(random);
  keys.front() = high;
  keys.back() = low;
  return keys;
}

template <typename Key>
kernels::Keys View(const std::vector<Key>& keys) {
  return {keys.data(), sizeof(Key) == 4 ? DType::kInt32 : DType::kInt64, std::ssize(keys)};
}

class CpuGroup : public CpuKernelTest {
 protected:
  template <typename Key>
  kernels::KeySummary Summarize(const std::vector<Key>& keys) {
    const kernels::Keys view = View(keys);
    kernels::KeySummary summary{};
    Run(kernels::SummarizeKeys{{&view, 1}, &summary});
    return summary;
  }

  template <typename Key>
  void CheckSummaries(int rows, const Ints& places) {
    std::vector<Key> keys(rows, 5);
    EXPECT_EQ(Summarize(keys).falls, 0);
    for (const int64_t place : places) {
      keys[place] = -7;
      EXPECT_EQ(Summarize(keys).low(), -7) << place;
      EXPECT_EQ(Summarize(keys).falls, place > 0 ? 1 : 0) << place;
      keys[place] = 9;
      EXPECT_EQ(Summarize(keys).high(), 9) << place;
      keys[place] = 5;
    }
  }

  // Keys that rise from group to group and rows that rise within each are the one stable order.
  template <typename Key>
  void CheckSort(int64_t rows, Key low, Key high) {
    const std::vector<Key> keys = RandomKeys(rows, low, high);
    const kernels::GroupTask task{View(keys), /*sort=*/true, low, high};
    kernels::Groups groups;
    int64_t count = 0;
    Run(kernels::GroupRows{{&task, 1}, {&groups, 1}, &count}, /*threads=*/2);
    ASSERT_EQ(groups.offsets[0], 0);
    ASSERT_EQ(groups.offsets[count], rows);
    int64_t misplaced = 0;
    for (int64_t g = 0; g < count; ++g) {
      misplaced += g > 0 && groups.keys[g] <= groups.keys[g - 1] ? 1 : 0;
      for (int64_t i = groups.offsets[g], before = -1; i < groups.offsets[g + 1]; ++i) {
        misplaced +=
            keys.at(groups.order[i]) != groups.keys[g] || groups.order[i] <= before ? 1 : 0;
        before = groups.order[i];
      }
    }
    EXPECT_EQ(misplaced, 0) << "keys from " << low << " to " << high;
  }
};

TEST_P(CpuGroup, SummariesSeeEveryRow) {
  Ints every(150);
  std::iota(every.begin(), every.end(), 0);
  CheckSummaries<int32_t>(150, every);
  CheckSummaries<int64_t>(150, every);
  CheckSummaries<int64_t>(70'000, {65'535, 65'536, 65'537});  // around a tile's end
}

TEST_P(CpuGroup, SortsKeysOnEitherSideOfFitting32Bits) {
  using Narrow = std::numeric_limits<int32_t>;
  using Wide = std::numeric_limits<int64_t>;
  CheckSort<int32_t>(5001, -3, 100);
  CheckSort<int32_t>(5001, Narrow::min(), -1);
  CheckSort<int32_t>(5001, Narrow::min(), Narrow::max());
  CheckSort<int64_t>(5001, Wide::max() - Narrow::max(), Wide::max());
  CheckSort<int64_t>(5001, -1, Narrow::max());
  CheckSort<int64_t>(5001, Wide::min(), Wide::max());
}

TEST_P(CpuGroup, LargeSortsGoThroughBuffers) { CheckSort<int64_t>((1 << 23) + 1, -9, 70'000); }

// The later tile goes first, so that the earlier would spoil any place that it had no right to.
TEST_P(CpuGroup, BufferedTilesWriteOnlyTheirOwnPlaces) {
  constexpr int64_t kRows = 5000;
  constexpr int64_t kCut = 3001;
  constexpr int64_t kLow = -20;
  Ints keys = RandomKeys<int64_t>(kRows, kLow, kLow + 100);
  std::fill_n(keys.begin() + 2000, 2000, 3);  // one bucket of many chunks
  std::vector<int32_t> rows(kRows);
  std::iota(rows.begin(), rows.end(), 0);
  auto* moved_rows = Allocate<int32_t>(kRows);
  auto* moved_keys = Allocate<int64_t>(kRows);
  const kernels::cpu::Scatter scatter{View(keys), {kLow, 0, 7}, rows.data(),  4,
                                      moved_rows, moved_keys,   DType::kInt64};
  auto* buffer = Allocate<std::byte>(ScatterBufferBytes(scatter.digit));

  for (const auto& [begin, end] : {std::pair{kCut, kRows}, {0, kCut}}) {
    std::vector<uint32_t> places(scatter.digit.buckets() + 1);
    for (int64_t row = 0; row < kRows; ++row) ++places[keys[row] - kLow + (row < begin ? 0 : 1)];
    std::partial_sum(places.begin(), places.end(), places.begin());
    ScatterRows(scatter, begin, end, places.data(), buffer);
  }
  std::ranges::stable_sort(rows, {}, [&](int32_t row) { return keys[row]; });
  for (int64_t i = 0; i < kRows; ++i) {
    ASSERT_EQ(moved_rows[i], rows[i]) << i;
    ASSERT_EQ(moved_keys[i], keys[rows[i]] - kLow) << i;
  }
}

VR_TEST_ON_EACH_SIMD_TARGET(CpuGroup);

}  // namespace
}  // namespace vecreduce::test::cpu_group_test
