#include "tests/support/relay.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tests/support/server_process.h"

namespace vecreduce::test {
namespace {

constexpr int kPollMilliseconds = 20;
constexpr int64_t kBlockBytes = 64 << 10;

// Returns the bytes moved, or 0 if either side has closed.
int64_t Move(int from, int to, int64_t at_most) {
  std::array<char, kBlockBytes> block;
  const ssize_t count = read(from, block.data(), std::min(at_most, kBlockBytes));
  return count > 0 && send(to, block.data(), count, MSG_NOSIGNAL) == count ? count : 0;
}

}  // namespace

Relay::Relay(std::string server_address, Fault fault, std::function<int64_t()> allowance)
    : server_address_(std::move(server_address)),
      fault_(fault),
      allowance_(std::move(allowance)),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in own{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof own;
  if (bind(listener_, reinterpret_cast<sockaddr*>(&own), size) == 0) listen(listener_, 16);
  getsockname(listener_, reinterpret_cast<sockaddr*>(&own), &size);
  address_ = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

Relay::~Relay() {
  thread_ = {};
  close(listener_);
}

void Relay::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    pollfd waiting{listener_, POLLIN};
    if (poll(&waiting, 1, kPollMilliseconds) <= 0) continue;
    const std::array ends = {accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC),
                             ConnectToLoopback(server_address_)};
    for (const int end : ends) {
      const int on = 1;
      const linger reset_on_close{1, 0};
      setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      setsockopt(end, SOL_SOCKET, SO_LINGER, &reset_on_close, sizeof reset_on_close);
    }
    if (ends[0] >= 0 && ends[1] >= 0) Carry(ends[0], ends[1], stop);
    for (const int end : ends) close(end);
  }
}

void Relay::Carry(int client, int server, const std::stop_token& stop) {
  int64_t left = allowance_();
  while (!stop.stop_requested() && (left > 0 || fault_ == Fault::kStall)) {
    std::array<pollfd, 3> ends = {
        {{left > 0 ? client : -1, POLLIN}, {server, POLLIN}, {listener_, POLLIN}}};
    poll(ends.data(), ends.size(), kPollMilliseconds);
    if (ends[2].revents != 0) return;
    if (ends[0].revents != 0) {
      const int64_t moved = Move(client, server, left);
      if (moved == 0) return;
      left -= moved;
    }
    if (ends[1].revents != 0 && Move(server, client, kBlockBytes) == 0) return;
  }
}

}  // namespace vecreduce::test
