#pragma once

#include <chrono>
#include <optional>

#include "server/engine/limits.h"
#include "server/grpc/tokens.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce {
namespace batch {
class Admission;
}
namespace engine {
class Engine;
}
namespace metrics {
class Metrics;
}
namespace store {
class Store;
}
}  // namespace vecreduce

namespace vecreduce::rpc {

// What calls use of the rest of the server.
struct Services {
  engine::Engine& engine;
  store::Store& store;
  batch::Admission& admission;
  metrics::Metrics& metrics;
  Limits limits;  // with no default left to work out
  v1::GetInfoResponse info;
  std::optional<Tokens> tokens;  // none: anyone may read and write
  std::chrono::nanoseconds stall_timeout;
};

}  // namespace vecreduce::rpc
