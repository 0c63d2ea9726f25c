// Which reply answers which request.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "vecreduce/v1/reduction.pb.h"
#include "vecreduce/v1/table.pb.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::client {

template <typename Request>
struct Rpc {};

#define VECREDUCE_RPC(Service, Name)                                            \
  template <>                                                                   \
  struct Rpc<v1::Name##Request> {                                               \
    using Response = v1::Name##Response;                                        \
    static constexpr const char* kMethod = "/vecreduce.v1." #Service "/" #Name; \
  }
VECREDUCE_RPC(ReductionService, Normalize);
VECREDUCE_RPC(ReductionService, ReduceByKey);
VECREDUCE_RPC(ReductionService, ArgMax);
VECREDUCE_RPC(ReductionService, Similarity);
VECREDUCE_RPC(ReductionService, Reduce);
VECREDUCE_RPC(ReductionService, Cluster);
VECREDUCE_RPC(ReductionService, ScoreFeatures);
VECREDUCE_RPC(ReductionService, GetInfo);
VECREDUCE_RPC(TensorService, List);
VECREDUCE_RPC(TensorService, Delete);
VECREDUCE_RPC(TableService, DeleteRows);
VECREDUCE_RPC(TableService, CountRows);
VECREDUCE_RPC(TableService, ListTables);
VECREDUCE_RPC(TableService, DropTable);
#undef VECREDUCE_RPC

template <typename Request>
using Result = absl::StatusOr<typename Rpc<Request>::Response>;

template <typename Request>
using Callback = std::function<void(Result<Request>)>;

namespace internal {

template <typename Request>
bool Writes(const Request& request) {
  if constexpr (requires { request.output(); }) return !request.output().store().empty();
  return requires { request.write_id(); };
}

// Hands `start` a callback, and returns what that is called with.
template <typename Request, typename Start>
std::future<Result<Request>> ToFuture(Start start) {
  auto promise = std::make_shared<std::promise<Result<Request>>>();
  std::future<Result<Request>> future = promise->get_future();
  start([promise](Result<Request> result) { promise->set_value(std::move(result)); });
  return future;
}

}  // namespace internal
}  // namespace vecreduce::client
