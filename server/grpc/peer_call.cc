// PeerService.Ask, on which another shard sends the parts of its calls.
#include <algorithm>
#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status_macros.h"
#include "server/grpc/call.h"
#include "server/grpc/serialization.h"
#include "server/service/presentable.h"
#include "server/service/shards.h"
#include "vecreduce/v1/peer.pb.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;

// Whatever is answered during one write goes into the next.
class PeerCall final : public Call {
 public:
  using Call::Call;

 private:
  struct Item {
    uint64_t id = 0;
    Clock::time_point started;
    std::shared_ptr<service::PartCall> part;
  };

  // It stops reading while so many replies are unsent. Parts under way never stop it: admission
  // bounds those, and a peer must be able to cancel them.
  static constexpr size_t kMaxUnsent = 4096;
  static constexpr size_t kBatchBytes = 1 << 20;

  void OnStart() override {
    if (service().shards() == nullptr) {
      return Finish(absl::FailedPreconditionError("it runs without --shard"));
    }
    writing_ = true;
    WriteHeaders();
    Advance();
  }

  void OnRead(grpc::ByteBuffer* message) override {
    reading_ = false;
    if (message == nullptr) return End(absl::OkStatus());
    if (ending_) return;
    const absl::Status status = Take(*message);
    status.ok() ? Advance() : End(status);
  }

  absl::Status Take(grpc::ByteBuffer& message) {
    VR_RETURN_IF_ERROR(caller().identity.StillValid());
    // Each part claims its own bytes. A message that unfolds into far more is no shard's.
    const auto length = static_cast<int64_t>(message.Length());
    if (ParseCostOf(message, *v1::AskRequest::descriptor()).bytes > 4 * length + (4 << 20)) {
      return absl::ResourceExhaustedError("a message has too many questions");
    }
    v1::AskRequest request;
    VR_RETURN_IF_ERROR(Parse(message, request));
    if (!std::exchange(greeted_, true)) {
      VR_RETURN_IF_ERROR(service().shards()->CheckAddressee(request.addressee()));
    }
    for (v1::AskRequest::Question& question : *request.mutable_questions()) {
      if (question.id() <= last_id_) return absl::InvalidArgumentError("ids must rise");
      last_id_ = question.id();
      Begin(question);
    }
    for (const uint64_t id : request.cancelled()) {
      if (const auto item = running_.find(id); item != running_.end()) item->second.part->Cancel();
    }
    return absl::OkStatus();
  }

  void Begin(v1::AskRequest::Question& question) {
    constexpr int64_t kYear = int64_t{365} * 24 * 3600 * 1'000'000;
    const auto now = Clock::now();
    service::Caller asker = {.identity = caller().identity, .connection = caller().connection};
    if (const int64_t timeout = question.timeout_microseconds(); timeout > 0) {
      asker.deadline = now + std::chrono::microseconds(std::min(timeout, kYear));
    }
    const uint64_t id = question.id();
    Hold();
    running_[id] = {
        id, now,
        service().shards()->Answer(
            asker, std::make_shared<const std::string>(std::move(*question.mutable_part())),
            [this, id](service::PartCall& /*part*/) {
              loop().events().PostOnce([this, id] {
                OnAnswered(std::move(running_.extract(id).mapped()));
                Release();
              });
            })};
  }

  void OnAnswered(Item item) {
    service().RecordOnStream(method(), caller(), subject(), item.part->status.code(),
                             Clock::now() - item.started);
    unsent_.push_back(std::move(item));
    Advance();
  }

  void OnWritten(bool ok) override {
    writing_ = false;
    sending_.clear();
    ok ? Advance() : OnCancelled();
  }

  void OnCancelled() override { Break(absl::CancelledError("cancelled")); }
  void OnRevoked() override { Break(service::Revoked()); }

  // The peer ends the stream once it has its answers, so no question is lost on the way.
  void OnDrain() override {
    must_say_leaving_ = true;
    Advance();
  }

  void Break(absl::Status why) {
    broken_ = true;
    ending_ = std::move(why);
    for (const auto& [id, item] : running_) item.part->Cancel();
    Advance();
  }

  void End(absl::Status status) {
    if (!ending_) ending_ = std::move(status);
    Advance();
  }

  void Advance() {
    if (broken_) unsent_.clear();
    if (finished()) return;
    if (!writing_ && !broken_ && (must_say_leaving_ || !unsent_.empty())) Send();
    if (ending_) {
      if (running_.empty() && !writing_) Finish(*ending_);
    } else if (!reading_ && unsent_.size() < kMaxUnsent) {
      reading_ = true;
      Read(Patience::kEndless);
    }
  }

  void Send() {
    v1::AskResponse response;
    response.set_leaving(std::exchange(must_say_leaving_, false));
    for (size_t bytes = 0; !unsent_.empty(); unsent_.pop_front()) {
      service::PartCall& part = *unsent_.front().part;
      bytes += part.answer.size();
      if (bytes > kBatchBytes && !sending_.empty()) break;
      v1::AskResponse::Reply& reply = *response.add_replies();
      reply.set_id(unsent_.front().id);
      reply.set_answer(std::move(part.answer));
      if (!part.status.ok()) {
        reply.mutable_error()->set_code(static_cast<int>(part.status.code()));
        reply.mutable_error()->set_message(service::Presentable(part.status.message()));
      }
      sending_.push_back(std::move(part.ticket));
    }
    grpc::ByteBuffer bytes;
    Serialize(response, bytes);
    writing_ = true;
    Write(bytes);
  }

  absl::flat_hash_map<uint64_t, Item> running_;
  std::deque<Item> unsent_;
  std::vector<batch::Ticket> sending_;
  uint64_t last_id_ = 0;
  bool greeted_ = false;
  bool reading_ = false;
  bool writing_ = false;
  bool must_say_leaving_ = false;
  bool broken_ = false;  // nothing more is to be written
  std::optional<absl::Status> ending_;
};

}  // namespace

Call* NewPeerCall(CallLoop& loop) { return new PeerCall(loop); }

}  // namespace vecreduce::rpc
