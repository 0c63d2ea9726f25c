// One unary call of the Connect protocol, apart from any HTTP library.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/http/codec.h"
#include "server/http/head.h"
#include "server/service/service.h"

namespace vecreduce::http {

struct Reply {
  int status = 0;  // until there is a reply
  std::vector<std::pair<const char*, const char*>> headers;
  std::string body;
};

// Make one from a request's head, give it the body with Take, and call Answer. It may have refused
// the request at any point before that. One thread at a time uses it, but for Cancel and Unwanted.
// Its memory counts in admission until it is destroyed.
class Exchange {
 public:
  Exchange(service::Service& service, const Head& head);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // The next piece of the body. After a refusal it is dropped.
  void Take(absl::string_view piece);
  // Makes the call on this thread, unless there is a reply already.
  void Answer();

  void Cancel() { caller_.cancelled = true; }
  // Whether its deadline has passed, or its token has been revoked.
  bool Unwanted() const { return !caller_.Wanted().ok(); }

  // Whether the service admitted the call.
  bool accepted() const { return accepted_; }
  // Whether the head announces a body past --max_message_bytes, which should not be read.
  bool too_large() const { return too_large_; }
  bool has_reply() const { return reply_.status != 0; }
  const Reply& reply() const { return reply_; }
  uint32_t space() const { return caller_.identity.space; }

 private:
  absl::Status Accept(const Head& head);
  absl::Status Claim(int64_t bytes);
  absl::Status TooLarge() const;
  absl::Status Append(absl::string_view piece);
  absl::Status Call(google::protobuf::Message& response);
  absl::Status Print(const google::protobuf::Message& response);
  // `http_status` 0 is the one that Connect gives the code.
  void Fail(absl::Status status, int http_status = 0);
  void Record(absl::StatusCode code);

  service::Service& service_;
  const batch::Clock::time_point started_ = batch::Clock::now();
  const service::Method* const method_;  // null if the path names none
  const Codec* const codec_;
  service::Caller caller_;
  service::Subject subject_;
  batch::Ticket ticket_;
  bool accepted_ = false;
  bool too_large_ = false;
  std::string body_;
  Reply reply_;
};

}  // namespace vecreduce::http
