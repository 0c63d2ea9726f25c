// Stream, which carries many calls of operations.
#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/api/names.h"
#include "server/api/tensor_codec.h"
#include "server/grpc/request_pipeline.h"
#include "server/grpc/serialization.h"
#include "server/service/presentable.h"

namespace vecreduce::rpc {
namespace {

using service::kCallBytes;

// The names that a stream's running calls will store. A call waits for any that it mentions, so
// no two store the same one.
using PendingNames = absl::flat_hash_set<std::string>;

// Calls are decoded in the order in which they came, so each pins its inputs before a later one can
// replace them. One that mentions a name which an earlier call has yet to store waits for that
// call, and the stream with it. All others run side by side.
class StreamCall final : public Call {
 public:
  using Call::Call;

 private:
  // One call of the stream, from its read to the end of its write.
  class Item final : public RequestPipeline {
   public:
    explicit Item(StreamCall& stream)
        : RequestPipeline(stream, ticket_), stream_(stream), method_(&stream.method()) {}
    ~Item() override { Weigh(0); }

    void Begin(grpc::ByteBuffer& message);
    // Runs the call if it has been parsed and need not wait for an earlier one.
    void RunIfFree();
    using RequestPipeline::bytes;

   private:
    void OnParsed(const absl::Status& status) override;
    void OnDecoded(const ops::Job& job) override;
    void OnComputed(const absl::Status& status) override;
    absl::StatusOr<Target> FindTarget();
    void Weigh(int64_t bytes) { stream_.window_bytes_ += bytes - std::exchange(weight_, bytes); }

    StreamCall& stream_;
    const service::Method* method_;  // Stream itself, until the operation is known
    batch::Ticket ticket_;
    const batch::Clock::time_point started_ = batch::Clock::now();
    service::Subject subject_;
    uint64_t id_ = 0;
    int64_t weight_ = 0;  // its share of the stream's window_bytes_
    bool held_back_ = false;
    std::vector<std::string> stores_;
  };

  // The stream stops reading at either bound, and HTTP/2 then stops the client.
  static constexpr size_t kMaxWindowCalls = 1024;
  int64_t MaxWindowBytes() const { return service().limits().max_queue_bytes / 8; }

  void OnStart() override {
    writing_ = true;
    WriteHeaders();
    Advance();
  }

  void OnRead(grpc::ByteBuffer* message) override {
    reading_ = false;
    if (message == nullptr) return End(absl::OkStatus());
    if (!caller().identity.StillValid().ok()) return OnRevoked();
    if (ending_) return;
    auto item = std::make_unique<Item>(*this);
    starting_ = item.get();
    items_.insert(std::move(item));
    starting_->Begin(*message);
  }

  void OnWritten(bool ok) override {
    writing_ = false;
    items_.erase(std::exchange(sending_, nullptr));
    ok ? Advance() : OnCancelled();
  }

  void OnCancelled() override {
    broken_ = true;
    ending_ = absl::CancelledError("cancelled");
    for (const auto& item : items_) item->Cancel();
    Advance();
  }

  void OnDrain() override { End(service().Serving()); }

  void OnRevoked() override {
    for (const auto& item : items_) item->Cancel();
    End(service::Revoked());
  }

  // Takes no more calls, and ends with `status` once the ones it has are answered.
  void End(absl::Status status) {
    if (!ending_) ending_ = std::move(status);
    Advance();
  }

  // Does whatever the state allows. Every event ends here, so it may run inside itself.
  void Advance() {
    if (starting_ != nullptr) starting_->RunIfFree();
    for (; broken_ && !replies_.empty(); replies_.pop_front()) items_.erase(replies_.front());
    if (!writing_ && !replies_.empty()) {
      writing_ = true;
      sending_ = replies_.front();
      replies_.pop_front();
      Write(sending_->bytes(), /*more_follow=*/!replies_.empty());
    }
    if (ending_) {
      if (items_.empty() && !writing_ && !finished()) Finish(*ending_);
    } else if (!reading_ && starting_ == nullptr && items_.size() < kMaxWindowCalls &&
               window_bytes_ < MaxWindowBytes()) {
      reading_ = true;
      Read(Patience::kEndless);
    }
  }

