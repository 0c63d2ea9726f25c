// All of vecreduce but its transports.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/decode.h"
#include "server/api/parse_cost.h"
#include "server/batch/admission.h"
#include "server/metrics/metrics.h"
#include "server/service/caller.h"
#include "server/service/methods.h"

namespace vecreduce::engine {
class Engine;
}

namespace vecreduce::store {
class Namespaces;
}

namespace vecreduce::service {

class CallLog;
class Shards;
class Tokens;
struct Options;

// Such as "0.1.0".
const char* Version();

// Whether `status` refuses a call that has had no effect, and may be sent again even if it writes.
bool IsTurnedAway(const absl::Status& status);

// Grows `ticket` to `bytes`, or shrinks it if that frees enough to be worth admission's lock. A
// failure for now IsTurnedAway.
absl::Status Resize(batch::Ticket& ticket, int64_t bytes);

// Any thread may call any method.
class Service {
 public:
  using Message = google::protobuf::Message;

  // Returns once tensors are loaded. An error is one line that names the flag at fault.
  static absl::StatusOr<std::unique_ptr<Service>> Open(Options options);
  // Stops the engine. No job, ticket or session may outlive it.
  ~Service();

  // Makes one whole call on this thread, with the rights, limits, batching and metrics of any
  // other. The request's type tells the method. A reply in blocks comes as one message.
  absl::Status Call(const Message& request, Message& response, const Caller& caller = {});
  // What Call does between Admit and Record, for a transport that admits a call before it has the
  // request. `method` HasOneReply.
  absl::Status Answer(const Method& method, const Message& request, Message& response,
                      const Caller& caller, batch::Ticket& ticket);

  std::span<const Method> methods() const { return methods_; }
  // `request` must be that of a method.
  const Method& MethodFor(const Message& request) const;

  // The steps of Call, for a transport that must not block. Each counts its own refusals.

  // From the values of a call's headers of these names, which are empty if it lacks them.
  Identity Identify(absl::string_view authorization, absl::string_view traceparent) const;
  // Checks that the caller has a token and that calls are being taken, and claims kCallBytes.
  // Further rights are checked with the request in hand, so that the log can say what was refused.
  absl::StatusOr<batch::Ticket> Admit(const Method& method, const Caller& caller);
  // Claims memory, and checks nothing else: for a further call on a Stream.
  absl::StatusOr<batch::Ticket> Admit(const Caller& caller, int64_t bytes);
  // Whether a call must wait for what other servers have written, before Decode or OpenSession.
  // Only an operation needs its `request` for that.
  bool MustCatchUp(const Method& method, const Message* request) const;
  // Never waits. `done` runs on any thread, perhaps this one, and must not wait either.
  void CatchUp(std::function<void(const absl::Status&)> done);
  // Makes an operation's request a job, and `ticket` covers all that it will need. `cost` is that
  // of the request, or of a message that holds it. Unless `may_block`, it may give
  // api::WouldBlock().
  api::Decoded Decode(const Method& method, const Message& request, const api::ParseCost& cost,
                      int64_t max_reply_bytes, const Caller& caller, batch::Ticket& ticket,
                      bool may_block = true);
  // The same, from the rows that this server holds even if it is a shard.
  api::Decoded DecodeOwn(const Method& method, const Message& request, const api::ParseCost& cost,
                         int64_t max_reply_bytes, const Caller& caller, batch::Ticket& ticket,
                         bool may_block);
  // Until the receiver gets the tag, leave the job and the ticket alone, but for job.cancelled.
  void Submit(ops::Job& job, const ops::Submission& submission);
  // Then fills `response`, or says why not. A result without its `host` gets only dtype and shape.
  static absl::Status Encode(const ops::Job& job, const Caller& caller, Message& response);
  // In place of those three, for a method that is no operation. `caller` outlives the session.
  std::unique_ptr<api::Session> OpenSession(const Method& method, const Caller& caller);
  // Fills `subject` from a call's request, or from each until one has a name.
  void NoteSubject(const Message& request, Subject& subject) const;
  // Puts a call that has ended into the metrics and the log. Every call comes here once.
  void Record(const Method& method, const Caller& caller, const Subject& subject,
              absl::StatusCode code, std::chrono::nanoseconds elapsed);
  // The same for one call on a Stream.
  void RecordOnStream(const Method& method, const Caller& caller, const Subject& subject,
                      absl::StatusCode code, std::chrono::nanoseconds elapsed);
  // Counts `status` in vecreduce_rejected_total if it turns a call away, and returns it.
  absl::Status Counted(absl::Status status);

  // Refuses calls from now on, as a service that has lost its device does by itself.
  void StopServing();
  // Fails the jobs that are waiting, and waits for those that run. No job may be submitted after
  // it.
  void StopEngine();
  // UNAVAILABLE, saying why, once calls are refused.
  absl::Status Serving() const;

  // Before the first call of a server that holds a share of each table.
  void set_shards(Shards* shards) { shards_ = shards; }
  Shards* shards() const { return shards_; }  // or null

  // Reads --token_file now, as the service does by itself when the file changes.
  void ReloadTokens();

  const Limits& limits() const { return limits_; }  // with no default left to work out
  const v1::GetInfoResponse& info() const { return info_; }
  device::Device& device() { return *device_; }
  store::Namespaces& namespaces() { return *namespaces_; }
  // The caller's namespace, or the default one.
  store::Store& store(const Caller& caller = {}) {
    return caller.identity.store != nullptr ? *caller.identity.store : default_store_;
  }
  metrics::Metrics& metrics() { return metrics_; }
  engine::Engine& engine() { return *engine_; }

 private:
  enum class Phase : uint8_t { kServing, kDraining, kDeviceLost };

  Service(Options options, std::unique_ptr<device::Device> device,
          std::unique_ptr<store::Namespaces> namespaces, std::unique_ptr<Tokens> tokens);

  void Enter(Phase phase);
  absl::Status WholeReply(const Method& method, api::Session& session, Message& response,
                          const Caller& caller, batch::Ticket& ticket) const;

  const Limits limits_;
  v1::GetInfoResponse info_;
  std::atomic<Phase> phase_ = Phase::kServing;
  Shards* shards_ = nullptr;

  // Each uses those before it.
  const std::unique_ptr<device::Device> device_;
  const std::unique_ptr<store::Namespaces> namespaces_;
  store::Store& default_store_;
  alignas(64) batch::Admission admission_;  // every call writes to it, and only reads the above
  metrics::Metrics metrics_;
  const std::vector<Method> methods_;
  const std::unique_ptr<CallLog> log_;
  const std::unique_ptr<Tokens> tokens_;  // or null
  std::unique_ptr<engine::Engine> engine_;
};

}  // namespace vecreduce::service
