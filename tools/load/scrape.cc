#include "tools/load/scrape.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace vecreduce::load {
namespace {

constexpr size_t kMaxReplyBytes = size_t{16} << 20;

// HTTP/1.0, so that the reply is never chunked and ends when the connection does.
absl::StatusOr<std::string> Download(const addrinfo& peer, const std::string& address) {
  const auto failure = [&] {
    return absl::ErrnoToStatus(errno, "cannot read http://" + address + "/metrics");
  };
  const int fd = socket(peer.ai_family, peer.ai_socktype, peer.ai_protocol);
  if (fd < 0) return failure();
  const absl::Cleanup close_socket = [fd] { close(fd); };
  const timeval patience = {.tv_sec = 5};
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  const std::string request = absl::StrCat("GET /metrics HTTP/1.0\r\nHost: ", address, "\r\n\r\n");
  if (connect(fd, peer.ai_addr, peer.ai_addrlen) != 0 ||
      send(fd, request.data(), request.size(), MSG_NOSIGNAL) < 0) {
    return failure();
  }
  std::string reply;
  std::array<char, 16'384> buffer{};
  while (reply.size() < kMaxReplyBytes) {
    const ssize_t bytes = recv(fd, buffer.data(), buffer.size(), 0);
    if (bytes < 0) return failure();
    if (bytes == 0) break;
    reply.append(buffer.data(), bytes);
  }
  return reply;
}

absl::StatusOr<std::string> Download(const std::string& address) {
  const size_t colon = address.rfind(':');
  if (colon == std::string::npos || absl::StrContains(address, '/')) {
    return absl::InvalidArgumentError(
        absl::StrCat("the metrics address is \"", address, "\"; write it as HOST:PORT"));
  }
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* peers = nullptr;
  if (const int error = getaddrinfo(host.c_str(), &address[colon + 1], &hints, &peers)) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", address, ": ", gai_strerror(error)));
  }
  const absl::Cleanup free_peers = [peers] { freeaddrinfo(peers); };
  absl::StatusOr<std::string> reply;
  for (const addrinfo* peer = peers; peer != nullptr && !reply.ok(); peer = peer->ai_next) {
    reply = Download(*peer, address);
  }
  return reply;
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
