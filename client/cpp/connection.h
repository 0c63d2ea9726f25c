// What every kind of call shares: the channel, the headers, the deadline and when to try again.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "vecreduce/options.h"

namespace vecreduce::client::internal {

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// A channel with sockets of its own, shared with no other Connection.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<const Connection>> Open(const std::string& address,
                                                                ClientOptions options);

  Connection(std::shared_ptr<grpc::Channel> channel, ClientOptions options)
      : channel_(std::move(channel)), options_(std::move(options)) {}

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const ClientOptions& options() const { return options_; }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  ClientOptions options_;
};

// The attempts at one call, which share its deadline. `connection` must outlive this.
class Attempts {
 public:
  Attempts(const Connection& connection, const CallOptions& options);

  // Whether the call can be sent with these options.
  absl::Status Check(bool writes) const;

  // Gives a fresh context the call's headers and deadline.
  void Prepare(grpc::ClientContext& context) const;

  // After an attempt has ended: how long to wait before the next, or nothing if `status` is final.
  std::optional<absl::Duration> NextDelay(const absl::Status& status,
                                          const grpc::ClientContext& context);

 private:
  const ClientOptions& options_;
  std::string route_;
  absl::Time deadline_;
  absl::Duration backoff_;
  int made_ = 0;
};

}  // namespace vecreduce::client::internal
