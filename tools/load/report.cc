#include "tools/load/report.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace vecreduce::load {
namespace {

struct Quantile {
  const char* name;
  double share;
};

constexpr Quantile kQuantiles[] = {{"p50", 0.5}, {"p99", 0.99}, {"p99.9", 0.999}, {"max", 1}};

std::optional<double> Milliseconds(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  return *seconds * 1e3;
}

std::optional<double> LatencyMs(const Report& report, double share) {
  const double seconds = report.tally.latency.QuantileSeconds(share);
  return seconds > 0 ? Milliseconds(seconds) : std::nullopt;
}

std::optional<double> StageMs(const Report& report, const char* stage) {
  return Milliseconds(report.server.MeanStageSeconds(report.operation, stage));
}

double PerSecond(const Report& report, int64_t count) {
  return static_cast<double>(count) / report.seconds;
}

// The members of a JSON object. Keys are the program's own words, and need no escaping.
class Object {
 public:
  Object& Json(const std::string& key, const std::string& json) {
    members_.push_back(absl::StrCat("\"", key, "\": ", json));
    return *this;
  }
  Object& Number(const std::string& key, std::optional<double> value) {
    return Json(key, value ? absl::StrFormat("%.7g", *value) : "null");
  }
  Object& Count(const std::string& key, int64_t value) { return Json(key, absl::StrCat(value)); }

  std::string Text() const { return "{" + absl::StrJoin(members_, ", ") + "}"; }

 private:
  std::vector<std::string> members_;
};

}  // namespace

std::string AsTable(const Report& report) {
  const DriverOptions& options = report.options;
  const Tally& tally = report.tally;
  std::string table;
  const auto row = [&](const std::string& name, const std::string& value) {
    absl::StrAppendFormat(&table, "%-13s %s\n", name, value);
  };
  row("load", absl::StrFormat("%s, %s, %s on %d connection%s", report.operation,
                              options.streamed ? "streamed" : "unary",
                              options.rate > 0 ? absl::StrCat(options.rate, " calls/s")
                                               : absl::StrCat(options.in_flight, " in flight"),
                              options.connections, options.connections == 1 ? "" : "s"));
  row("throughput", absl::StrFormat("%.1f calls/s (%d in %.2f s)", PerSecond(report, tally.calls),
                                    tally.calls, report.seconds));
  row("payload", absl::StrFormat("%.1f MB/s sent, %.1f MB/s received",
                                 PerSecond(report, tally.bytes_sent) / 1e6,
                                 PerSecond(report, tally.bytes_received) / 1e6));
  for (const auto& [name, share] : kQuantiles) {
    if (const auto ms = LatencyMs(report, share)) row(name, absl::StrFormat("%.3f ms", *ms));
  }
  const std::optional<double> batch = report.server.MeanBatch(report.operation);
  row("mean batch", batch ? absl::StrFormat("%.1f calls", *batch) : "unknown (see --metrics)");
  std::vector<std::string> stages;
  for (const char* stage : kStages) {
    if (const auto ms = StageMs(report, stage)) {
      stages.push_back(absl::StrFormat("%s %.3f", stage, *ms));
    }
  }
  if (!stages.empty()) row("stages, ms", absl::StrJoin(stages, ", "));
  if (tally.unsent > 0) row("unsent", absl::StrCat(tally.unsent, " (the load fell behind --rate)"));
  row("errors", absl::StrCat(tally.Errors()));
  for (const auto& [code, failed] : tally.failures) {
    row("", absl::StrCat(failed.count, " ", absl::StatusCodeToString(code), ": ", failed.example));
  }
  return table;
}

std::string AsJson(const Report& report) {
  const Tally& tally = report.tally;
  Object latency;
  for (const auto& [name, share] : kQuantiles) latency.Number(name, LatencyMs(report, share));
  Object stages;
  for (const char* stage : kStages) stages.Number(stage, StageMs(report, stage));
  Object errors;
  for (const auto& [code, failed] : tally.failures) {
    errors.Count(absl::StatusCodeToString(code), failed.count);
  }
  const double rate = report.options.rate;
  return Object()
             .Json("operation", "\"" + report.operation + "\"")
             .Json("streamed", report.options.streamed ? "true" : "false")
             .Number("rate", rate > 0 ? std::optional(rate) : std::nullopt)
             .Count("in_flight", report.options.in_flight)
             .Count("connections", report.options.connections)
             .Number("seconds", report.seconds)
             .Count("calls", tally.calls)
             .Number("calls_per_second", PerSecond(report, tally.calls))
             .Number("bytes_sent_per_second", PerSecond(report, tally.bytes_sent))
             .Number("bytes_received_per_second", PerSecond(report, tally.bytes_received))
             .Json("latency_ms", latency.Text())
             .Number("mean_batch", report.server.MeanBatch(report.operation))
             .Json("stage_ms", stages.Text())
             .Count("unsent", tally.unsent)
             .Count("errors", tally.Errors())
             .Json("errors_by_code", errors.Text())
             .Text() +
         "\n";
}

}  // namespace vecreduce::load
