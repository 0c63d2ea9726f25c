// What comes before a request's body, and what it tells of the sender.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace vecreduce::http {

struct Head {
  std::optional<absl::string_view> Find(absl::string_view name) const {
    for (const auto& [key, value] : headers) {
      if (absl::EqualsIgnoreCase(key, name)) return value;
    }
    return std::nullopt;
  }

  absl::string_view method = "POST";
  absl::string_view path;
  std::vector<std::pair<absl::string_view, absl::string_view>> headers;
  absl::string_view address;  // of the client, with its port
  // Whether nothing protects the server but that it listens on loopback.
  bool trusts_loopback = false;
};

// Whether public DNS could have given out the name in this Host header, and so could point it here.
inline bool IsPublicName(absl::string_view host) {
  if (absl::StartsWith(host, "[")) return false;
  const absl::string_view name = absl::StripSuffix(host.substr(0, host.find(':')), ".");
  const size_t dot = name.rfind('.');
  if (dot == name.npos || name.find_first_not_of("0123456789.") == name.npos) return false;
  constexpr std::array<const char*, 4> kPrivate = {"localhost", "local", "internal", "svc"};
  return std::ranges::none_of(
      kPrivate, [&](const char* end) { return absl::EqualsIgnoreCase(name.substr(dot + 1), end); });
}

// The server has no pages, so every page is of another origin, even one whose own name has been
// pointed here (DNS rebinding). Browsers put Origin on each POST and preflight, and a page cannot
// take it off. The check of Host is for a browser that omits it; no page can set Via.
inline absl::Status CheckNotFromPage(const Head& head) {
  if (head.Find("origin")) {
    return absl::PermissionDeniedError(
        "the request has an Origin header, and web pages may not call this server; call it from "
        "your own back end");
  }
  const absl::string_view host = head.Find("host").value_or("");
  if (!head.trusts_loopback || !IsPublicName(host) || head.Find("via")) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "the request is for the host ", host.substr(0, 255),
      ", but this server is on loopback and asks for no token; call it as localhost, have your "
      "proxy add a Via header, or set --token_file"));
}

}  // namespace vecreduce::http
