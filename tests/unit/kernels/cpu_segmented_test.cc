#include "tests/unit/kernels/cpu_segmented_test.h"

namespace vecreduce::test::segmented::cpu_segmented_test {
namespace {

using CpuSegmented = CpuSegmentedTest;

TEST_P(CpuSegmented, EveryFoldIsRightAndHasTheSameBitsInEveryLayout) {
  for (const Fold fold : kFolds) {
    for (const int length : {0, 1, 4, 17, 255, 257, 769}) {
      const Values x = fold == Fold::kProduct ? Gaussian(length, 1, 0.05) : Gaussian(length);
      Check({fold}, x);
      Check({fold, DType::kFloat64}, x, Gaussian(length, 1, 0.05));
      Check({fold, length % 2 ? DType::kFloat16 : DType::kBFloat16}, x);
    }
  }
}

TEST_P(CpuSegmented, LongVectorsJoinTheirPieces) {
  const Values x = Gaussian(2 * 8192 + 1, 1, 0.05);
  for (const Fold fold : kFolds) Check({fold}, x);
  Check({Fold::kVariance, DType::kFloat64}, x, x);
}

TEST_P(CpuSegmented, EqualVectorsHaveTheBitsOfEachAlone) {
  for (const int length : {1, 3, 17, 64, 100, 769}) {
    Values x = Gaussian(int64_t{11} * length);
    std::fill_n(x.begin() + length, length, -0.0);
    x[4 * length - 1] = x[3 * length + length / 2] = kInfinity;
    x[6 * length - 1] = kNan;
    for (const Fold fold : {Fold::kSum, Fold::kMin, Fold::kArgMax}) {
      CheckAll({fold}, x, length);
      CheckAll({fold, DType::kFloat64}, x, length);
    }
    x = Gaussian(int64_t{11} * length);
    x[0] = 1e30, x[length] = 1e-40;
    CheckAll({Fold::kNormL2}, x, length);
  }
}

TEST_P(CpuSegmented, LongEqualVectorsHaveTheBitsOfEachAlone) {
  for (const int length : {4100, 8193, 8300}) {
    Values x = Gaussian(int64_t{6} * length);
    std::fill_n(x.begin() + int64_t{3} * length, length, -0.0);
    for (const Fold fold : {Fold::kMean, Fold::kArgMin}) CheckAll({fold}, x, length, 1, 2);
  }
}

TEST_P(CpuSegmented, PiecesReadInStepKeepTheirPlacesAndScales) {
  Values x = Gaussian(9 * 8192 + 5);
  Check({Fold::kSum}, x);
  x[30'000] = x[50'000] = 1e30;
  EXPECT_EQ(Check({Fold::kArgMax}, x).index, 30'000);
  Check({Fold::kNormL2}, x);
}

TEST_P(CpuSegmented, NormsWithoutQuotientsRescaleEachOfManyVectors) {
  for (const int length : {1000, 8200}) {
    Values x = Gaussian(int64_t{13} * length);
    x[3 * length - 1] = 1e30;
    const SegmentedTask task{.fold = Fold::kNormL2,
                             .input = Store(x, DType::kFloat32),
                             .rows = std::ssize(x),
                             .segments = 13,
                             .length = length,
                             .values = Allocate<float>(13)};
    Run(Segmented{DType::kFloat32, {&task, 1}});
    for (int64_t v = 0; v < task.segments; ++v) {
      const Expected expected =
          Reference({task.fold}, {x.begin() + v * length, x.begin() + (v + 1) * length}, {});
      EXPECT_LE(std::abs(Load(task.values, DType::kFloat32, v) - expected.value),
                expected.tolerance)
          << v;
    }
  }
}

TEST_P(CpuSegmented, NanPropagatesUnlessSkipped) {
  for (const Fold fold : kFolds) {
    if (IsNorm(fold)) continue;
    Values x = Gaussian(300, 1, 0.05);
    Values w(300, 1);
    x[270] = x[299] = kNan;
    x[20] = kInfinity, w[20] = 0;
    for (const bool skip_nan : {false, true}) {
      Check({fold, DType::kFloat32, skip_nan}, x, w);
      Check({fold, DType::kFloat64, skip_nan}, {kNan, -kNan, kNan});
      Check({fold, DType::kFloat32, skip_nan}, {kNan, -kInfinity, -kInfinity});
    }
  }
}

TEST_P(CpuSegmented, TheFirstOfTiedZerosWins) {
  EXPECT_TRUE(std::signbit(Check({Fold::kArgMax}, {-1, -0.0, 0.0}).value));
  EXPECT_FALSE(std::signbit(Check({Fold::kArgMin}, {1, 0.0, -0.0}).value));
  Check({Fold::kMax}, {0.0, -0.0, -0.0, 0.0, -0.0});
}

TEST_P(CpuSegmented, TheFirstOfTiedExtremesWinsWhereverItIs) {
  for (const int length : {300, 4100}) {
    for (const int first : {0, 63, 64, length / 2, length - 50, length - 2}) {
      Values x = Gaussian(length);
      x[first] = x[length - 1] = kInfinity;
      x[first == 0 ? 16 : first - 16] = -kInfinity;
      EXPECT_EQ(Check({Fold::kArgMax}, x).index, first);
    }
    EXPECT_EQ(Check({Fold::kArgMax}, Values(length, -kInfinity)).index, 0);
    EXPECT_EQ(Check({Fold::kArgMin}, Values(length, kInfinity)).index, 0);
  }
}

TEST_P(CpuSegmented, NormsKeepTheirRange) {
  for (const Fold fold : {Fold::kNormL2, Fold::kNormL1, Fold::kNormMax}) {
    for (const double size : {1e-30, 1e-15, 1e15, 5e37}) Check({fold}, Gaussian(100, 0, size));
    for (const double size : {1e-300, 1e300, 3e307}) {
      Check({fold, DType::kFloat64}, Gaussian(100, 0, size));
    }
    Check({fold}, {0x3p-149, 0x4p-149});
    Check({fold, DType::kFloat64}, {0x3p-1074, 0x4p-1074});
    EXPECT_EQ(Check({fold}, {0, 0}).normalized, (Values{0, 0}));
    Values mixed(8200, 1e-30);
    mixed.back() = 1e30;
    Check({fold}, mixed);
  }
  EXPECT_EQ(Check({Fold::kNormL2}, {3, 4}).normalized, (Values{0.6F, 0.8F}));
  EXPECT_EQ(Check({Fold::kNormMax}, {-41, 7}).normalized[0], -1);
  EXPECT_EQ(Check({Fold::kNormL2}, {0x1p70, 0x1.8p-50}).normalized[1], 0x1.8p-120);
}

TEST_P(CpuSegmented, VarianceIgnoresTheOrigin) {
  Values x(20'000, 1e7);
  EXPECT_EQ(Check({Fold::kVariance}, x).value, 0);
  x[12'345] += 1;
  Check({Fold::kVariance}, x);
  Check({Fold::kVariance, DType::kFloat64}, Gaussian(20'000, 1e9));
}

TEST_P(CpuSegmented, IntegersFollowTheOrder) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const int64_t input[] = {kMost, 2, 5, 7, -1, 3};
  const int64_t order[] = {2, 0, 1};
  int64_t sums[4];
  const SegmentedTask task{.input = input,
                           .dtype = DType::kInt64,
                           .rows = 3,
                           .inner = 2,
                           .segments = 2,
                           .length = 2,
                           .order = order,
                           .values = sums};
  Run(Segmented{DType::kInt64, {&task, 1}});
  EXPECT_EQ(std::vector(sums, sums + 4), (std::vector<int64_t>{kMost - 1, 5, 5, 7}));
}

TEST_P(CpuSegmented, RaggedTasksShareLaunches) {
  std::vector<int64_t> offsets = {0};
  for (int s = 0; s < 3000; ++s)
    offsets.push_back(offsets.back() + (s % 1000 == 7 ? 8192 : s % 40));
  for (const int launches : {1, 2}) {
    Values ones(offsets.back(), 1);
    const SegmentedTask task{.input = Store(ones, DType::kFloat32),
                             .rows = offsets.back(),
                             .segments = 3000,
                             .offsets = offsets.data()};
    SegmentedTask tasks[] = {task, task};
    for (SegmentedTask& each : tasks) each.values = Allocate<float>(3000);
    EXPECT_EQ(Run(Segmented{DType::kFloat32, tasks}, 3), launches);
    for (int s = 0; s < 3000; ++s) {
      ASSERT_EQ(Load(tasks[s % 2].values, DType::kFloat32, s), offsets[s + 1] - offsets[s]) << s;
    }
    for (int s = 1008; s <= 3000; ++s) ++offsets[s];  // makes one segment long
  }
}

VR_TEST_ON_EACH_SIMD_TARGET(CpuSegmented);

}  // namespace
}  // namespace vecreduce::test::segmented::cpu_segmented_test
