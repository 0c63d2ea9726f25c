// The life of one gRPC call, from its headers to its status.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/batch/worker_pool.h"
#include "server/grpc/event_loop.h"
#include "server/grpc/grpc_settings.h"
#include "server/service/service.h"

namespace vecreduce::rpc {

using batch::WorkerPool;

class Call;

// What the calls of all loops have in common.
struct Shared {
  service::Service& service;
  const std::chrono::nanoseconds stall_timeout;
  const bool spare_core;
  WorkerPool codec_workers;    // for large messages; they never block
  WorkerPool storage_workers;  // these may wait for the device or the disk
  WorkerPool write_workers;    // and these for other writes too, which must hold up no read
  // Every call writes these and reads the above, so they do not share a cache line.
  // Calls that were not refused at their headers, and are not yet over.
  alignas(64) std::atomic<int64_t> accepted_calls = 0;
  std::atomic<int64_t> call_objects = 0;  // those, and the ones that wait for a client
  std::atomic<int64_t> lent_results = 0;  // that gRPC still points into
};

// One loop and the calls on it. The tags that it gives the engine are Events.
class CallLoop final : public ops::Receiver {
 public:
  CallLoop(Shared& shared, std::unique_ptr<grpc::ServerCompletionQueue> queue);

  void Finished(std::span<void* const> tags) override;
  // Tells the open calls that the service has stopped serving. Any thread may call it.
  void Drain();

  Shared& shared() { return shared_; }
  EventLoop& events() { return events_; }

  CallLoop* next = this;  // the loops form a ring

 private:
  friend class Call;
  void EndStalledCalls();

  Shared& shared_;
  absl::flat_hash_set<Call*> calls_;
  EventLoop events_;
};

// A call runs on its loop, and deletes itself once nothing is outstanding. A subclass calls
// Finish exactly once, even if the client has gone, and never while a write is outstanding.
class Call {
 public:
  struct Route {
    const service::Method& method;
    RawService& service;
    int index;
  };

  // Makes a call that waits on `loop` for a client, and then makes its own successor. `route`
  // outlives them all. Any thread may call it.
  static void Listen(const Route& route, CallLoop& loop);

  explicit Call(CallLoop& loop);
  virtual ~Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  CallLoop& loop() const { return loop_; }
  service::Service& service() const { return loop_.shared().service; }
  const service::Method& method() const { return route_->method; }
  const service::Caller& caller() const { return caller_; }

  // Between these two the call stays alive. Release may delete it.
  void Hold() { ++holds_; }
  void Release();

  // Runs `work` on `pool`, and gives its status to `then` on the loop.
  void Offload(WorkerPool& pool, std::function<absl::Status()> work,
               std::function<void(const absl::Status&)> then);
  // Runs Service::CatchUp, and gives its status to `then` on the loop.
  void CatchUp(std::function<void(const absl::Status&)> then);

 protected:
  enum class Patience : uint8_t { kStallTimeout, kEndless };

  virtual void OnStart() = 0;
  // Null at the end of the client's messages, and also if the call was cancelled or has stalled.
  virtual void OnRead(grpc::ByteBuffer* message) = 0;
  virtual void OnWritten(bool /*ok*/) {}
  virtual void OnCancelled() {}
  virtual void OnDrain() {}
  // The token is no longer valid. A read that is outstanding then ends as if it had stalled.
  virtual void OnRevoked() {}

  // One read and one write may be outstanding. A read that outlasts Finish is dropped.
  void Read(Patience patience = Patience::kStallTimeout);
  // If another message follows at once, the two may share a packet. Not for the first write.
  void Write(const grpc::ByteBuffer& message, bool more_follow = false);
  void WriteHeaders();
  void Finish(const absl::Status& status);
  void Finish(const grpc::ByteBuffer& reply);

  // Covers kCallBytes from the start. It lasts until the reply has been sent.
  batch::Ticket& ticket() { return ticket_; }
  service::Subject& subject() { return subject_; }
  // Why the message that the call was waiting for did not come.
  absl::Status MissingRequest() const;
  bool finished() const { return finished_; }
  bool read_stalled() const { return read_stalled_; }

 private:
  friend class CallLoop;
  static constexpr auto kNever = batch::Clock::time_point::max();

  template <void (Call::*kHandler)(bool)>
  Event Bind() {
    return [this](bool ok) {
      (this->*kHandler)(ok);
      Release();
    };
  }
  void* Await(Event& event);
  void* AwaitWrite();

  void HandleArrival(bool ok);
  void HandleRead(bool ok);
  void HandleWrite(bool ok);
  void HandleDone(bool ok);
  absl::Status Accept();
  void RecordEnd(absl::StatusCode code);
  void EndIfStalled(batch::Clock::time_point now);
  void EndIfRevoked();

  CallLoop& loop_;
  const Route* route_ = nullptr;
  batch::Ticket ticket_;
  grpc::ServerContext context_;
  RawStream stream_{&context_};
  grpc::ByteBuffer received_;

  Event arrival_ = Bind<&Call::HandleArrival>();
  Event read_ = Bind<&Call::HandleRead>();
  Event write_ = Bind<&Call::HandleWrite>();
  Event done_ = Bind<&Call::HandleDone>();
  int holds_ = 0;

  service::Caller caller_;
  service::Subject subject_;
  bool accepted_ = false;
  bool revoked_ = false;
  bool finished_ = false;
  bool read_stalled_ = false;
  batch::Clock::time_point started_;
  batch::Clock::time_point read_due_ = kNever;
  batch::Clock::time_point write_due_ = kNever;
};

// One for each kind of service::Method.
Call* NewOperationCall(CallLoop& loop);
Call* NewPeerCall(CallLoop& loop);
Call* NewSessionCall(CallLoop& loop);
Call* NewStreamCall(CallLoop& loop);

}  // namespace vecreduce::rpc
