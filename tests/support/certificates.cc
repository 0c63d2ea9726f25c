#include "tests/support/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

namespace vecreduce::test {
namespace {

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using Cert = std::unique_ptr<X509, decltype(&X509_free)>;

Bio Reading(const std::string& pem) { return {BIO_new_mem_buf(pem.c_str(), -1), &BIO_free}; }

std::string TextOf(const Bio& bio) {
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(bio.get(), &data));
  return {data, size};
}

// Self-signed if there is no issuer.
Certificate Make(const std::string& name, int extension_id, const char* extension, X509* issuer,
                 EVP_PKEY* issuer_key) {
  constexpr int kDay = 24 * 60 * 60;
  const Key key(EVP_EC_gen("P-256"), &EVP_PKEY_free);
  const Cert cert(X509_new(), &X509_free);
  X509_set_version(cert.get(), X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(cert.get()), 1);
  X509_gmtime_adj(X509_getm_notBefore(cert.get()), -kDay);
  X509_gmtime_adj(X509_getm_notAfter(cert.get()), kDay);
  X509_set_pubkey(cert.get(), key.get());
  X509_NAME_add_entry_by_txt(X509_get_subject_name(cert.get()), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
  X509_set_issuer_name(cert.get(), X509_get_subject_name(issuer != nullptr ? issuer : cert.get()));
  X509_EXTENSION* const added = X509V3_EXT_conf_nid(nullptr, nullptr, extension_id, extension);
  X509_add_ext(cert.get(), added, -1);
  X509_EXTENSION_free(added);
  X509_sign(cert.get(), issuer != nullptr ? issuer_key : key.get(), EVP_sha256());

  const Bio cert_pem(BIO_new(BIO_s_mem()), &BIO_free);
  const Bio key_pem(BIO_new(BIO_s_mem()), &BIO_free);
  PEM_write_bio_X509(cert_pem.get(), cert.get());
  PEM_write_bio_PrivateKey(key_pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  return {TextOf(cert_pem), TextOf(key_pem)};
}

}  // namespace

Certificate NewAuthority(const std::string& name) {
  return Make(name, NID_basic_constraints, "critical,CA:TRUE", nullptr, nullptr);
}

Certificate Issue(const Certificate& authority) {
  const Cert issuer(PEM_read_bio_X509(Reading(authority.cert).get(), nullptr, nullptr, nullptr),
                    &X509_free);
  const Key key(PEM_read_bio_PrivateKey(Reading(authority.key).get(), nullptr, nullptr, nullptr),
                &EVP_PKEY_free);
  return Make("localhost", NID_subject_alt_name, "DNS:localhost,IP:127.0.0.1", issuer.get(),
              key.get());
}

}  // namespace vecreduce::test
