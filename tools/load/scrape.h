// Reads a server's /metrics.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace vecreduce::load {

inline constexpr const char* kStages[] = {"decode", "queue",    "upload",
                                          "kernel", "download", "encode"};

class Scrape {
 public:
  // `address` is HOST:PORT. Gives up on a server that takes five seconds.
  static absl::StatusOr<Scrape> Fetch(const std::string& address);
  static Scrape Parse(const std::string& text);

  // What the counters and histograms gained after `earlier`.
  Scrape Since(const Scrape& earlier) const;

  // The sum of the series of `name` that have all of `labels`, each written as `stage="queue"`.
  double Sum(const std::string& name, const std::vector<std::string>& labels) const;

  // Each is for an operation such as "Normalize", and empty if the server has seen none.
  std::optional<double> MeanBatch(const std::string& operation) const;
  std::optional<double> MeanStageSeconds(const std::string& operation,
                                         const std::string& stage) const;

 private:
  std::optional<double> Mean(const std::string& histogram,
                             const std::vector<std::string>& labels) const;

  std::map<std::string, double> series_;  // by name and labels, as the server wrote them
};

// The label that selects one operation's series.
inline std::string OperationLabel(const std::string& operation) {
  return "operation=\"" + operation + "\"";
}

}  // namespace vecreduce::load
