#include "server/http/exchange.h"

#include <algorithm>
#include <array>
#include <functional>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "server/service/presentable.h"

namespace vecreduce::http {
namespace {

using batch::Clock;
using google::protobuf::Message;

struct ConnectCode {
  const char* name;
  int http_status;
};

// By absl::StatusCode.
constexpr std::array<ConnectCode, 17> kCodes = {{
    {"ok", 200},
    {"canceled", 499},
    {"unknown", 500},
    {"invalid_argument", 400},
    {"deadline_exceeded", 504},
    {"not_found", 404},
    {"already_exists", 409},
    {"permission_denied", 403},
    {"resource_exhausted", 429},
    {"failed_precondition", 400},
    {"aborted", 409},
    {"out_of_range", 400},
    {"unimplemented", 501},
    {"internal", 500},
    {"unavailable", 503},
    {"data_loss", 500},
    {"unauthenticated", 401},
}};

const service::Method* MethodAt(const service::Service& service, absl::string_view path) {
  if (!absl::ConsumePrefix(&path, "/")) return nullptr;
  for (const service::Method& method : service.methods()) {
    absl::string_view rest = path;
    if (absl::ConsumePrefix(&rest, method.descriptor->service()->full_name()) &&
        absl::ConsumePrefix(&rest, "/") && rest == method.descriptor->name()) {
      return &method;
    }
  }
  return nullptr;
}

absl::StatusOr<Clock::time_point> DeadlineOf(const Head& head, Clock::time_point now) {
  const std::optional<absl::string_view> text = head.Find("connect-timeout-ms");
  if (!text) return Clock::time_point::max();
  int64_t milliseconds = 0;
  if (text->size() > 10 || !absl::SimpleAtoi(*text, &milliseconds) || milliseconds < 0) {
    return absl::InvalidArgumentError(
        "Connect-Timeout-Ms must be a whole number of milliseconds, with at most 10 digits");
  }
  return now + std::chrono::milliseconds(milliseconds);
}

}  // namespace

Exchange::Exchange(service::Service& service, const Head& head)
    : service_(service),
      method_(MethodAt(service, head.path)),
      codec_(Codec::For(head.Find("content-type").value_or(""))) {
  if (method_ != nullptr) method_->calls->started.Add();
  caller_.identity = service.Identify(head.Find("authorization").value_or(""),
                                      head.Find("traceparent").value_or(""));
  caller_.address = std::string(head.address);
  caller_.connection = std::hash<std::string>()(caller_.address);
  uint64_t length = 0;
  too_large_ = absl::SimpleAtoi(head.Find("content-length").value_or(""), &length) &&
               std::cmp_greater(length, service.limits().max_message_bytes);

  if (const absl::Status sender = CheckNotFromPage(head); !sender.ok()) {
    Fail(service.Counted(sender));
  } else if (method_ == nullptr) {
    Fail(absl::UnimplementedError(
             absl::StrCat("there is no call at ", head.path.substr(0, 200),
                          "; POST to a path such as /vecreduce.v1.ReductionService/GetInfo")),
         404);
  } else if (head.method != "POST") {
    Fail(absl::UnimplementedError("calls are made with POST"), 405);
    reply_.headers.emplace_back("Allow", "POST");
  } else if (codec_ == nullptr) {
    // This also turns away forms, and whatever else a page may send without a preflight.
    Fail(absl::InvalidArgumentError("add the header `Content-Type: application/json`; with curl, "
                                    "write --json in place of -d"),
         415);
    reply_.headers.emplace_back("Accept-Post", "application/json, application/proto");
  } else if (const absl::Status status = Accept(head); !status.ok()) {
    Fail(status);
  }
}

Exchange::~Exchange() {
  if (!has_reply()) Record(absl::StatusCode::kCancelled);
}

absl::Status Exchange::Accept(const Head& head) {
  if (!method_->HasOneReply()) {
    return absl::UnimplementedError(
        absl::StrCat(method_->descriptor->name(), " is a stream; call it over gRPC"));
  }
  if (head.Find("connect-protocol-version").value_or("1") != "1") {
    return absl::InvalidArgumentError("Connect-Protocol-Version must be 1");
  }
  if (!absl::EqualsIgnoreCase(head.Find("content-encoding").value_or("identity"), "identity")) {
    return absl::UnimplementedError("the only Content-Encoding is identity; do not compress");
  }
  VR_ASSIGN_OR_RETURN(caller_.deadline, DeadlineOf(head, started_));
  VR_ASSIGN_OR_RETURN(ticket_, service_.Admit(*method_, caller_));
  accepted_ = true;
  return too_large_ ? service_.Counted(TooLarge()) : absl::OkStatus();
}

absl::Status Exchange::Claim(int64_t bytes) {
  return service_.Counted(service::Resize(ticket_, service::kCallBytes + bytes));
}

absl::Status Exchange::TooLarge() const {
  return absl::ResourceExhaustedError(
      absl::StrCat("the body is longer than --max_message_bytes, which is ",
                   service_.limits().max_message_bytes, "; send fewer rows at a time"));
}

void Exchange::Take(absl::string_view piece) {
  if (has_reply()) return;
  if (const absl::Status status = Append(piece); !status.ok()) Fail(status);
}

// Memory is claimed as the body comes, so that announcing one takes nothing from other callers.
absl::Status Exchange::Append(absl::string_view piece) {
  const size_t size = body_.size() + piece.size();
  if (std::cmp_greater(size, service_.limits().max_message_bytes)) {
    return service_.Counted(TooLarge());
  }
  if (size > body_.capacity()) {
    const size_t capacity = std::max(size, 2 * body_.capacity());
    VR_RETURN_IF_ERROR(Claim(static_cast<int64_t>(capacity)));
    body_.reserve(capacity);
  }
  body_.append(piece.data(), piece.size());
  return absl::OkStatus();
}

void Exchange::Answer() {
  if (has_reply()) return;
  std::unique_ptr<Message> response(method_->response_type->New());
  absl::Status status = Call(*response);
  if (status.ok()) status = Print(*response);
  response.reset();
  if (!status.ok()) return Fail(status);
  ticket_.ShrinkTo(service::kCallBytes + static_cast<int64_t>(reply_.body.capacity()));
  reply_.status = 200;
  reply_.headers.emplace_back("Content-Type", codec_->content_type);
  Record(absl::StatusCode::kOk);
}

absl::Status Exchange::Call(Message& response) {
  VR_RETURN_IF_ERROR(caller_.Wanted());
  const std::unique_ptr<Message> request(method_->request_type->New());
  VR_ASSIGN_OR_RETURN(const int64_t cost, codec_->parse_cost(body_, *request));
  VR_RETURN_IF_ERROR(Claim(static_cast<int64_t>(body_.capacity()) + cost));
  VR_RETURN_IF_ERROR(codec_->parse(body_, *request));
  std::string().swap(body_);
  service_.NoteSubject(*request, subject_);
  return service_.Answer(*method_, *request, response, caller_, ticket_);
}

absl::Status Exchange::Print(const Message& response) {
  // The reply to a write is short, and must not be lost to a full queue once the write is applied.
  constexpr int64_t kShortBytes = 256 << 10;
  const int64_t cost =
      static_cast<int64_t>(response.SpaceUsedLong()) + codec_->print_cost(response);
  if (const absl::Status claim = cost > kShortBytes ? Claim(cost) : absl::OkStatus(); !claim.ok()) {
    return {claim.code(), claim.message()};  // not IsTurnedAway: the call has been made
  }
  VR_ASSIGN_OR_RETURN(reply_.body, codec_->print(response));
  const int64_t limit = service_.limits().max_message_bytes;
  if (std::cmp_less_equal(reply_.body.size(), limit)) return absl::OkStatus();
  return service_.Counted(absl::ResourceExhaustedError(
      absl::StrCat("the reply takes ", reply_.body.size(), " bytes, and --max_message_bytes is ",
                   limit, "; ask for less at a time, or set raw")));
}

void Exchange::Fail(absl::Status status, int http_status) {
  if (absl::IsCancelled(status)) {  // which is how a call that is Unwanted gets stopped
    status = Clock::now() >= caller_.deadline
                 ? absl::DeadlineExceededError("the deadline has passed")
             : caller_.identity.StillValid().ok() ? status
                                                  : service::Revoked();
  }
  const ConnectCode& code = kCodes[static_cast<size_t>(status.code())];
  const std::string message =
      absl::StrReplaceAll(service::Presentable(status.message()), {{"\\", "\\\\"}, {"\"", "\\\""}});
  absl::StrCat(R"({"code":")", code.name, R"(","message":")", message, "\"}\n").swap(reply_.body);
  reply_.status = http_status != 0 ? http_status : code.http_status;
  reply_.headers = {{"Content-Type", "application/json"}, {"X-Content-Type-Options", "nosniff"}};
  if (service::IsTurnedAway(status)) reply_.headers.emplace_back("Retry-After", "1");
  if (absl::IsUnauthenticated(status)) reply_.headers.emplace_back("WWW-Authenticate", "Bearer");
  std::string().swap(body_);
  ticket_.ShrinkTo(service::kCallBytes);
  Record(status.code());
}

void Exchange::Record(absl::StatusCode code) {
  if (method_ == nullptr) return;
  service_.Record(*method_, caller_, subject_, code, Clock::now() - started_);
}

}  // namespace vecreduce::http