  int64_t window_bytes_ = 0;
  absl::flat_hash_set<std::unique_ptr<Item>> items_;
  Item* starting_ = nullptr;  // read, but not yet decoded
  std::deque<Item*> replies_;
  Item* sending_ = nullptr;
  PendingNames pending_names_;
  bool reading_ = false;
  bool writing_ = false;
  bool broken_ = false;  // nothing more can be written
  std::optional<absl::Status> ending_;
};

void StreamCall::Item::Begin(grpc::ByteBuffer& message) {
  // All loops share admission's lock, so a small call claims at once what parsing may take.
  const int64_t message_bytes = std::min(static_cast<int64_t>(message.Length()), kCallBytes);
  auto ticket = stream_.service().Admit(stream_.caller(), kCallBytes + 4 * message_bytes);
  if (!ticket.ok()) {
    bytes().Swap(&message);
    return OnParsed(ticket.status());
  }
  ticket_ = *std::move(ticket);
  Parse(message, v1::StreamRequest::default_instance());
}

void StreamCall::Item::OnParsed(const absl::Status& status) {
  if (!status.ok()) {
    id_ = PeekVarint(bytes(), v1::StreamRequest::kIdFieldNumber);
    return OnComputed(status);
  }
  id_ = static_cast<const v1::StreamRequest&>(request()).id();
  held_back_ = true;
  RunIfFree();
}

void StreamCall::Item::RunIfFree() {
  const PendingNames& pending = stream_.pending_names_;
  const auto is_pending = [&](const std::string& name) { return pending.contains(name); };
  if (!held_back_ || (!pending.empty() && api::NamesAny(request(), is_pending))) return;
  held_back_ = false;
  absl::StatusOr<Target> target = FindTarget();
  if (target.ok()) stream_.service().NoteSubject(*target->request, subject_);
  target.ok() ? Run(*std::move(target)) : OnComputed(target.status());
}

absl::StatusOr<RequestPipeline::Target> StreamCall::Item::FindTarget() {
  constexpr int64_t kDefaultReplyBytes = 4 << 20;  // what gRPC clients take unless told otherwise
  const auto& call = static_cast<const v1::StreamRequest&>(request());
  const google::protobuf::Reflection& reflection = *call.GetReflection();
  const auto methods = stream_.service().methods();
  const auto method = std::ranges::find_if(methods, [&](const service::Method& each) {
    return each.stream_request != nullptr && each.stream_request->number() == call.call_case();
  });
  if (method != methods.end()) method_ = &*method;
  if (!parse_cost().known && !reflection.GetUnknownFields(call).empty()) {
    VR_RETURN_IF_ERROR(api::CheckKnown(call));
  }
  if (call.max_reply_bytes() < 0) {
    return api::Invalid("max_reply_bytes is %d; make it positive, or omit it for 4 MiB",
                        call.max_reply_bytes());
  }
  if (method == methods.end()) {
    std::vector<absl::string_view> names;
    for (const service::Method& each : methods) {
      if (each.stream_request != nullptr) names.emplace_back(each.stream_request->name());
    }
    return api::Invalid("call is not set; set one of %s", absl::StrJoin(names, ", "));
  }
  const int64_t asked = call.max_reply_bytes() == 0 ? kDefaultReplyBytes : call.max_reply_bytes();
  auto reply = std::make_unique<v1::StreamResponse>();
  reply->set_id(id_);
  return Target{method_, &reflection.GetMessage(call, method->stream_request),
                reply->GetReflection()->MutableMessage(reply.get(), method->stream_response),
                std::move(reply), std::min(asked, stream_.service().limits().max_message_bytes)};
}

void StreamCall::Item::OnDecoded(const ops::Job& job) {
  for (const auto& [field, name] : job.output.store) {
    stores_.push_back(name);
    stream_.pending_names_.insert(name);
  }
  Weigh(ticket_.bytes());
  stream_.starting_ = nullptr;
  stream_.Advance();
}

void StreamCall::Item::OnComputed(const absl::Status& status) {
  stream_.service().RecordOnStream(*method_, stream_.caller(), subject_, status.code(),
                                   batch::Clock::now() - started_);
  if (!status.ok()) {
    v1::StreamResponse reply;
    reply.set_id(id_);
    reply.mutable_error()->set_code(static_cast<int>(status.code()));
    reply.mutable_error()->set_message(service::Presentable(status.message()));
    Serialize(reply, bytes());
    Forget();
  }
  for (const std::string& name : stores_) stream_.pending_names_.erase(name);
  // A refusal that admission had no room to count closes the window until it has been sent.
  Weigh(ticket_.bytes() > 0 ? ticket_.bytes() : stream_.MaxWindowBytes());
  if (stream_.starting_ == this) stream_.starting_ = nullptr;
  stream_.replies_.push_back(this);
  stream_.Advance();
}

}  // namespace

Call* NewStreamCall(CallLoop& loop) { return new StreamCall(loop); }

}  // namespace vecreduce::rpc
