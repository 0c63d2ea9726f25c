// The limits of cgroups, read from made-up /proc and /sys trees.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "server/device/device.h"
#include "tests/support/temp_folder.h"

namespace vecreduce::device::host_limits_test {
namespace {

constexpr const char* kUnlimitedV1 = "9223372036854771712";

class HostLimitsTest : public testing::Test {
 protected:
  void SetUp() override {
    if (all_cores_ < 2) GTEST_SKIP() << "a limit of one core cannot be told from none";
    Add("/proc/self/mountinfo", "20 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw");
  }

  void Add(const std::string& file, const std::string& line) {
    std::filesystem::create_directories(std::filesystem::path(root_ + file).parent_path());
    std::ofstream(root_ + file, std::ios::app) << line << '\n';
  }

  // Puts the process in `group`, of a tree that shows from `top` down in `folder`.
  void Join(const std::string& controllers, const std::string& group, const std::string& top,
            const std::string& folder) {
    Add("/proc/self/cgroup", (controllers.empty() ? "0:" : "3:") + controllers + ":" + group);
    Add("/proc/self/mountinfo",
        "30 20 0:26 " + top + " " + folder + " rw shared:4 - " +
            (controllers.empty() ? "cgroup2 cgroup2 rw" : "cgroup cgroup rw," + controllers));
  }

  void ExpectLimits(int64_t bytes, int cores) {
    EXPECT_EQ(HostMemoryBytes(root_), bytes);
    EXPECT_EQ(HostCores(root_), cores);
  }

  test::TempFolder folder_;
  const std::string root_ = folder_.path();
  const int64_t all_bytes_ = HostMemoryBytes(root_);
  const int all_cores_ = HostCores(root_);
};

TEST_F(HostLimitsTest, AContainerSeesItsGroupAsTheRoot) {
  Join("", "/", "/", "/sys/fs/cgroup");
  Add("/sys/fs/cgroup/memory.max", "4096000");
  Add("/sys/fs/cgroup/cpu.max", "50000 100000");
  ExpectLimits(4'096'000, 1);
}

TEST_F(HostLimitsTest, TheTightestOfNestedGroupsCounts) {
  Join("", "/a/b:c/d", "/", "/sys/fs/cgroup");
  Add("/sys/fs/cgroup/a/memory.max", "9000000");
  Add("/sys/fs/cgroup/a/b:c/memory.max", "5000000");
  Add("/sys/fs/cgroup/a/b:c/d/memory.max", "max");
  Add("/sys/fs/cgroup/a/other/memory.max", "1000");
  Add("/sys/fs/cgroup/a/cpu.max", "100000 100000");
  Add("/sys/fs/cgroup/a/b:c/cpu.max", "max 100000");
  Add("/sys/fs/cgroup/a/b:c/d/cpu.max", "800000 100000");
  ExpectLimits(5'000'000, 1);
}

TEST_F(HostLimitsTest, PartOfACoreCountsAsOne) {
  Join("", "/a", "/", "/sys/fs/cgroup");
  Add("/sys/fs/cgroup/a/cpu.max", "110000 100000");
  ExpectLimits(all_bytes_, 2);
}

TEST_F(HostLimitsTest, VersionOneHasATreeForEachController) {
  Join("cpuset", "/other", "/", "/sys/fs/cgroup/cpuset");
  Join("cpu,cpuacct", "/job/step", "/", "/sys/fs/cgroup/cpu,cpuacct");
  Join("memory", "/slurm/job", "/", "/sys/fs/cgroup/memory");
  Join("", "/", "/", "/sys/fs/cgroup/unified");
  Add("/sys/fs/cgroup/memory/slurm/memory.limit_in_bytes", "7000000");
  Add("/sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", kUnlimitedV1);
  Add("/sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1000");
  Add("/sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_quota_us", "20000");
  Add("/sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_period_us", "20000");
  ExpectLimits(7'000'000, 1);
}

TEST_F(HostLimitsTest, AMountMayShowOnlyPartOfATree) {
  Join("memory", "/pod\\x2d1/box/inner", "/pod\\134x2d1/box", "/my\\040groups/memory");
  Join("cpu", "/docker/box", "/docker/box", "/sys/fs/cgroup/cpu");
  Add("/my groups/memory/memory.limit_in_bytes", "8000000");
  Add("/my groups/memory/inner/memory.limit_in_bytes", "6000000");
  Add("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000");
  Add("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  ExpectLimits(6'000'000, 1);
}

TEST_F(HostLimitsTest, WithoutLimitsTheWholeMachineCounts) {
  Join("cpu", "/", "/", "/sys/fs/cgroup/cpu");
  Join("memory", "/gone", "/", "/sys/fs/cgroup/memory");
  Add("/proc/self/cgroup", "nonsense");
  Add("/proc/self/mountinfo", "nonsense");
  Add("/sys/fs/cgroup/memory/memory.limit_in_bytes", kUnlimitedV1);
  Add("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  Add("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  ExpectLimits(all_bytes_, all_cores_);
}

}  // namespace
}  // namespace vecreduce::device::host_limits_test
