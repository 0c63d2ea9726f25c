#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/time/time.h"

namespace vecreduce::client {

// Files are in PEM format.
struct TlsOptions {
  std::string ca_file;  // empty: the system's roots
  // For mutual TLS.
  std::string cert_file;
  std::string key_file;
  // The name to expect in the server's certificate, where that is not the address's host.
  std::string server_name;
};

// UNAVAILABLE is retried; nothing else is. The wait is the one that the server asks for, or else
// doubles from `initial_backoff`, with jitter. Every write carries an id, so it takes effect at
// most once. If a call with `Output.store` did, and its inputs have changed since, its reply cannot
// be made again, and the retry ends with ALREADY_EXISTS.
struct RetryOptions {
  int max_attempts = 6;  // 1 turns retries off
  absl::Duration initial_backoff = absl::Milliseconds(50);
  absl::Duration max_backoff = absl::Seconds(2);
};

struct ClientOptions {
  std::optional<TlsOptions> tls;  // omitted: plaintext
  std::string token;
  // Sent as `x-vecreduce-route`, which a proxy hashes to choose the replica.
  std::string route;
  // Spread calls over every address that the name resolves to, as for a headless Service.
  // It suits sent and preloaded data. Writes are refused, since each would reach one replica alone.
  bool round_robin = false;
  // For each call, retries included.
  absl::Duration timeout = absl::InfiniteDuration();
  RetryOptions retry;
  // Uploads are cut into blocks of about this size, and at least one row.
  int64_t block_bytes = int64_t{2} << 20;
};

// What one call does differently from its client.
struct CallOptions {
  std::optional<absl::Duration> timeout;
  std::optional<std::string> route;
  // A stop request ends the call with CANCELLED.
  std::stop_token stop;
};

}  // namespace vecreduce::client
