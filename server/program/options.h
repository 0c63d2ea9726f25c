#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "server/engine/limits.h"

namespace vecreduce {

// Each field is set by the flag of its name; `vecreduce-server --help` describes them.
struct ServerOptions {
  // HOST:PORT. Port 0 picks a free one. All but the first may be empty.
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string health_listen;
  std::string http_listen;

  std::string backend = "auto";
  int max_batch_requests = 1024;
  std::chrono::nanoseconds max_batch_delay{0};
  Limits limits;

  std::string data_dir;    // empty: none. The command line works out the flag's default
  bool in_memory = false;  // whether having none was asked for
  std::string preload_dir;
  std::string database;  // in place of `data_dir`. It may hold a password
  std::chrono::nanoseconds max_staleness{0};
  uint32_t shard = 0;              // the I of --shard=I/N
  std::vector<std::string> peers;  // N of them; none if the server is no shard
  std::string peer_ca;
  std::string peer_name;

  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  bool access_log = false;

  int rpc_threads = 0;  // 0: from the machine's cores
  int cpu_threads = 0;  // likewise
  std::chrono::nanoseconds stall_timeout = std::chrono::seconds(60);
  std::chrono::nanoseconds launch_timeout = std::chrono::seconds(30);
  std::chrono::nanoseconds shutdown_delay{0};
  std::chrono::nanoseconds shutdown_grace = std::chrono::seconds(25);

  // The program sets it, and tests that hold a server of their own do not.
  bool log_calls = false;
  // For tests, and without a flag: fills pooled buffers with garbage between uses.
  bool poison_pools = false;
};

}  // namespace vecreduce
