// The calls that go through the engine: the unary ones, and Stream.
#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/tensor_codec.h"
#include "server/grpc/calls.h"
#include "server/grpc/computation.h"
#include "server/grpc/wire.h"

namespace vecreduce::rpc {
namespace {

using google::protobuf::Message;

constexpr absl::string_view kMessageLimit = "--max_message_bytes";

class UnaryCall final : public Call, private Computation {
 public:
  UnaryCall(Lane& lane, const Operation& operation)
      : Call(lane), Computation(*this, ticket()), operation_(operation) {}

 private:
  void OnStart() override { Read(); }

  void OnRead(grpc::ByteBuffer* message) override {
    if (message == nullptr) return Finish(MissingRequest());
    Parse(*message, *operation_.request_type);
  }

  void OnParsed(const absl::Status& status) override {
    if (!status.ok()) return OnComputed(status);
    std::shared_ptr<Message> reply(operation_.response_type->New());
    Message* const response = reply.get();
    Run({&operation_, &request(), std::move(reply), response, services().limits.max_message_bytes,
         kMessageLimit});
  }

  void OnComputed(const absl::Status& status) override {
    if (!status.ok()) Forget();
    status.ok() ? Finish(bytes()) : Finish(status);
    bytes().Clear();
  }

  void OnCancelled() override { Cancel(); }

