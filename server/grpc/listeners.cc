#include "server/grpc/listeners.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <filesystem>
#include <string_view>

#include "absl/strings/numbers.h"

namespace vecreduce::rpc {
namespace {

bool ListensAt(int descriptor, const std::optional<std::string>& path, int port) {
  int listens = 0;
  socklen_t size = sizeof listens;
  if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) {
    return false;
  }
  sockaddr_storage name = {};
  size = sizeof name;
  if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&name), &size) != 0) return false;
  if (name.ss_family == AF_UNIX) return path == reinterpret_cast<sockaddr_un&>(name).sun_path;
  return port == ntohs(name.ss_family == AF_INET ? reinterpret_cast<sockaddr_in&>(name).sin_port
                                                 : reinterpret_cast<sockaddr_in6&>(name).sin6_port);
}

}  // namespace

std::optional<std::string> UnixPathOf(const std::string& address) {
  constexpr std::string_view kScheme = "unix:";
  if (!address.starts_with(kScheme)) return std::nullopt;
  return address.substr(kScheme.size());
}

// An idle socket takes each one's place, so gRPC still has a descriptor of its own to close.
void StopListening(const std::string& address, int port) {
  const std::optional<std::string> path = UnixPathOf(address);
  const int idle = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    int descriptor = -1;
    if (absl::SimpleAtoi(entry.path().filename().string(), &descriptor) &&
        ListensAt(descriptor, path, port)) {
      dup3(idle, descriptor, O_CLOEXEC);
    }
  }
  close(idle);
  // Newer releases of gRPC would ask the idle socket which file to remove.
  if (path) unlink(path->c_str());
}

}  // namespace vecreduce::rpc
