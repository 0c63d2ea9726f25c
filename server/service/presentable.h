#pragma once

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace vecreduce::service {

// An error's text as every client can take it: ASCII, and well within gRPC's limit on metadata.
inline std::string Presentable(absl::string_view message) {
  constexpr size_t kMaxLength = 2000;
  std::string text;
  for (const unsigned char byte : message) {
    if (text.size() >= kMaxLength) return text + "...";
    if (absl::ascii_isprint(byte)) {
      text.push_back(static_cast<char>(byte));
    } else {
      absl::StrAppendFormat(&text, "\\x%02x", byte);
    }
  }
  return text;
}

}  // namespace vecreduce::service