  const Operation& operation_;
};

// The names that a stream's running calls will store, with how many calls will store each.
using PendingNames = absl::flat_hash_map<std::string, int>;

// Whether a tensor or an Output anywhere in `message` has one of the names.
bool Mentions(const Message& message, const PendingNames& names) {
  if (message.GetDescriptor() == v1::Output::descriptor()) {
    const auto& store = static_cast<const v1::Output&>(message).store();
    return std::any_of(store.begin(), store.end(),
                       [&](const auto& entry) { return names.contains(entry.second); });
  }
  if (message.GetDescriptor() == v1::Tensor::descriptor()) {
    const auto& tensor = static_cast<const v1::Tensor&>(message);
    return names.contains(tensor.name()) || (tensor.has_take() && Mentions(tensor.take(), names));
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return std::ranges::any_of(fields, [&](const auto* field) {
    return field->message_type() != nullptr && !field->is_repeated() &&
           Mentions(message.GetReflection()->GetMessage(message, field), names);
  });
}

// Calls are decoded in the order in which they came, so each pins its inputs before a later one can
// replace them. One that mentions a name which an earlier call has yet to store waits for that
// call, and the stream with it. All others run side by side.
class StreamCall final : public Call {
 public:
  using Call::Call;

 private:
  // One call of the stream, from its read to the end of its write.
  class Item final : public Computation {
   public:
    explicit Item(StreamCall& stream) : Computation(stream, ticket_), stream_(stream) {}
    ~Item() override { Weigh(0); }

    void Begin(grpc::ByteBuffer& message);
    // Runs the call if it has been parsed and need not wait for an earlier one.
    void RunIfFree();
    using Computation::bytes;

   private:
    void OnParsed(const absl::Status& status) override;
    void OnDecoded(const ops::Job& job) override;
    void OnComputed(const absl::Status& status) override;
    absl::StatusOr<Plan> MakePlan() const;
    void Weigh(int64_t bytes) { stream_.window_bytes_ += bytes - std::exchange(weight_, bytes); }

    StreamCall& stream_;
    batch::Ticket ticket_;
    uint64_t id_ = 0;
    int64_t weight_ = 0;  // its share of the stream's window_bytes_
    bool held_back_ = false;
    std::vector<std::string> stores_;
  };

  // The stream stops reading at either bound, and HTTP/2 then stops the client.
  static constexpr size_t kMaxWindowCalls = 1024;
  int64_t MaxWindowBytes() const { return services().limits.max_queue_bytes / 8; }

  void OnStart() override {
    writing_ = true;
    WriteHeaders();
    Advance();
  }

  void OnRead(grpc::ByteBuffer* message) override {
    reading_ = false;
    if (message == nullptr) return End(absl::OkStatus());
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

  void OnDrain() override { End(NotServing(lane().shared().phase)); }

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
  // All lanes share admission's lock, so a small call claims at once what parsing is likely to
  // take.
  const int64_t wire_bytes = std::min(static_cast<int64_t>(message.Length()), kCallBytes);
  auto ticket = stream_.services().admission.Admit(stream_.caller(), kCallBytes + 4 * wire_bytes);
  if (!ticket.ok()) {
    bytes().Swap(&message);
    return OnParsed(stream_.Counted(TurnedAway(ticket.status())));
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
  if (!held_back_ || (!pending.empty() && Mentions(request(), pending))) return;
  held_back_ = false;
  absl::StatusOr<Plan> plan = MakePlan();
  plan.ok() ? Run(*std::move(plan)) : OnComputed(plan.status());
}

absl::StatusOr<Computation::Plan> StreamCall::Item::MakePlan() const {
  constexpr int64_t kDefaultReplyBytes = 4 << 20;  // what gRPC clients take unless told otherwise
  const auto& call = static_cast<const v1::StreamRequest&>(request());
  if (!survey().known && !call.GetReflection()->GetUnknownFields(call).empty()) {
    VR_RETURN_IF_ERROR(CheckKnown(call));
  }
  if (call.max_reply_bytes() < 0) {
    return absl::InvalidArgumentError(absl::StrCat("max_reply_bytes is ", call.max_reply_bytes(),
                                                   "; make it positive, or omit it for 4 MiB"));
  }
  const int64_t asked = call.max_reply_bytes() == 0 ? kDefaultReplyBytes : call.max_reply_bytes();
  const int64_t allowed = stream_.services().limits.max_message_bytes;
  auto reply = std::make_shared<v1::StreamResponse>();
  reply->set_id(id_);
  const auto plan = [&](batch::Operation operation, const Message& request, Message* response) {
    return Plan{&OperationFor(operation),
                &request,
                reply,
                response,
                std::min(asked, allowed),
                asked < allowed ? "max_reply_bytes" : kMessageLimit};
  };
  using enum batch::Operation;
  switch (call.call_case()) {
    case v1::StreamRequest::kNormalize:
      return plan(kNormalize, call.normalize(), reply->mutable_normalize());
    case v1::StreamRequest::kReduceByKey:
      return plan(kReduceByKey, call.reduce_by_key(), reply->mutable_reduce_by_key());
    case v1::StreamRequest::kArgMax:
      return plan(kArgMax, call.arg_max(), reply->mutable_arg_max());
    case v1::StreamRequest::kSimilarity:
      return plan(kSimilarity, call.similarity(), reply->mutable_similarity());
    case v1::StreamRequest::kReduce:
      return plan(kReduce, call.reduce(), reply->mutable_reduce());
    case v1::StreamRequest::CALL_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError(
      "call is not set; set one of normalize, reduce_by_key, arg_max, similarity and reduce");
}

void StreamCall::Item::OnDecoded(const ops::Job& job) {
  for (const auto& [field, name] : job.output.store) {
    stores_.push_back(name);
    ++stream_.pending_names_[name];
  }
  Weigh(ticket_.bytes());
  stream_.starting_ = nullptr;
  stream_.Advance();
}

void StreamCall::Item::OnComputed(const absl::Status& status) {
  if (!status.ok()) {
    v1::StreamResponse reply;
    reply.set_id(id_);
    reply.mutable_error()->set_code(static_cast<int>(status.code()));
    reply.mutable_error()->set_message(Presentable(status.message()));
    Serialize(reply, bytes());
    Forget();
  }
  for (const std::string& name : stores_) {
    if (--stream_.pending_names_[name] == 0) stream_.pending_names_.erase(name);
  }
  // A refusal that admission had no room to count closes the window until it has been sent.
  Weigh(ticket_.bytes() > 0 ? ticket_.bytes() : stream_.MaxWindowBytes());
  if (stream_.starting_ == this) stream_.starting_ = nullptr;
  stream_.replies_.push_back(this);
  stream_.Advance();
}

}  // namespace

Call* NewUnaryCall(Lane& lane, batch::Operation operation) {
  return new UnaryCall(lane, OperationFor(operation));
}

Call* NewStreamCall(Lane& lane) { return new StreamCall(lane); }

}  // namespace vecreduce::rpc
