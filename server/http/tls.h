// The files of the TLS flags, in the form that libmicrohttpd's GnuTLS needs.
#pragma once

#include <gnutls/gnutls.h>

#include <array>
#include <chrono>
#include <memory>
#include <string>

#include "absl/status/status.h"

namespace vecreduce::http {

// One thread at a time uses it.
class Tls {
 public:
  using Credentials = std::shared_ptr<gnutls_certificate_credentials_st>;

  // With no `client_ca`, clients need no certificate.
  Tls(const std::string& cert, const std::string& key, const std::string& client_ca)
      : paths_{cert, key, client_ca} {}

  // Reads the files. After a failure, those that were read before stay in use.
  absl::Status Load();
  // Sets `session` up before its handshake, from the files as they were at most a second ago. Keep
  // the result for as long as the session.
  Credentials Secure(gnutls_session_t session);

 private:
  const std::array<std::string, 3> paths_;
  std::array<std::string, 3> contents_;
  std::chrono::steady_clock::time_point read_at_;
  Credentials credentials_;
};

}  // namespace vecreduce::http
