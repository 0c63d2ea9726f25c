// Tasks of a hundred megabytes are scheduled differently from any that the conformance tests send.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <vector>

#include "kernels/reduce/segmented.h"
#include "server/device/workspace.h"
#include "tests/support/test_device.h"

namespace vecreduce::kernels::segmented_scale_test {
namespace {

constexpr int64_t kPeriod = 100'003;
constexpr int64_t kRows = 300 * kPeriod;

// The input is one random period repeated, so that only that period has to be made on the host.
class SegmentedLargeTest : public testing::TestWithParam<Fold> {
 protected:
  SegmentedLargeTest() : period_(kPeriod), input_(workspace_.Scratch<float>(kRows)) {
    for (int64_t i = 0; i < kPeriod; ++i) period_[i] = std::sin(i * i) * std::exp2(i % 11);
    const float* uploaded = workspace_.Upload(period_);
    for (int64_t at = 0; at < kRows; at += kPeriod) {
      workspace_.Copy(input_ + at, uploaded, kPeriod * sizeof(float));
    }
  }

  // The bits of the last vector's value and, for a norm, of its last normalized element.
  std::pair<uint32_t, uint32_t> Last(SegmentedTask task) {
    const device::Workspace::ScratchScope scope(workspace_);
    const int64_t vectors = task.segments * task.inner;
    auto* values = workspace_.Scratch<float>(vectors);
    auto* normalized = workspace_.Scratch<float>(task.rows * task.inner);
    task.fold = GetParam();
    task.values = values;
    if (task.fold == Fold::kArgMax) task.indices = workspace_.Scratch<int64_t>(vectors);
    if (task.fold == Fold::kNormL2) task.normalized = normalized;
    workspace_.Launch(Segmented{DType::kFloat32, {&task, 1}});
    const auto value = workspace_.Read(values + vectors - 1, 1);
    const auto element =
        task.normalized ? workspace_.Read(normalized + task.rows * task.inner - 1, 1) : value;
    workspace_.Wait();
    return {std::bit_cast<uint32_t>(value[0]), std::bit_cast<uint32_t>(element[0])};
  }

  // Of `periods` repeats of the period.
  void ExpectRight(uint32_t bits, double periods) const {
    double sum = 0;
    double magnitudes = 0;
    double squares = 0;
    double most = 0;
    for (const double x : period_) {
      sum += x;
      magnitudes += std::abs(x);
      squares += x * x;
      most = std::max(most, x);
    }
    const double got = std::bit_cast<float>(bits);
    if (GetParam() == Fold::kSum) {
      EXPECT_NEAR(got, periods * sum, 1e-7 * periods * magnitudes);
    } else if (GetParam() == Fold::kVariance) {
      EXPECT_NEAR(got / ((squares - sum * sum / kPeriod) / kPeriod), 1, 1e-6);
    } else if (GetParam() == Fold::kNormL2) {
      EXPECT_NEAR(got / std::sqrt(periods * squares), 1, 1e-6);
    } else {
      EXPECT_EQ(got, most);
    }
  }

  std::unique_ptr<device::Device> device_ = test::OpenTestDevice();
  device::Workspace workspace_{*device_};
  std::vector<float> period_;
  float* input_;
};

TEST_P(SegmentedLargeTest, AVectorHasTheBitsThatItHasAlone) {
  std::vector<int64_t> offsets;
  for (int64_t at = 0; at < kRows - kPeriod; at += 1 + offsets.size() * 7919 % 6000) {
    offsets.push_back(at);
  }
  offsets.insert(offsets.end(), {kRows - kPeriod, kRows});

  const auto alone = Last({.input = input_, .rows = kPeriod, .segments = 1, .length = kPeriod});
  ExpectRight(alone.first, 1);
  EXPECT_EQ(Last({.input = input_, .rows = kRows, .segments = 300, .length = kPeriod}), alone);
  EXPECT_EQ(Last({.input = input_,
                  .rows = kRows,
                  .segments = std::ssize(offsets) - 1,
                  .offsets = workspace_.Upload(offsets)}),
            alone);
}

TEST_P(SegmentedLargeTest, OneVectorOfThirtyMillion) {
  const auto whole = Last({.input = input_, .rows = kRows, .segments = 1, .length = kRows});
  ExpectRight(whole.first, 300);
  // With offsets, its partials are merged in another way.
  const std::vector<int64_t> ends = {0, kRows};
  EXPECT_EQ(
      Last({.input = input_, .rows = kRows, .segments = 1, .offsets = workspace_.Upload(ends)}),
      whole);
}

// The period is a prime, so each of the three columns runs through all of it, in another order.
TEST_P(SegmentedLargeTest, ColumnsOfTenMillion) {
  SegmentedTask task = {
      .input = input_, .rows = kRows / 3, .inner = 3, .segments = 1, .length = kRows / 3};
  const auto uniform = Last(task);
  ExpectRight(uniform.first, 100);
  const std::vector<int64_t> ends = {0, task.rows};
  task.offsets = workspace_.Upload(ends);
  task.length = 0;
  EXPECT_EQ(Last(task), uniform);
}

INSTANTIATE_TEST_SUITE_P(Folds, SegmentedLargeTest,
                         testing::Values(Fold::kSum, Fold::kVariance, Fold::kMax, Fold::kArgMax,
                                         Fold::kNormL2));

}  // namespace
}  // namespace vecreduce::kernels::segmented_scale_test
