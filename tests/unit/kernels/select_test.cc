// The options of kernels/select/select.h that ArgMax does not use.
#include "kernels/select/select.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "tests/support/test_device.h"

namespace vecreduce::kernels::select_test {
namespace {

constexpr int64_t kUntouched = 0;

struct Case {
  int64_t length;
  int64_t k;
  bool with_ids;
  int64_t base = int64_t{1} << 40;
  int distinct = 3;  // scores; 0 for ones that fall, so that each displaces an earlier one
  int64_t vectors = 3;
};

// Vectors of tied scores: an empty one, a part-filled one, one whose count overflowed, and perhaps
// some nearly empty ones.
void Check(const Case& c, device::Workspace& workspace) {
  SCOPED_TRACE(testing::Message() << "length " << c.length << " k " << c.k << " ids " << c.with_ids
                                  << " distinct " << c.distinct);
  std::vector<uint32_t> counts = {0, static_cast<uint32_t>(c.length * 2 / 3), ~0U};
  counts.resize(c.vectors, 3);
  const int64_t stride = c.k + 3;
  std::mt19937 random(1);
  std::vector<float> scores(c.vectors * c.length);
  for (int64_t i = 0; i < c.vectors * c.length; ++i) {
    scores[i] = c.distinct > 0 ? static_cast<float>(random() % c.distinct) : static_cast<float>(-i);
  }
  std::vector<int64_t> ids(scores.size());
  std::iota(ids.begin(), ids.end(), c.base);
  std::ranges::shuffle(ids, random);
  for (size_t i = 0; i < ids.size(); i += 5) ids[i] = -1;

  const SelectTask task = {.input = workspace.Upload(scores),
                           .elements = std::ssize(scores),
                           .vectors = c.vectors,
                           .length = c.length,
                           .counts = workspace.Upload(counts),
                           .ids = c.with_ids ? workspace.Upload(ids) : nullptr,
                           .index_base = c.base,
                           .id_limit = c.base + std::ssize(ids),
                           .k = c.k,
                           .smallest = true,
                           .values = workspace.ZeroedScratch<float>(c.vectors * stride),
                           .indices = workspace.ZeroedScratch<int64_t>(c.vectors * stride),
                           .output_stride = stride};
  workspace.Launch(Select{DType::kFloat32, {&task, 1}});
  const auto indices = workspace.Read(task.indices, c.vectors * stride);
  workspace.Wait();

  for (int64_t vector = 0; vector < c.vectors; ++vector) {
    std::vector<std::pair<float, int64_t>> expected;
    for (int64_t i = 0; i < std::min<int64_t>(counts[vector], c.length); ++i) {
      const int64_t at = vector * c.length + i;
      const int64_t index = c.with_ids ? ids[at] : c.base + i;
      if (index >= 0) expected.emplace_back(scores[at], index);
    }
    std::ranges::sort(expected);
    expected.resize(c.k, {0, -1});
    expected.resize(stride, {0, kUntouched});
    for (int64_t rank = 0; rank < stride; ++rank) {
      ASSERT_EQ(indices[vector * stride + rank], expected[rank].second)
          << "vector " << vector << " rank " << rank;
    }
  }
}

TEST(SelectTest, CountsIdsBaseAndStride) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  for (const int64_t length : {20, 700, 40'000}) {
    for (const int64_t k : {1, 10, 200, 1100}) {
      for (const bool with_ids : {false, true}) {
        Check({length, k, with_ids}, workspace);
        workspace.Reset();
      }
    }
  }
}

// On either side of each length and k at which the GPU changes its method.
TEST(SelectTest, EveryTeamSize) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  for (const int64_t length : {8, 9, 33, 118, 256, 257, 384, 2049, 9'000}) {
    for (const int64_t k : {1, 2, 16, 17, 32, 33, 256, 513, 2049}) {
      Check({length, k, /*with_ids=*/(length + k) % 4 == 0, 5, k % 3 == 0 ? 0 : 500}, workspace);
      workspace.Reset();
    }
  }
}

TEST(SelectTest, AKThatFillsSharedMemoryOrMore) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  for (Case c : {Case{70'000, 16'000, false, 0, 1 << 20},
                 {70'000, 21'000, false, 0, 0},
                 {30'000, 10'000, true},
                 {40'000, 9'000, true, 0},
                 {40'000, 23'000, false, 0, 9}}) {
    c.vectors = 20;  // a few would each be shared by the whole card
    Check(c, workspace);
    workspace.Reset();
  }
}

// A block has room for the first only because it is no longer than its k.
TEST(SelectTest, AHugeKBesideALongerVector) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  std::vector<float> scores(100'000);
  std::iota(scores.begin(), scores.end(), 0.0F);
  for (const int64_t huge : {6000, 25'000}) {
    std::vector<SelectTask> tasks;
    for (const auto& [length, k] : {std::pair<int64_t, int64_t>{huge, huge}, {100'000, 100}}) {
      tasks.push_back({.input = workspace.Upload(scores),
                       .elements = length,
                       .vectors = 1,
                       .length = length,
                       .k = k,
                       .values = workspace.Scratch<float>(k),
                       .indices = workspace.Scratch<int64_t>(k)});
    }
    workspace.Launch(Select{DType::kFloat32, tasks});
    for (const SelectTask& task : tasks) {
      const auto indices = workspace.Read(task.indices, task.k);
      workspace.Wait();
      for (int64_t rank = 0; rank < task.k; ++rank)
        ASSERT_EQ(indices[rank], task.length - 1 - rank);
    }
  }
}

TEST(SelectTest, AMiddlingKOfVeryLongVectors) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  for (const bool with_ids : {false, true}) {
    Check({140'000, 300, with_ids}, workspace);
    workspace.Reset();
  }
}

// A GPU guesses a bound from a sample, and ranks by the scores' values. None of these may mislead
// it.
template <typename T>
void CheckDistributions(DType dtype, device::Workspace& workspace) {
  constexpr int kKinds = 8;
  std::mt19937 random(1);
  std::normal_distribution<T> normal;
  for (const auto& [length, k] :
       {std::pair<int64_t, int64_t>{700, 700}, {5000, 100}, {40'000, 3000}}) {
    std::vector<T> scores;
    for (int64_t i = 0; i < kKinds * length; ++i) {
      const T x = normal(random);
      const T kinds[kKinds] = {x,
                               std::exp(9 * x),
                               1 + x * 8 * std::numeric_limits<T>::epsilon(),
                               i % 701 == 0 ? T{1e30} : x,
                               i % 97 == 0 ? std::numeric_limits<T>::infinity() * x : x,
                               i % length % 8 == 0 ? 9 + x : x,
                               std::round(3 * x),
                               x * std::numeric_limits<T>::denorm_min() * 999};
      scores.push_back(kinds[i / length]);
    }
    std::vector<int64_t> starts(kKinds);
    for (int i = 0; i < kKinds; ++i) starts[i] = (kKinds - 1 - i) * k;
    const SelectTask task = {.input = workspace.Upload(scores),
                             .elements = std::ssize(scores),
                             .vectors = kKinds,
                             .length = length,
                             .k = k,
                             .values = workspace.Scratch<T>(kKinds * k),
                             .indices = workspace.Scratch<int64_t>(kKinds * k),
                             .output_starts = workspace.Upload(starts)};
    workspace.Launch(Select{dtype, {&task, 1}});
    const auto indices = workspace.Read(task.indices, kKinds * k);
    workspace.Wait();
    for (int kind = 0; kind < kKinds; ++kind) {
      std::vector<int64_t> expected(length);
      std::iota(expected.begin(), expected.end(), 0);
      std::ranges::stable_sort(expected, std::greater(),
                               [&](int64_t i) { return scores[kind * length + i]; });
      EXPECT_TRUE(
          std::ranges::equal(indices.subspan(starts[kind], k), std::span(expected).first(k)))
          << "kind " << kind << " length " << length;
    }
    workspace.Reset();
  }
}

TEST(SelectTest, ScoresOfAnyDistribution) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  CheckDistributions<float>(DType::kFloat32, workspace);
  CheckDistributions<double>(DType::kFloat64, workspace);
}

}  // namespace
}  // namespace vecreduce::kernels::select_test
