// What can be found wrong with the options before anything slow has been done.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/program/options.h"

namespace vecreduce {

// Checks addresses and TLS files. gRPC would report their faults without the cause, or only at the
// first handshake.
absl::Status Preflight(const ServerOptions& options);

struct ListeningSocket {
  int descriptor;  // the caller's to close
  int port;
  bool loopback;
};

// For a library that takes one socket. Of the addresses that a name has, it prefers IPv4's.
absl::StatusOr<ListeningSocket> ListenAt(absl::string_view flag, const std::string& address);

// Logs a warning if other machines can reach a server that is not protected.
void WarnIfExposed(const ServerOptions& options);

// HOST:PORT with another port.
std::string WithPort(const std::string& address, int port);

}  // namespace vecreduce
