#pragma once

#include <functional>
#include <future>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "vecreduce/options.h"
#include "vecreduce/rpc.h"

namespace vecreduce::client {
namespace internal {

class Connection;

// Where each kind of call lies in a stream's messages.
#define VECREDUCE_STREAMED(Name, field)                                                           \
  inline v1::Name##Request& Slot(v1::StreamRequest& message, const v1::Name##Request* /*kind*/) { \
    return *message.mutable_##field();                                                            \
  }                                                                                               \
  inline v1::Name##Response& Slot(v1::StreamResponse& message,                                    \
                                  const v1::Name##Request* /*kind*/) {                            \
    return *message.mutable_##field();                                                            \
  }
VECREDUCE_STREAMED(Normalize, normalize)
VECREDUCE_STREAMED(ReduceByKey, reduce_by_key)
VECREDUCE_STREAMED(ArgMax, arg_max)
VECREDUCE_STREAMED(Similarity, similarity)
VECREDUCE_STREAMED(Reduce, reduce)
#undef VECREDUCE_STREAMED

}  // namespace internal

// Normalize, ReduceByKey, ArgMax, Similarity or Reduce.
template <typename Request>
concept Streamable =
    requires(v1::StreamRequest message, const Request* kind) { internal::Slot(message, kind); };

// Many calls on one gRPC stream, which costs less for each than a call of its own. Calls are sent
// in order and answered in any order, and each sees what earlier ones stored. One that fails leaves
// the stream open; if the stream itself fails, every call on it gets that status. Nothing is
// retried, since that would change the order. Thread-safe.
class Stream {
 public:
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  // Cancels the calls that are still unanswered. Not to be run by one of their callbacks.
  ~Stream();

  // `done` runs exactly once: on the stream's thread, where it may send more calls but must not
  // wait for any, or at once if the stream has ended. Other threads block here while the server
  // takes requests more slowly than they come.
  template <Streamable Request>
  void Async(Request request, Callback<Request> done) {
    constexpr const Request* kKind = nullptr;
    v1::StreamRequest message;
    if (internal::Writes(request) && !may_write_.ok()) return done(may_write_);
    internal::Slot(message, kKind) = std::move(request);
    Send(std::move(message), [done = std::move(done)](absl::StatusOr<v1::StreamResponse> reply) {
      if (!reply.ok()) return done(reply.status());
      done(std::move(internal::Slot(*reply, kKind)));
    });
  }

  template <Streamable Request>
  std::future<Result<Request>> Async(Request request) {
    return internal::ToFuture<Request>(
        [&](Callback<Request> done) { Async(std::move(request), std::move(done)); });
  }

  // Takes no more calls, waits for every answer, and returns the status of the stream itself.
  absl::Status Close();

 private:
  friend class Client;
  class Impl;
  using Done = std::function<void(absl::StatusOr<v1::StreamResponse>)>;

  Stream(std::unique_ptr<Impl> impl, absl::Status may_write);
  void Send(v1::StreamRequest message, Done done);

  std::unique_ptr<Impl> impl_;
  absl::Status may_write_;
};

}  // namespace vecreduce::client
