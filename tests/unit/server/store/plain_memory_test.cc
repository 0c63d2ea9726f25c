// The store on a device without virtual memory management, such as some virtual GPUs.
#include <gtest/gtest.h>

#include <vector>

#include "server/store/memory/allocator.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::plain_memory_test {
namespace {

constexpr int64_t kWidth = 256;
constexpr int64_t kLargeRows = (kMaxPooledBytes / (kWidth * 4)) + 1;

class PlainMemoryTest : public StoreFixture {
 protected:
  PlainMemoryTest() { faults_->has_regions = false; }

  int64_t PooledBytes() { return device_->device_pool().stats().used_bytes; }
};

TEST_F(PlainMemoryTest, ALargeTensorGrowsAndChangesWhileAnOldVersionIsRead) {
  const Matrix first = Matrix::Counting(kLargeRows, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, first)));
  EXPECT_GT(PooledBytes(), kMaxPooledBytes);
  Pin pin = store_->Find("x");

  Matrix expected = first;
  for (const int64_t rows : {int64_t{1}, kLargeRows, int64_t{3000}}) {
    const Matrix more = Matrix::Counting(rows, kWidth, static_cast<float>(rows));
    ASSERT_TRUE(Ok(Put({.name = "x", .verb = Verb::kAppend}, more)));
    expected.Append(more);
  }
  EXPECT_EQ(Read(pin), first);
  pin.reset();

  const std::vector<int64_t> at = {expected.rows() - 1, 0, 2048};
  ASSERT_TRUE(Ok(
      Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = at}, Matrix::Filled(3, kWidth, -1))));
  expected.Overwrite(at, Matrix::Filled(3, kWidth, -1));
  EXPECT_EQ(Read("x"), expected);

  ASSERT_TRUE(Ok(store_->Delete("x")));
  EXPECT_LT(PooledBytes(), kMaxPooledBytes);
}

TEST_F(PlainMemoryTest, AnAppendWithNoRoomToMoveLosesNothing) {
  const Matrix rows = Matrix::Counting(kLargeRows, kWidth);
  ASSERT_TRUE(Ok(Put({.name = "x"}, rows)));
  faults_->max_allocation_bytes = 2 * kMaxPooledBytes;
  EXPECT_EQ(Put({.name = "x", .verb = Verb::kAppend}, rows).code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(Read("x"), rows);
}

TEST_F(PlainMemoryTest, ADeviceWithRegionsKeepsLargeTensorsOutOfThePool) {
  faults_->has_regions = true;
  if (!device_->driver().Reserve(kMaxPooledBytes)) GTEST_SKIP() << "this device has no regions";
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Counting(kLargeRows, kWidth))));
  EXPECT_LT(PooledBytes(), kMaxPooledBytes);
}

}  // namespace
}  // namespace vecreduce::store::plain_memory_test
