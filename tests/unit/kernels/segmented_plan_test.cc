// The CUDA kernel trusts these properties of its plan, and CI cannot run the kernel.
#include "kernels/reduce/cuda/plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace vecreduce::kernels::cuda::segmented_plan_test {
namespace {

constexpr int kMultiprocessors = 40;  // a T4

PlannedTask PlanShared(const SegmentedTask& task, DType accumulator,
                       int multiprocessors = kMultiprocessors) {
  return Plan(task, accumulator, multiprocessors, /*alone=*/false);
}

constexpr std::pair<DType, DType> kDTypesAndAccumulators[] = {{DType::kFloat32, DType::kFloat32},
                                                              {DType::kFloat16, DType::kFloat32},
                                                              {DType::kFloat64, DType::kFloat64},
                                                              {DType::kUint8, DType::kInt64}};

SegmentedTask Uniform(DType dtype, int64_t segments, int64_t length, int64_t inner = 1) {
  return {.dtype = dtype,
          .rows = segments * length,
          .inner = inner,
          .segments = segments,
          .length = length};
}

void CheckTilesOfRows(const PlannedTask& task, DType accumulator) {
  const int size = SizeOf(task.dtype);
  const int64_t piece = std::min<int64_t>(task.length, task.chunk);
  const int64_t vectors = std::min(task.per_tile * piece, task.rows) * size / 16;
  ASSERT_LE(16 * Gapped(vectors, task.gap_factor) + kLineBytes + 16, task.shared_bytes);
  for (int64_t vector = 0; task.gap_factor != 0 && vector < vectors; ++vector) {
    ASSERT_EQ(Gapped(vector, task.gap_factor), vector + vector * 16 / (piece * size));
  }
  ASSERT_LE(task.shared_bytes, kTileBytes + kLineBytes + 16);
  ASSERT_GE(RunLength(SizeOf(accumulator)) << task.lanes_log2, piece);
  ASSERT_GE(task.tiles * task.per_tile, task.segments * task.chunks);
  ASSERT_TRUE(task.chunks == 1 || task.per_tile <= kMaxChunksPerTile);
}

TEST(SegmentedPlanTest, TilesOfRowsFitSharedMemoryAndCoverEveryPiece) {
  for (const auto& [dtype, accumulator] : kDTypesAndAccumulators) {
    for (int64_t length = 0; length < 30'000; length += 1 + length / 200) {
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << " of length " << length);
      for (const bool alone : {false, true}) {
        ASSERT_NO_FATAL_FAILURE(CheckTilesOfRows(
            Plan(Uniform(dtype, 5000, length), accumulator, kMultiprocessors, alone), accumulator));
      }
    }
  }
}

TEST(SegmentedPlanTest, OnlyAPlainTaskThatIsAloneIsLean) {
  float somewhere = 0;
  const int64_t offsets[] = {0, 10, 20};
  const auto lean = [](auto change, DType accumulator = DType::kFloat32) {
    SegmentedTask given = Uniform(DType::kFloat32, 2, 10);
    change(given);
    return Plan(given, accumulator, kMultiprocessors, /*alone=*/true).lean;
  };
  EXPECT_TRUE(lean([](auto&) {}));
  EXPECT_FALSE(lean([](auto& task) { task.dtype = DType::kFloat64; }, DType::kFloat64));
  EXPECT_TRUE(lean([](auto& task) { task.inner = 2; }));
  EXPECT_FALSE(lean([&](auto& task) {
    task.inner = 2;
    task.normalized = &somewhere;
  }));
  EXPECT_FALSE(lean([](auto& task) { task.skip_nan = true; }));
  EXPECT_FALSE(lean([&](auto& task) { task.weights = &somewhere; }));
  EXPECT_FALSE(lean([&](auto& task) { task.offsets = offsets; }));
  EXPECT_FALSE(PlanShared(Uniform(DType::kFloat32, 2, 10), DType::kFloat32).lean);
}

TEST(SegmentedPlanTest, TheLeanKernelNeverMergesOnArrival) {
  float somewhere = 0;
  for (int64_t length = 4225; length < 100'000'000; length *= 3) {
    for (float* normalized : {&somewhere, static_cast<float*>(nullptr)}) {
      SegmentedTask given = Uniform(DType::kFloat32, 1, length);
      given.normalized = normalized;
      EXPECT_NE(Plan(given, DType::kFloat32, kMultiprocessors, /*alone=*/true).long_vectors,
                LongVectors::kMergeOnArrival);
    }
  }
}

TEST(SegmentedPlanTest, TeamsCoverEveryPartial) {
  for (int64_t length = 4225; length < int64_t{1} << 34; length += length / 3) {
    const PlannedTask task = PlanShared(Uniform(DType::kFloat32, 37, length), DType::kFloat32);
    ASSERT_GE(int64_t{task.teams_per_vector()} * task.team_span(), task.chunks);
    ASSERT_LT(int64_t{task.teams_per_vector() - 1} * task.team_span(), task.chunks);
    ASSERT_GE(task.merge_blocks() * kBlockThreads, 37 * task.teams_per_vector()
                                                       << task.team_log2());
  }
}

TEST(SegmentedPlanTest, AChunkOfColumnsIsAWholeSubtree) {
  for (const auto& [dtype, accumulator] : kDTypesAndAccumulators) {
    for (const int64_t inner : {2, 7, 768, 1 << 20}) {
      for (const int64_t length : {0, 1, 300, 16'384, 1 << 22}) {
        const PlannedTask task = PlanShared(Uniform(dtype, 3, length, inner), accumulator);
        const int run = RunLength(SizeOf(accumulator));
        EXPECT_EQ(task.chunk % run, 0);
        EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(task.chunk / run)));
        EXPECT_LE(task.chunk / run >> task.lanes_log2, 1 << kMaxRunsPerThreadLog2);
      }
    }
  }
}

TEST(SegmentedPlanTest, OnlyAFewBlocksEverWaitForEachOther) {
  float somewhere = 0;
  const auto plan = [&](int64_t length, int multiprocessors) {
    SegmentedTask given = Uniform(DType::kFloat32, 40'000'000 / length, length);
    given.normalized = &somewhere;
    return PlanShared(given, DType::kFloat32, multiprocessors).long_vectors;
  };
  EXPECT_EQ(plan(65'536, 132), LongVectors::kHoldTile);
  EXPECT_EQ(plan(65'536, kMultiprocessors), LongVectors::kMergeLater);
  EXPECT_EQ(plan(5'000'000, 132), LongVectors::kMergeLater);
}

TEST(SegmentedPlanTest, RaggedVectorsNeverShareASlot) {
  std::mt19937 random(3);
  std::vector<int64_t> offsets{0};
  for (int i = 0; i < 2000; ++i) offsets.push_back(offsets.back() + 4000 + random() % 10'000);
  const PlannedTask task = PlanShared(
      {.rows = offsets.back(), .segments = 2000, .offsets = offsets.data()}, DType::kFloat32);
  int64_t next_free = 0;
  for (int segment = 0; segment < 2000; ++segment) {
    const int64_t length = offsets[segment + 1] - offsets[segment];
    if (length <= task.chunk) continue;
    const int64_t first = FirstSlot(task, segment, offsets[segment]);
    ASSERT_GE(first, next_free);
    next_free = first + CeilDiv(length, task.chunk);
  }
  EXPECT_LE(next_free, task.slots);
}

}  // namespace
}  // namespace vecreduce::kernels::cuda::segmented_plan_test
