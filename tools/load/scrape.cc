#include "tools/load/scrape.h"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace vecreduce::load {
namespace {

constexpr size_t kMaxReplyBytes = size_t{16} << 20;

size_t Append(char* data, size_t /*one*/, size_t size, void* to) {
  auto& text = *static_cast<std::string*>(to);
  return text.append(data, size).size() <= kMaxReplyBytes ? size : 0;
}

absl::StatusOr<std::string> Download(const std::string& address) {
  if (!absl::StrContains(address, ':') || absl::StrContains(address, '/')) {
    return absl::InvalidArgumentError(
        absl::StrCat("the metrics address is \"", address, "\"; write it as HOST:PORT"));
  }
  const std::string url = absl::StrCat("http://", address, "/metrics");
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  std::string text;
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(curl.get(), CURLOPT_TIMEOUT, 5L);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Append);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &text);
  const CURLcode code = curl_easy_perform(curl.get());
  if (code == CURLE_OK) return text;
  return absl::UnavailableError(absl::StrCat("cannot read ", url, ": ", curl_easy_strerror(code)));
}

}  // namespace

absl::StatusOr<Scrape> Scrape::Fetch(const std::string& address) {
  VR_ASSIGN_OR_RETURN(const std::string reply, Download(address));
  if (!absl::StrContains(reply, "vecreduce_build_info")) {
    return absl::FailedPreconditionError(absl::StrCat(
        address, " serves no vecreduce metrics; give the server's --metrics_listen address"));
  }
  return Parse(reply);
}

Scrape Scrape::Parse(const std::string& text) {
  Scrape scrape;
  for (const auto line : absl::StrSplit(text, '\n')) {
    const size_t space = line.rfind(' ');
    double value = 0;
    if (space != std::string::npos && line[0] != '#' &&
        absl::SimpleAtod(line.substr(space), &value)) {
      scrape.series_.emplace(line.substr(0, space), value);
    }
  }
  return scrape;
}

Scrape Scrape::Since(const Scrape& earlier) const {
  Scrape gain = *this;
  for (const auto& [series, value] : earlier.series_) gain.series_[series] -= value;
  return gain;
}

double Scrape::Sum(const std::string& name, const std::vector<std::string>& labels) const {
  double sum = 0;
  for (const auto& entry : series_) {
    const std::string& series = entry.first;
    const auto has = [&](const std::string& label) { return absl::StrContains(series, label); };
    if (series.substr(0, series.find('{')) == name && std::ranges::all_of(labels, has)) {
      sum += entry.second;
    }
  }
  return sum;
}

std::optional<double> Scrape::Mean(const std::string& histogram,
                                   const std::vector<std::string>& labels) const {
  const double count = Sum(histogram + "_count", labels);
  if (count <= 0) return std::nullopt;
  return Sum(histogram + "_sum", labels) / count;
}

std::optional<double> Scrape::MeanBatch(const std::string& operation) const {
  return Mean("vecreduce_batch_requests", {OperationLabel(operation)});
}

std::optional<double> Scrape::MeanStageSeconds(const std::string& operation,
                                               const std::string& stage) const {
  return Mean("vecreduce_stage_seconds", {OperationLabel(operation), "stage=\"" + stage + "\""});
}

}  // namespace vecreduce::load
