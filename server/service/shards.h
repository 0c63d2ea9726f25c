// What the service needs of a server that holds only a share of each table. server/shard has it.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>

#include "server/api/decode.h"
#include "server/service/caller.h"
#include "server/service/methods.h"

namespace vecreduce::v1 {
class AskRequest_Addressee;
}

namespace vecreduce::service {

// A job that all shards work on. It never goes to the engine, whose contract it keeps.
class SpreadJob : public ops::Job {
 public:
  virtual void Start(const ops::Submission& from) = 0;
  // Once, after it has come back ok.
  virtual void TakeReply(google::protobuf::Message& response) const = 0;

 private:
  batch::Demand Describe() const final { return {}; }
  ops::Fields ReplyFields() const final { return {}; }
  void RunBatch(ops::Batch& /*batch*/) const final { std::abort(); }
};

// This shard's work on one v1::Part.
class PartCall {
 public:
  using Done = std::function<void(PartCall&)>;

  virtual ~PartCall() = default;
  // Asks for it to be done early. Any thread may call it, at any time.
  virtual void Cancel() = 0;

  // Once it is done.
  absl::Status status;
  std::string answer;    // a v1::PartAnswer
  batch::Ticket ticket;  // which covers that
};

// Any thread may call any method.
class Shards {
 public:
  virtual ~Shards() = default;

  // As Service::Decode. It gives null for a request that names no table, and else a SpreadJob.
  virtual api::Decoded Decode(const google::protobuf::Message& request, const Caller& caller,
                              bool may_block, batch::Ticket& ticket) = 0;
  // As Method::open, but the session finds the rows of all shards. `caller` outlives it.
  virtual std::unique_ptr<api::Session> Open(const Method& method, api::SessionContext context,
                                             const Caller& caller) = 0;

  // For calls from peers.

  virtual absl::Status CheckAddressee(const v1::AskRequest_Addressee& addressee) const = 0;
  // Never waits, for a peer least of all. Calls `done` once, on another thread.
  virtual std::shared_ptr<PartCall> Answer(const Caller& caller,
                                           std::shared_ptr<const std::string> part,
                                           PartCall::Done done) = 0;
};

}  // namespace vecreduce::service
