#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace vecreduce::client::internal {
namespace {

// gRPC aborts the process on a header that it cannot send. The value may be secret: never quote it.
absl::Status CheckHeader(const char* option, const std::string& value) {
  if (std::ranges::all_of(value, absl::ascii_isprint)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(option, " must be printable ASCII, with no line break"));
}

absl::StatusOr<std::string> ReadPem(const char* option, const std::string& path) {
  if (path.empty()) return std::string();
  const std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", option, " ", path));
  std::ostringstream text;
  text << file.rdbuf();
  if (!absl::StrContains(text.str(), "-----BEGIN ")) {
    return absl::InvalidArgumentError(absl::StrCat(option, " ", path, " is not a PEM file"));
  }
  return text.str();
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> MakeCredentials(
    const std::optional<TlsOptions>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  if (tls->cert_file.empty() != tls->key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a certificate and its key");
  }
  grpc::SslCredentialsOptions pem;
  VR_ASSIGN_OR_RETURN(pem.pem_root_certs, ReadPem("the CA file", tls->ca_file));
  VR_ASSIGN_OR_RETURN(pem.pem_cert_chain, ReadPem("the certificate", tls->cert_file));
  VR_ASSIGN_OR_RETURN(pem.pem_private_key, ReadPem("the key", tls->key_file));
  return grpc::SslCredentials(pem);
}

grpc::ChannelArguments MakeArguments(const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // the server's limit is the one that counts
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own retries are set for a whole method, but whether one is safe depends on the request.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // By default a restarted server is noticed after up to two minutes, long past the last retry.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1'000);
  // Without pings, a call with no deadline waits for ever on a host that has vanished.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (options.round_robin) arguments.SetLoadBalancingPolicyName("round_robin");
  if (options.tls && !options.tls->server_name.empty()) {
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  }
  return arguments;
}

// The wait that the server asked for when it turned a call away. Negative: do not come back.
std::optional<absl::Duration> Pushback(const grpc::ClientContext& context) {
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto found = trailers.find("grpc-retry-pushback-ms");
  int64_t milliseconds = 0;
  if (found == trailers.end() ||
      !absl::SimpleAtoi({found->second.data(), found->second.size()}, &milliseconds)) {
    return std::nullopt;
  }
  return absl::Milliseconds(milliseconds);
}

// From 1 to 1.5, so that callers who failed together do not return together.
double Jitter() {
  thread_local std::minstd_rand random(std::random_device{}());
  return std::uniform_real_distribution(1.0, 1.5)(random);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Connection>> Connection::Open(const std::string& address,
                                                                   ClientOptions options) {
  if (address.empty() || address.starts_with("http://") || address.starts_with("https://")) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address is \"", address, "\"; write it as HOST:PORT"));
  }
  if (options.block_bytes < 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("block_bytes is ", options.block_bytes, "; it must be positive"));
  }
  VR_RETURN_IF_ERROR(CheckHeader("the token", options.token));
  VR_RETURN_IF_ERROR(CheckHeader("the route", options.route));
  VR_ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(options.tls));
  auto channel = grpc::CreateCustomChannel(address, credentials, MakeArguments(options));
  return std::make_shared<const Connection>(std::move(channel), std::move(options));
}

Attempts::Attempts(const Connection& connection, const CallOptions& options)
    : options_(connection.options()),
      route_(options.route.value_or(options_.route)),
      deadline_(absl::Now() + options.timeout.value_or(options_.timeout)),
      backoff_(options_.retry.initial_backoff) {}

absl::Status Attempts::Check(bool writes) const {
  if (writes && options_.round_robin) {
    return absl::FailedPreconditionError(
        "round_robin would send this write to only one of the servers; write through a client "
        "without it, connected to one server or to the proxy with a route");
  }
  return CheckHeader("the route", route_);
}

void Attempts::Prepare(grpc::ClientContext& context) const {
  if (deadline_ != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline_));
  if (!options_.token.empty()) context.AddMetadata("authorization", "Bearer " + options_.token);
  if (!route_.empty()) context.AddMetadata("x-vecreduce-route", route_);
}

std::optional<absl::Duration> Attempts::NextDelay(const absl::Status& status,
                                                  const grpc::ClientContext& context) {
  if (!absl::IsUnavailable(status) || ++made_ >= options_.retry.max_attempts) return std::nullopt;
  const std::optional<absl::Duration> pushback = Pushback(context);
  if (pushback && *pushback < absl::ZeroDuration()) return std::nullopt;
  const absl::Duration delay = pushback.value_or(backoff_) * Jitter();
  backoff_ = std::min(backoff_ * 2, options_.retry.max_backoff);
  // Giving up now keeps the cause, which DEADLINE_EXCEEDED would hide.
  if (absl::Now() + delay >= deadline_) return std::nullopt;
  return delay;
}

}  // namespace vecreduce::client::internal
