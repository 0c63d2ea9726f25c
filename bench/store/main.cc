// Benchmarks the store in this process, without gRPC, on FLOAT16 rows. Prints JSON.
#include <exception>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "bench/store/bench.h"
#include "server/service/options.h"

ABSL_FLAG(vecreduce::device::Backend, backend, vecreduce::device::Backend::kAuto,
          "auto, cuda or cpu");
ABSL_FLAG(int64_t, width, 768, "elements in a row");
ABSL_FLAG(std::vector<std::string>, rows, std::vector<std::string>({"100000", "10000000"}),
          "sizes of the corpora that 1,000 rows are written into");
ABSL_FLAG(double, fill_gb, 0, "if set, also grow a corpus to this size by appends and search it");
ABSL_FLAG(std::string, data_dir, "", "a scratch folder; if set, the corpora of --rows persist");

namespace vecreduce::bench {
namespace {

Json Run() {
  const std::string folder = absl::GetFlag(FLAGS_data_dir);
  const auto service = service::Service::Open({.device = {.backend = absl::GetFlag(FLAGS_backend)},
                                               .store = {.data_dir = folder}})
                           .value();
  const Setup setup{*service, service->device(), service->store(), absl::GetFlag(FLAGS_width),
                    !folder.empty()};
  if (!setup.store.List().empty()) {
    throw std::runtime_error("--data_dir holds tensors; name a new folder");
  }

  Json report = {
      {"device", setup.device.name()}, {"width", setup.width}, {"persist", setup.persist}};
  for (const std::string& rows : absl::GetFlag(FLAGS_rows)) {
    report["writes"].push_back(MeasureWrites(setup, std::stoll(rows)));
  }
  if (const double gb = absl::GetFlag(FLAGS_fill_gb); gb > 0) {
    report["fill"] = FillAndSearch(setup, static_cast<int64_t>(gb * 1e9));
  }
  return report;
}

}  // namespace
}  // namespace vecreduce::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  try {
    std::cout << vecreduce::bench::Run().dump(2) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "bench-store: " << error.what() << '\n';
    return 1;
  }
}
