#include "server/http/tls.h"

#include <gnutls/x509.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "spdlog/spdlog.h"

namespace vecreduce::http {
namespace {

// Empty if it cannot be read.
std::string ContentsOf(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
}

gnutls_datum_t DatumOf(std::string& text) {
  return {reinterpret_cast<unsigned char*>(text.data()), static_cast<unsigned>(text.size())};
}

absl::Status Unusable(const char* flags, int error) {
  return absl::InvalidArgumentError(
      absl::StrCat("--http_listen cannot use ", flags, ": ", gnutls_strerror(error)));
}

}  // namespace

absl::Status Tls::Load() {
  read_at_ = std::chrono::steady_clock::now();
  std::array<std::string, 3> contents;
  std::ranges::transform(paths_, contents.begin(), ContentsOf);
  if (credentials_ && contents == contents_) return absl::OkStatus();
  contents_ = std::move(contents);

  gnutls_certificate_credentials_t made = nullptr;
  int result = gnutls_certificate_allocate_credentials(&made);
  if (result < 0) return Unusable("TLS", result);
  Credentials credentials(made, gnutls_certificate_free_credentials);
  const gnutls_datum_t cert = DatumOf(contents_[0]);
  const gnutls_datum_t key = DatumOf(contents_[1]);
  result = gnutls_certificate_set_x509_key_mem(made, &cert, &key, GNUTLS_X509_FMT_PEM);
  if (result < 0) return Unusable("--tls_cert and --tls_key", result);
  if (!paths_[2].empty()) {
    const gnutls_datum_t authorities = DatumOf(contents_[2]);
    result = gnutls_certificate_set_x509_trust_mem(made, &authorities, GNUTLS_X509_FMT_PEM);
    if (result <= 0) return Unusable("--tls_client_ca", GNUTLS_E_NO_CERTIFICATE_FOUND);
  }
  credentials_ = std::move(credentials);
  return absl::OkStatus();
}

Tls::Credentials Tls::Secure(gnutls_session_t session) {
  if (std::chrono::steady_clock::now() - read_at_ >= std::chrono::seconds(1)) {
    if (const absl::Status status = Load(); !status.ok()) {
      spdlog::warn("{}; it keeps what it read before", std::string(status.message()));
    }
  }
  gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, credentials_.get());
  if (!paths_[2].empty()) {
    static std::string purpose = GNUTLS_KP_TLS_WWW_CLIENT;
    static gnutls_typed_vdata_st for_clients = {
        GNUTLS_DT_KEY_PURPOSE_OID, reinterpret_cast<unsigned char*>(purpose.data()), 0};
    gnutls_certificate_server_set_request(session, GNUTLS_CERT_REQUIRE);
    gnutls_session_set_verify_cert2(session, &for_clients, 1, 0);
  }
  return credentials_;
}

}  // namespace vecreduce::http
