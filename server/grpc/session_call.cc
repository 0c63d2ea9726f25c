// The calls that workers answer through a Session, such as TensorService's.
#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/tensor_codec.h"
#include "server/grpc/call.h"
#include "server/grpc/serialization.h"

namespace vecreduce::rpc {
namespace {

using google::protobuf::Message;

// Goes back and forth between its loop and a worker, and is never on both. It makes a reply only
// when the last has been sent, so a slow reader holds one.
class SessionCall final : public Call {
 public:
  using Call::Call;

 private:
  void OnStart() override {
    if (!service().MustCatchUp(method(), /*request=*/nullptr)) return Read();
    CatchUp([this](const absl::Status& status) { status.ok() ? Read() : Finish(status); });
  }

  void OnRead(grpc::ByteBuffer* message) override {
    const bool streamed = method().descriptor->client_streaming();
    if (message == nullptr) {
      // A read fails in the same way whether the client has finished or has gone, and the done
      // event may come later. Only in the first case can headers still be sent.
      return streamed && !read_stalled() ? WriteHeaders() : Fail(MissingRequest());
    }
    if (absl::Status status = Claim(message->Length()); !status.ok()) return Fail(status);
    bytes_.Swap(message);
    Do(
        [this, streamed] {
          VR_RETURN_IF_ERROR(Take());
          return streamed ? absl::OkStatus() : MakeReply();
        },
        [this, streamed] { streamed ? Read() : Send(); });
  }

  void OnWritten(bool ok) override {
    if (!ok) return Fail(absl::CancelledError("cancelled"));
    Do([this] { return MakeReply(); }, [this] { Send(); });
  }

  void Send() {
    session_ ? Write(bytes_) : Finish(bytes_);
    bytes_.Clear();
  }

  // Runs `step` on a worker, and then `next` on the loop; or, if the step failed, ends the call.
  void Do(std::function<absl::Status()> step, std::function<void()> next) {
    Shared& shared = loop().shared();
    WorkerPool& waiting = method().writes ? shared.write_workers : shared.storage_workers;
    Offload(
        method().blocks ? waiting : shared.codec_workers,
        [this, step = std::move(step)] {
          absl::Status status = caller().Wanted();
          if (status.ok()) status = service().Counted(step());
          if (!status.ok()) session_.reset();  // here, since that may block
          return status;
        },
        [this, next = std::move(next)](const absl::Status& status) {
          status.ok() ? next() : Finish(status);
        });
  }

  void Fail(const absl::Status& status) {
    Do([status] { return status; }, {});
  }

  // The claim never shrinks, so a transfer that has begun is not turned away half done.
  absl::Status Claim(size_t bytes) {
    const int64_t wanted = service::kCallBytes + static_cast<int64_t>(bytes);
    return service::Resize(ticket(), std::max(ticket().bytes(), wanted));
  }

  api::Session& session() {
    if (!session_) session_ = service().OpenSession(method(), caller());
    return *session_;
  }

  absl::Status Take() {
    grpc::ByteBuffer bytes;
    bytes.Swap(&bytes_);
    const std::unique_ptr<Message> request(method().request_type->New());
    const api::ParseCost cost = ParseCostOf(bytes, *request->GetDescriptor());
    VR_RETURN_IF_ERROR(Claim(bytes.Length() + cost.bytes));
    VR_RETURN_IF_ERROR(Parse(bytes, *request));
    bytes.Clear();
    service().NoteSubject(*request, subject());
    if (!cost.known) VR_RETURN_IF_ERROR(api::CheckKnown(*request));
    return session().Take(*request);
  }

  // Ends the session with its last reply.
  absl::Status MakeReply() {
    const std::unique_ptr<Message> response(method().response_type->New());
    VR_ASSIGN_OR_RETURN(const bool more, session().Reply(*response));
    if (!more) session_.reset();
    Serialize(*response, bytes_);
    VR_RETURN_IF_ERROR(CheckReplySize(bytes_, service().limits().max_message_bytes));
    return Claim(bytes_.Length());
  }

  std::unique_ptr<api::Session> session_;
  grpc::ByteBuffer bytes_;
};

}  // namespace

Call* NewSessionCall(CallLoop& loop) { return new SessionCall(loop); }

}  // namespace vecreduce::rpc
