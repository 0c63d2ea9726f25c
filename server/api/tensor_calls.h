// What TensorService's calls do, apart from gRPC and from who may make them.
//
// Everything here but ListTensors, destructors included, may wait for the device or the disk:
// keep it off the threads that poll completion queues. Nothing waits for another call's client,
// and nothing throws. One thread at a time uses a call; it need not be the same one.
#pragma once

#include <atomic>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/limits.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::api {

// Dropping it before Commit, or after a failure, leaves the old tensor.
class PutCall {
 public:
  PutCall(store::Store& store, const Limits& limits);
  ~PutCall();

  // Copies the message's rows to the device. After a failure, only drop the call.
  absl::Status Add(const v1::PutRequest& request);

  // Call once, when the stream has ended cleanly. While it waits for other calls it gives up if
  // `cancelled` is set.
  absl::StatusOr<v1::PutResponse> Commit(const std::atomic<bool>& cancelled);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Reads the version that was current at Start, however slowly, without holding up writers.
class GetCall {
 public:
  GetCall(store::Store& store, const Limits& limits);
  ~GetCall();

  // Keeps no reference to `request`.
  absl::Status Start(const v1::GetRequest& request);

  // False after Start: even a tensor without rows has one block, which gives its shape.
  bool done() const;

  // The next block of rows.
  absl::StatusOr<v1::GetResponse> Next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

absl::StatusOr<v1::ListResponse> ListTensors(const v1::ListRequest& request, store::Store& store);

absl::StatusOr<v1::DeleteResponse> DeleteTensor(const v1::DeleteRequest& request,
                                                store::Store& store,
                                                const std::atomic<bool>& cancelled);

}  // namespace vecreduce::api
