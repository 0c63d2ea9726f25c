#include <unistd.h>

#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include "bench/store/bench.h"
#include "server/store/reader.h"

#ifdef VECREDUCE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace vecreduce::bench {
namespace {

constexpr int64_t kRows = 1000;
constexpr int kRepeats = 21;
constexpr const char* kName = "writes";

// As the driver or the system counts them, not as the store does.
int64_t DeviceBytesInUse([[maybe_unused]] const device::Device& device) {
#ifdef VECREDUCE_WITH_CUDA
  if (device.on_gpu()) {
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    return static_cast<int64_t>(total - free);
  }
#endif
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

int64_t BytesWrittenToFiles() {
  std::ifstream counters("/proc/self/io");
  std::string name;
  for (int64_t value = 0; counters >> name >> value;) {
    if (name == "wchar:") return value;
  }
  throw std::runtime_error("/proc/self/io does not count writes on this system");
}

std::vector<int64_t> ScatteredRows(int64_t rows, std::mt19937_64& random) {
  std::set<int64_t> chosen;
  while (std::ssize(chosen) < std::min(kRows, rows)) {
    chosen.insert(static_cast<int64_t>(random() % rows));
  }
  std::vector<int64_t> at(chosen.begin(), chosen.end());
  std::ranges::shuffle(at, random);
  return at;
}

// Writes, reads back and compares. Returns the time of the Put.
double WriteOnce(const Setup& setup, bool append, std::mt19937_64& random) {
  const int64_t rows = setup.store.Find(kName)->shape[0];
  std::vector<int64_t> at = ScatteredRows(rows, random);
  store::Change change{kName, append ? store::Verb::kAppend : store::Verb::kOverwrite};
  if (append) {
    std::iota(at.begin(), at.end(), rows);
  } else {
    change.at_rows = at;
  }
  const std::vector<Float16> block = RandomRows(std::ssize(at), setup.width, random);
  const double seconds = Seconds([&] {
    const auto writer = store::Writer::Open(setup.store, std::move(change)).value();
    AddRepeated(*writer, block, std::ssize(at), setup.width);
    Check(writer->Commit(false).status());
  });
  const std::vector<std::byte> stored =
      store::Reader(setup.store, setup.store.Find(kName), at).Next(std::ssize(at)).value();
  if (std::memcmp(stored.data(), block.data(), stored.size()) != 0) {
    throw std::runtime_error("the rows read back are not those written");
  }
  return seconds;
}

Json Measure(const Setup& setup, bool append, std::mt19937_64& random) {
  WriteOnce(setup, append, random);  // fills the pools
  const int64_t memory_before = DeviceBytesInUse(setup.device);
  const int64_t disk_before = setup.persist ? BytesWrittenToFiles() : 0;
  std::vector<double> seconds(kRepeats);
  for (double& one : seconds) one = WriteOnce(setup, append, random);
  std::ranges::sort(seconds);
  Json cost = {{"median_ms", seconds[kRepeats / 2] * 1e3},
               {"slowest_ms", seconds.back() * 1e3},
               {"device_bytes", (DeviceBytesInUse(setup.device) - memory_before) / kRepeats}};
  if (setup.persist) cost["disk_bytes"] = (BytesWrittenToFiles() - disk_before) / kRepeats;
  return cost;
}

}  // namespace

Json MeasureWrites(const Setup& setup, int64_t rows) {
  std::mt19937_64 random(rows);
  Json report = {{"rows", rows}};
  const std::vector<Float16> block = RandomRows(kRows, setup.width, random);
  report["create_s"] = Seconds([&] {
    const auto writer =
        store::Writer::Open(setup.store, {.name = kName, .persist = setup.persist}).value();
    AddRepeated(*writer, block, rows, setup.width);
    Check(writer->Commit(false).status());
  });
  report["at_rows"] = Measure(setup, /*append=*/false, random);
  report["append"] = Measure(setup, /*append=*/true, random);
  report["delete_s"] = Seconds([&] { Check(setup.store.Delete(kName)); });
  return report;
}

}  // namespace vecreduce::bench
