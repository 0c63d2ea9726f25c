// The options of kernels/select/select.h that ArgMax does not use.
#include "kernels/select/select.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "tests/support/test_device.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kUntouched = 0;

struct Case {
  int64_t length;
  int64_t k;
  bool with_ids;
};

// Three vectors of tied scores: an empty one, a part-filled one and one whose count overflowed.
void Check(const Case& c, device::Workspace& workspace) {
  SCOPED_TRACE(testing::Message() << "length " << c.length << " k " << c.k << " ids "
                                  << c.with_ids);
  constexpr int64_t kBase = int64_t{1} << 40;
  const std::vector<uint32_t> counts = {0, static_cast<uint32_t>(c.length * 2 / 3), ~0U};
  const int64_t stride = c.k + 3;
  std::mt19937 random(1);
  std::vector<float> scores(3 * c.length);
  for (float& score : scores) score = static_cast<float>(random() % 3);
  std::vector<int64_t> ids(scores.size());
  std::iota(ids.begin(), ids.end(), kBase);
  std::ranges::shuffle(ids, random);
  for (size_t i = 0; i < ids.size(); i += 5) ids[i] = -1;

  const SelectTask task = {.input = workspace.Upload(scores),
                           .elements = std::ssize(scores),
                           .vectors = 3,
                           .length = c.length,
                           .counts = workspace.Upload(counts),
                           .ids = c.with_ids ? workspace.Upload(ids) : nullptr,
                           .index_base = kBase,
                           .k = c.k,
                           .smallest = true,
                           .values = workspace.ZeroedScratch<float>(3 * stride),
                           .indices = workspace.ZeroedScratch<int64_t>(3 * stride),
                           .output_stride = stride};
  workspace.Launch(Select{DType::kFloat32, {&task, 1}});
  const auto indices = workspace.Read(task.indices, 3 * stride);
  workspace.Wait();

  for (int64_t vector = 0; vector < 3; ++vector) {
    std::vector<std::pair<float, int64_t>> expected;
    for (int64_t i = 0; i < std::min<int64_t>(counts[vector], c.length); ++i) {
      const int64_t at = vector * c.length + i;
      const int64_t index = c.with_ids ? ids[at] : kBase + i;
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

TEST(SelectTest, AMiddlingKOfVeryLongVectors) {
  const auto device = test::OpenTestDevice();
  device::Workspace workspace(*device);
  for (const bool with_ids : {false, true}) {
    Check({140'000, 300, with_ids}, workspace);
    workspace.Reset();
  }
}

}  // namespace
}  // namespace vecreduce::kernels
