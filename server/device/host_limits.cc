#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/device/device.h"

namespace vecreduce::device {
namespace {

namespace fs = std::filesystem;

// The folders of this process's cgroups, and of all that it can see above them. Version 2 has one
// tree, and version 1 a tree for each list of controllers.
std::vector<fs::path> CgroupFolders(const std::string& root, const std::string& controller) {
  const auto has_controller = [&](const std::string& list) {
    return absl::StrContains("," + list + ",", "," + controller + ",");
  };
  std::vector<fs::path> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // ID:CONTROLLERS:PATH
    const std::vector<std::string> group = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (group.size() != 3 || !(group[1].empty() || has_controller(group[1]))) continue;
    std::ifstream mounts(root + "/proc/self/mountinfo");
    while (std::getline(mounts, line)) {
      // ID PARENT DEVICE TOP FOLDER ... TYPE SOURCE OPTIONS, where FOLDER shows the group TOP
      std::vector<std::string> mount = absl::StrSplit(line, ' ');
      if (mount.size() < 10 || mount.end()[-3] != (group[1].empty() ? "cgroup2" : "cgroup"))
        continue;
      if (!group[1].empty() && !has_controller(mount.back())) continue;
      for (std::string& field : mount) absl::CUnescape(field, &field);
      folders.emplace_back(root + mount[4]);
      for (const fs::path& name : fs::path(group[2]).lexically_relative(mount[3])) {
        if (name == "..") break;
        folders.push_back(folders.back() / name);
      }
    }
  }
  return folders;
}

}  // namespace

int64_t HostMemoryBytes(const std::string& root) {
  int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGE_SIZE);
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(folder / file) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int HostCores(const std::string& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(cores);
}

}  // namespace vecreduce::device
