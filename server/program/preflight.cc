#include "server/program/preflight.h"

#include <netdb.h>
#include <netinet/in.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/grpc/listeners.h"
#include "server/store/file.h"
#include "spdlog/spdlog.h"

namespace vecreduce {
namespace {

absl::Status Bad(absl::string_view flag, absl::string_view value, absl::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat("--", flag, "=", value, ": ", why));
}

std::string LastError() { return std::generic_category().message(errno); }

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Resolved> Resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  absl::string_view host = absl::string_view(address).substr(0, colon);
  const bool bracketed = absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]");
  int port = -1;
  if (colon == std::string::npos || host.empty() || (!bracketed && absl::StrContains(host, ':')) ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 0 || port > 65'535) {
    return absl::InvalidArgumentError("write HOST:PORT, such as 127.0.0.1:50051 or [::]:50051");
  }
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(std::string(host).c_str(), absl::StrCat(port).c_str(), &hints, &found);
  if (error != 0) return absl::InvalidArgumentError(gai_strerror(error));
  return Resolved(found, &freeaddrinfo);
}

// Binds the address and lets it go again.
absl::Status CheckAddress(absl::string_view flag, const std::string& address) {
  const absl::StatusOr<Resolved> resolved = Resolve(address);
  if (!resolved.ok()) return Bad(flag, address, resolved.status().message());
  absl::Status failure;
  bool bound = false;
  for (const addrinfo* each = resolved->get(); each != nullptr; each = each->ai_next) {
    const int socket = ::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (socket < 0 && errno == EAFNOSUPPORT) {
      bound = true;  // on a machine without IPv6, gRPC takes [::] as 0.0.0.0
      continue;
    }
    const absl::Cleanup closer = [socket] { close(socket); };
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(socket, each->ai_addr, each->ai_addrlen) == 0) {
      bound = true;
    } else if (errno == EADDRINUSE) {
      return Bad(flag, address, "the port is taken; stop what has it, or choose another");
    } else {
      failure = Bad(flag, address, LastError());
    }
  }
  return bound ? absl::OkStatus() : failure;
}

// gRPC replaces a socket that is in its way, even one that another server listens on.
absl::Status CheckUnixSocket(const std::string& address, const std::string& path) {
  sockaddr_un name{.sun_family = AF_UNIX};
  // gRPC reads the address as a URI, and so would listen somewhere else.
  if (path.empty() || path.size() >= sizeof name.sun_path ||
      path.find_first_of("%?#") != std::string::npos) {
    return Bad("listen", address, "a socket's path has 1 to 107 bytes, and no %, ? or #");
  }
  path.copy(name.sun_path, path.size());
  const int socket = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const absl::Cleanup closer = [socket] { close(socket); };
  const auto* const generic = reinterpret_cast<const sockaddr*>(&name);
  if (bind(socket, generic, sizeof name) == 0) {
    unlink(path.c_str());
    return absl::OkStatus();
  }
  if (errno != EADDRINUSE) return Bad("listen", address, LastError());
  std::error_code ignored;
  const bool abandoned = std::filesystem::is_socket(path, ignored) &&
                         connect(socket, generic, sizeof name) != 0 && errno == ECONNREFUSED;
  if (abandoned) return absl::OkStatus();
  return Bad("listen", address, "the path is taken; stop what has it, or choose another");
}

absl::StatusOr<std::string> ReadFile(absl::string_view flag, const std::string& path) {
  absl::StatusOr<std::string> text = store::ReadSmallFile(path);
  return text.ok() ? text : Bad(flag, path, text.status().message());
}

