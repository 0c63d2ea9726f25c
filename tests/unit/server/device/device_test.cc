// Pools and workspaces. On the CPU, workspaces are also tested as if the device had its own memory.
#include "server/device/device.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <optional>
#include <random>
#include <vector>

#include "server/device/copy_past_cache.h"
#include "server/device/workspace.h"
#include "tests/support/faulty_driver.h"
#include "tests/support/test_device.h"

namespace vecreduce::device::device_test {
namespace {

template <typename Function>
std::optional<Error::Kind> KindThrownBy(Function function) {
  try {
    function();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

TEST(PoolTest, SizeClassesWasteAtMostAQuarter) {
  EXPECT_EQ(Pool::SizeClass(0), 256U);
  for (size_t bytes = 1; bytes < (size_t{1} << 40); bytes += (bytes / 7) + 1) {
    const size_t size = Pool::SizeClass(bytes);
    ASSERT_GE(size, bytes);
    ASSERT_LE(size, bytes + std::max<size_t>(bytes / 4, 255));
    ASSERT_EQ(Pool::SizeClass(size), size);
  }
}

TEST(PoolTest, ReusesBlocksOfAboutTheRightSize) {
  const auto driver = OpenCpuDriver();
  Pool pool(*driver, Memory::kDevice, 1 << 20, /*poison=*/false);
  const std::byte* first = pool.Take(8192).data();
  EXPECT_EQ(pool.Take(5000).data(), first);
  EXPECT_EQ(pool.stats().allocations, 1);
  const PooledBlock small = pool.Take(256);
  EXPECT_NE(small.data(), first);
  EXPECT_EQ(pool.stats().used_bytes, 256);
  EXPECT_EQ(pool.stats().idle_bytes, 8192);
}

TEST(PoolTest, KeepsOnlyTheLatestBlocksThatFit) {
  const auto driver = OpenCpuDriver();
  Pool pool(*driver, Memory::kDevice, 10'000, /*poison=*/false);
  for (const size_t bytes : {1024, 4096, 6144, 65'536}) pool.Take(bytes);
  EXPECT_EQ(pool.stats().idle_bytes, 6144);
}

TEST(PoolTest, GivesIdleBlocksUpBeforeItFails) {
  const auto faults = std::make_shared<test::Faults>();
  test::FaultyDriver driver(OpenCpuDriver(), faults);
  Pool pool(driver, Memory::kDevice, 1 << 20, /*poison=*/false);
  pool.Take(1024);
  faults->max_allocation_bytes = 4096;
  EXPECT_EQ(KindThrownBy([&] { pool.Take(8192); }), Error::Kind::kOutOfMemory);
  EXPECT_EQ(pool.stats().idle_bytes, 0);
  EXPECT_NE(pool.Take(4096).data(), nullptr);
}

TEST(PoolTest, PoisonCoversWhatTheLastUserWrote) {
  const auto driver = OpenCpuDriver();
  Pool pool(*driver, Memory::kPinned, 1 << 20, /*poison=*/true);
  std::fill_n(pool.Take(1024).data(), 1024, std::byte{1});
  const PooledBlock block = pool.Take(1000);
  EXPECT_EQ(std::count(block.data(), block.data() + 1024, std::byte{kPoison}), 1024);
}

std::vector<std::byte> RandomBytes(size_t count, uint32_t seed) {
  std::vector<std::byte> bytes(count);
  std::minstd_rand random(seed + 1);
  for (size_t i = 0; i < count; i += 1 + (i / 4096)) bytes[i] = static_cast<std::byte>(random());
  return bytes;
}

bool Holds(const std::byte* memory, const std::vector<std::byte>& expected) {
  return std::equal(expected.begin(), expected.end(), memory);
}

TEST(CopyPastCacheTest, WritesExactlyItsBytesAtAnyAlignment) {
  const std::vector<std::byte> source = RandomBytes(2000, 0);
  for (size_t size = 0; size < 1500; size += 1 + (size / 20)) {
    for (size_t offset = 0; offset < 70; ++offset) {
      const auto from = std::span(source).subspan(offset * 3, size);
      std::vector<std::byte> expected(2000, std::byte{0x55});
      std::vector<std::byte> actual = expected;
      std::ranges::copy(from, expected.data() + offset);
      CopyPastCache(from, actual.data() + offset);
      ASSERT_TRUE(actual == expected) << size << " bytes at " << offset;
    }
  }
}

class WorkspaceTest : public testing::TestWithParam<bool> {
 protected:
  WorkspaceTest() {
    faults_->separate_memory = GetParam();
    DeviceOptions options = test::TestDeviceOptions();
    options.wrap_driver = test::WithFaults(faults_);
    device_ = test::OpenTestDevice(options);
    workspace_.emplace(*device_);
  }

  std::shared_ptr<const std::byte> Download(const std::byte* from, size_t bytes) {
    const Workspace::ResultMemory result = workspace_->Result(bytes);
    workspace_->Copy(result.device, from, bytes);
    return result.host;
  }

  const std::shared_ptr<test::Faults> faults_ = std::make_shared<test::Faults>();
  std::unique_ptr<Device> device_;
  std::optional<Workspace> workspace_;
};

INSTANTIATE_TEST_SUITE_P(SeparateMemory, WorkspaceTest, testing::Bool());

TEST_P(WorkspaceTest, BytesOfEverySizeComeBackAndOutliveIt) {
  const std::vector<size_t> sizes = {0,       1,       255,     131'072, 131'073,       7,
                                     100'000, 100'001, 100'002, 100'003, (5 << 20) + 3, 9};
  std::vector<std::vector<std::byte>> sent;
  for (const size_t size : sizes) sent.push_back(RandomBytes(size, sent.size()));

  std::vector<std::shared_ptr<const std::byte>> results;
  for (const std::vector<std::byte>& bytes : sent) {
    const Workspace::Mirror staged = workspace_->Stage(bytes.size());
    const std::byte* uploaded = workspace_->UploadBytes(bytes);
    const std::byte* borrowed = workspace_->Borrow(bytes);
    std::ranges::copy(bytes, staged.host);
    for (const std::byte* device :
         {static_cast<const std::byte*>(staged.device), uploaded, borrowed}) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(device) % kernels::kTensorAlignment, 0U);
      results.push_back(Download(device, bytes.size()));
    }
  }
  workspace_->Finish();
  workspace_.reset();
  for (size_t i = 0; i < results.size(); ++i) {
    EXPECT_TRUE(Holds(results[i].get(), sent[i / 3])) << sizes[i / 3] << " bytes, way " << i % 3;
  }
}

TEST_P(WorkspaceTest, ManySmallPiecesTakeOneCopyEachWay) {
  std::vector<Workspace::ResultMemory> results;
  for (uint8_t i = 0; i < 64; ++i) {
    workspace_->UploadBytes(RandomBytes(3001, i));
    results.push_back(workspace_->Result(1001));
    workspace_->Fill(results.back().device, i, 1001);
  }
  workspace_->Launch(test::EmptyKernel{});
  workspace_->Finish();
  EXPECT_EQ(faults_->copies, device_->driver().properties().shares_host_memory ? 0 : 2);
  EXPECT_EQ(workspace_->launches(), 1);
  EXPECT_GE(workspace_->timing().kernels.count(), 0);
  for (uint8_t i = 0; i < 64; ++i) {
    EXPECT_TRUE(Holds(results[i].host.get(), std::vector(1001, std::byte{i})));
  }
}

TEST_P(WorkspaceTest, AMappedWorkspaceCopiesNothing) {
  workspace_.emplace(*device_, WorkspaceOptions{.mapped = true});
  const std::vector<std::byte> bytes = RandomBytes(3001, 0);
  const Workspace::ResultMemory result = workspace_->Result(bytes.size());
  const std::byte* uploaded = workspace_->Borrow(bytes);
  workspace_->Launch(test::EmptyKernel{});
  workspace_->Copy(result.device, uploaded, bytes.size());
  workspace_->Finish();
  EXPECT_TRUE(Holds(result.host.get(), bytes));
  EXPECT_EQ(faults_->copies, 1);  // the one above, which stands for a kernel
}

TEST_P(WorkspaceTest, ResultsSeenEarlyAreDownloadedAgainOnlyIfMoreHappens) {
  for (const bool more : {false, true}) {
    const Workspace::ResultMemory result = workspace_->Result(8);
    workspace_->Fill(result.device, 1, 8);
    EXPECT_EQ(workspace_->ReadWithSmallResults(result.device, 1).front(), std::byte{1});
    EXPECT_TRUE(Holds(result.host.get(), std::vector(8, std::byte{1})));
    const int64_t copies = faults_->copies;
    if (more) workspace_->Fill(result.device, 2, 8);
    workspace_->Finish();
    EXPECT_TRUE(Holds(result.host.get(), std::vector(8, more ? std::byte{2} : std::byte{1})));
    EXPECT_LE(faults_->copies - copies, more ? 1 : 0);
    workspace_->Reset();
  }
}

TEST_P(WorkspaceTest, ALargeResultThatNobodyHoldsStaysOnTheDevice) {
  workspace_->Result(1 << 20);
  workspace_->Finish();
  EXPECT_EQ(faults_->copies, 0);
}

TEST_P(WorkspaceTest, OperationsTakeEffectInOrder) {
  const Workspace::Mirror staged = workspace_->Stage(4);
  std::fill_n(staged.host, 4, std::byte{1});
  workspace_->Fill(staged.device, 2, 2);
  const std::span<const uint8_t> before =
      workspace_->Read(reinterpret_cast<const uint8_t*>(staged.device), 4);
  workspace_->Fill(staged.device, 3, 4);
  workspace_->Wait();
  EXPECT_EQ(std::vector(before.begin(), before.end()), (std::vector<uint8_t>{2, 2, 1, 1}));
}

TEST_P(WorkspaceTest, ALoopNeedsTheScratchOfOneTurn) {
  const std::byte* kept = workspace_->ScratchBytes(100);
  int64_t after_one_turn = 0;
  for (int turn = 0; turn < 5; ++turn) {
    const Workspace::ScratchScope scope(*workspace_);
    EXPECT_NE(workspace_->ScratchBytes(100), kept);
    workspace_->ScratchBytes(1 << 20);
    workspace_->ScratchBytes(100);
    if (turn == 0) after_one_turn = device_->device_pool().stats().used_bytes;
  }
  EXPECT_EQ(device_->device_pool().stats().used_bytes, after_one_turn);
  workspace_->Reset();
  EXPECT_EQ(device_->device_pool().stats().used_bytes, 0);
}

TEST_P(WorkspaceTest, ALongLoopOfSmallUploadsTakesBoundedMemory) {
  std::vector<std::byte> bytes(100'000);
  std::vector<std::shared_ptr<const std::byte>> results;
  for (int turn = 0; turn < 250; ++turn) {
    const Workspace::ScratchScope scope(*workspace_);
    bytes[0] = static_cast<std::byte>(turn);
    results.push_back(Download(workspace_->UploadBytes(bytes), 1));
  }
  workspace_->Finish();
  EXPECT_LT(device_->device_pool().stats().used_bytes, 13 << 20);
  EXPECT_LT(device_->pinned_pool().stats().used_bytes, 13 << 20);
  for (int turn = 0; turn < 250; ++turn) EXPECT_EQ(*results[turn], static_cast<std::byte>(turn));
}

TEST_P(WorkspaceTest, ASecondBatchAllocatesNothing) {
  const std::vector<std::byte> bytes = RandomBytes(1'500'000, 0);
  const auto run = [&] {
    const auto large = Download(workspace_->UploadBytes(bytes), bytes.size());
    const auto small = Download(workspace_->UploadBytes(std::span(bytes).first(10)), 10);
    workspace_->Finish();
    workspace_->Reset();
    return device_->device_pool().stats().allocations + device_->pinned_pool().stats().allocations;
  };
  const int64_t warm = run();
  EXPECT_EQ(run(), warm);
}

TEST_P(WorkspaceTest, AFaultLosesTheDevice) {
  faults_->launches_until_lost = 0;
  workspace_->Launch(test::EmptyKernel{});
  EXPECT_EQ(KindThrownBy([&] { workspace_->Finish(); }), Error::Kind::kLost);
  workspace_->Reset();
  EXPECT_EQ(device_->why_lost(), "injected device fault");
  // The device might still write to what the batch had.
  EXPECT_EQ(KindThrownBy([&] { device_->pinned_pool().Take(1); }), Error::Kind::kLost);
}

}  // namespace
}  // namespace vecreduce::device::device_test
