// The CUDA kernel trusts these properties of its plan, and CI cannot run the kernel.
#include "kernels/cuda/segmented_plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace vecreduce::kernels::cuda {
namespace {

constexpr int kMultiprocessors = 40;  // a T4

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

TEST(SegmentedPlanTest, TilesOfRowsFitSharedMemoryAndCoverEveryPiece) {
  for (const auto& [dtype, accumulator] : kDTypesAndAccumulators) {
    for (int64_t length = 0; length < 30'000; length += 1 + length / 200) {
      const PlannedTask task = Plan(Uniform(dtype, 5000, length), accumulator, kMultiprocessors);
      const int64_t piece = std::min<int64_t>(length, task.chunk);
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << " of length " << length);
      const int64_t vectors = std::min(task.per_tile * piece, task.rows) * SizeOf(dtype) / 16;
      ASSERT_LE(16 * Gapped(vectors, task.gap_factor) + 32, task.shared_bytes);
      for (int64_t vector = 0; task.gap_factor != 0 && vector < vectors; ++vector) {
        ASSERT_EQ(Gapped(vector, task.gap_factor), vector + vector * 16 / (piece * SizeOf(dtype)));
      }
      ASSERT_LE(task.shared_bytes, kTileBytes + 32);
      ASSERT_GE(RunLength(SizeOf(accumulator)) << task.lanes_log2, piece);
      ASSERT_GE(task.tiles * task.per_tile, task.segments * task.chunks);
      ASSERT_TRUE(task.chunks == 1 || task.per_tile <= kMaxChunksPerTile);
    }
  }
}

TEST(SegmentedPlanTest, AChunkOfColumnsIsAWholeSubtree) {
  for (const auto& [dtype, accumulator] : kDTypesAndAccumulators) {
    for (const int64_t inner : {2, 7, 768, 1 << 20}) {
      for (const int64_t length : {0, 1, 300, 16'384, 1 << 22}) {
        const PlannedTask task =
            Plan(Uniform(dtype, 3, length, inner), accumulator, kMultiprocessors);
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
    return Plan(given, DType::kFloat32, multiprocessors).long_vectors;
  };
  EXPECT_EQ(plan(65'536, 132), LongVectors::kHoldTile);
  EXPECT_EQ(plan(65'536, kMultiprocessors), LongVectors::kMergeLater);
  EXPECT_EQ(plan(5'000'000, 132), LongVectors::kMergeLater);
}

TEST(SegmentedPlanTest, RaggedVectorsNeverShareASlot) {
  std::mt19937 random(3);
  std::vector<int64_t> offsets{0};
  for (int i = 0; i < 2000; ++i) offsets.push_back(offsets.back() + 4000 + random() % 10'000);
  const PlannedTask task =
      Plan({.rows = offsets.back(), .segments = 2000, .offsets = offsets.data()}, DType::kFloat32,
           kMultiprocessors);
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
}  // namespace vecreduce::kernels::cuda
