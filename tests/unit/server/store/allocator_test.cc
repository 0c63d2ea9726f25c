#include "server/store/memory/allocator.h"

#include <gtest/gtest.h>

#include "tests/support/test_device.h"

namespace vecreduce::store::allocator_test {
namespace {

constexpr int64_t kBytes = kMaxPooledBytes + 100;

class AllocatorTest : public testing::Test {
 protected:
  Extent Backed(int64_t bytes) {
    Extent extent = allocator_.Allocate(bytes);
    allocator_.Grow(extent, bytes);
    return extent;
  }
  bool ComesWithMemory(int64_t bytes) { return allocator_.Allocate(bytes)->backed() > 0; }

  const std::unique_ptr<device::Device> device_ = test::OpenTestDevice();
  Allocator allocator_{*device_, 8 * kBytes};
};

TEST_F(AllocatorTest, ADroppedRegionServesTheNextTensorOfItsSize) {
  Backed(kBytes);
  EXPECT_FALSE(ComesWithMemory(2 * kBytes));
  const Extent again = allocator_.Allocate(kBytes + 1);
  EXPECT_GT(again->backed(), kBytes);
  EXPECT_FALSE(ComesWithMemory(kBytes));
}

TEST_F(AllocatorTest, ItDoesNotServeASmallerOneOrOutlastANeedForMemory) {
  Backed(2 * kBytes);
  EXPECT_FALSE(ComesWithMemory(kBytes));
  const Extent other = Backed(kBytes);
  EXPECT_FALSE(ComesWithMemory(2 * kBytes));
}

TEST_F(AllocatorTest, ARegionThatWasMovedIsNotUsedAgain) {
  Backed(kBytes)->DiscardFront(2 * kBytes);
  EXPECT_FALSE(ComesWithMemory(kBytes));
}

}  // namespace
}  // namespace vecreduce::store::allocator_test