absl::Status CheckTls(const ServerOptions& options) {
  const std::string& cert = options.tls_cert;
  const std::string& key = options.tls_key;
  const std::string& ca = options.tls_client_ca;
  if (cert.empty() && key.empty() && ca.empty()) return absl::OkStatus();
  if (cert.empty() || key.empty()) {
    return absl::InvalidArgumentError("TLS needs both --tls_cert and --tls_key");
  }
  VR_RETURN_IF_ERROR(ReadFile("tls_cert", cert).status());
  VR_RETURN_IF_ERROR(ReadFile("tls_key", key).status());

  SSL_CTX* const tls = SSL_CTX_new(TLS_server_method());
  const absl::Cleanup freer = [tls] {
    SSL_CTX_free(tls);
    ERR_clear_error();
  };
  SSL_CTX_set_default_passwd_cb(tls, [](char*, int, int, void*) { return 0; });  // never prompt
  if (SSL_CTX_use_PrivateKey_file(tls, key.c_str(), SSL_FILETYPE_PEM) != 1) {
    return Bad("tls_key", key, "not a private key in PEM form without a passphrase");
  }
  if (SSL_CTX_use_certificate_chain_file(tls, cert.c_str()) != 1) {
    return Bad("tls_cert", cert, "not a usable certificate in PEM form");
  }
  if (SSL_CTX_check_private_key(tls) != 1) return Bad("tls_key", key, "not the key of --tls_cert");
  for (const auto& [flag, path] : {std::pair{"tls_client_ca", ca}, {"peer_ca", options.peer_ca}}) {
    if (path.empty()) continue;
    VR_RETURN_IF_ERROR(ReadFile(flag, path).status());
    if (SSL_CTX_load_verify_locations(tls, path.c_str(), nullptr) != 1) {
      return Bad(flag, path, "not a list of certificates in PEM form");
    }
  }
  return absl::OkStatus();
}

bool IsLoopback(const addrinfo& address) {
  if (address.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6*>(address.ai_addr)->sin6_addr);
  }
  const in_addr_t host = ntohl(reinterpret_cast<sockaddr_in*>(address.ai_addr)->sin_addr.s_addr);
  return host >> 24 == IN_LOOPBACKNET;
}

}  // namespace

absl::Status Preflight(const ServerOptions& options) {
  VR_RETURN_IF_ERROR(CheckTls(options));
  for (const auto& [flag, address] : {std::pair{"metrics_listen", options.metrics_listen},
                                      {"health_listen", options.health_listen},
                                      {"http_listen", options.http_listen}}) {
    if (!address.empty()) VR_RETURN_IF_ERROR(CheckAddress(flag, address));
  }
  if (const auto path = rpc::UnixPathOf(options.listen))
    return CheckUnixSocket(options.listen, *path);
  return CheckAddress("listen", options.listen);
}

absl::StatusOr<ListeningSocket> ListenAt(absl::string_view flag, const std::string& address) {
  VR_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  const addrinfo* chosen = resolved.get();
  for (const addrinfo* each = chosen; each != nullptr && chosen->ai_family != AF_INET;
       each = each->ai_next) {
    if (each->ai_family == AF_INET) chosen = each;
  }
  const int socket = ::socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (socket < 0 && errno == EAFNOSUPPORT && address.starts_with("[::]:")) {
    return ListenAt(flag, "0.0.0.0" + address.substr(4));  // as gRPC does
  }
  absl::Cleanup closer = [socket] { close(socket); };
  const int on = 1, off = 0;
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  sockaddr_in6 bound{};  // IPv4's has its port in the same place
  socklen_t size = sizeof bound;
  if (bind(socket, chosen->ai_addr, chosen->ai_addrlen) != 0 || listen(socket, SOMAXCONN) != 0 ||
      getsockname(socket, reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return Bad(flag, address, LastError());
  }
  std::move(closer).Cancel();
  return ListeningSocket{socket, ntohs(bound.sin6_port), IsLoopback(*chosen)};
}

void WarnIfExposed(const ServerOptions& options) {
  for (const auto& [flag, address] :
       {std::pair{"listen", options.listen}, {"http_listen", options.http_listen}}) {
    if (rpc::UnixPathOf(address)) continue;
    const absl::StatusOr<Resolved> resolved = Resolve(address);
    const addrinfo* exposed = resolved.ok() ? resolved->get() : nullptr;
    while (exposed != nullptr && IsLoopback(*exposed)) exposed = exposed->ai_next;
    if (exposed == nullptr) continue;
    if (options.token_file.empty() && options.tls_client_ca.empty()) {
      spdlog::warn(
          "--{}={} is beyond loopback, and anyone who can reach it may read, replace and delete "
          "tensors; set --token_file or --tls_client_ca",
          flag, address);
    } else if (options.tls_cert.empty()) {
      spdlog::warn(
          "--{}={} is beyond loopback, and tokens and data travel in plaintext; set --tls_cert "
          "and --tls_key",
          flag, address);
    }
  }
}

std::string WithPort(const std::string& address, int port) {
  if (rpc::UnixPathOf(address)) return address;
  return absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
}

}  // namespace vecreduce
