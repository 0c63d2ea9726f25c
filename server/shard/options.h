#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace vecreduce::service {
class Service;
class Shards;
}  // namespace vecreduce::service

namespace vecreduce::shard {

struct Options {
  uint32_t index = 0;
  std::vector<std::string> peers;  // HOST:PORT of every shard, by index. Its own is never called

  // Paths, which are read for each new connection. Without `tls_cert`, peers are called in
  // plaintext.
  std::string tls_cert;
  std::string tls_key;
  std::string peer_ca;    // empty: the system's authorities
  std::string peer_name;  // that peers' certificates have. Empty: each one's host
};

// It calls no peer yet. `service` must outlive it, and it every job, finder and part of its own.
std::unique_ptr<service::Shards> Join(service::Service& service, Options options);

}  // namespace vecreduce::shard
