// Messages to and from the bodies that HTTP carries.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"

namespace vecreduce::http {

// Each cost bounds the memory that the step after it takes, so that it can be claimed first.
struct Codec {
  using Message = google::protobuf::Message;

  // Null if no codec has this Content-Type.
  static const Codec* For(absl::string_view content_type);

  const char* content_type;
  // Also refuses what `parse` would misread, so `parse` must not be called without it.
  absl::StatusOr<int64_t> (*parse_cost)(const std::string& body, const Message& type);
  absl::Status (*parse)(const std::string& body, Message& message);
  int64_t (*print_cost)(const Message& message);
  absl::StatusOr<std::string> (*print)(const Message& message);
};

}  // namespace vecreduce::http
