#include "proto/tls.h"

#include <array>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "openssl/err.h"
#include "openssl/pem.h"
#include "openssl/x509v3.h"
#include "ptc/status.h"

namespace ptc {
namespace {

namespace fs = std::filesystem;
namespace tls = grpc::experimental;

constexpr char kAuthorities[] = "ca.crt";
constexpr char kCertificate[] = "tls.crt";
constexpr char kKey[] = "tls.key";
constexpr int kRereadSeconds = 1;

struct Free {
  void operator()(BIO* file) const { BIO_free(file); }
  void operator()(EVP_PKEY* key) const { EVP_PKEY_free(key); }
  void operator()(STACK_OF(X509) * chain) const { sk_X509_pop_free(chain, X509_free); }
  void operator()(X509_STORE* store) const { X509_STORE_free(store); }
  void operator()(X509_STORE_CTX* check) const { X509_STORE_CTX_free(check); }
};
template <typename T>
using Owned = std::unique_ptr<T, Free>;
using Chain = Owned<STACK_OF(X509)>;

absl::Status Unfit(const fs::path& path, const std::string& problem) {
  ERR_clear_error();
  return absl::InvalidArgumentError(absl::StrCat(path.string(), " ", problem));
}

absl::StatusOr<Owned<BIO>> Open(const fs::path& path) {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  return Owned<BIO>(BIO_new_fp(file, BIO_CLOSE));
}

absl::StatusOr<Chain> ReadChain(const fs::path& path) {
  PTC_ASSIGN_OR_RETURN(const Owned<BIO> file, Open(path));
  Chain chain(sk_X509_new_null());
  while (X509* next = PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr)) {
    sk_X509_push(chain.get(), next);
  }
  ERR_clear_error();
  if (sk_X509_num(chain.get()) == 0) return Unfit(path, "holds no certificate in PEM form");
  return chain;
}

absl::StatusOr<Chain> ReadOwnChain(const fs::path& folder) {
  PTC_ASSIGN_OR_RETURN(Chain chain, ReadChain(folder / kCertificate));
  const X509* own = sk_X509_value(chain.get(), 0);
  PTC_ASSIGN_OR_RETURN(const Owned<BIO> file, Open(folder / kKey));
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(file.get(), nullptr, no_password, nullptr));
  if (key == nullptr) return Unfit(folder / kKey, "holds no key in PEM form without a password");
  if (X509_check_private_key(own, key.get()) != 1) {
    return Unfit(folder / kKey, absl::StrCat("is not the key of ", kCertificate));
  }
  if (X509_cmp_current_time(X509_get0_notAfter(own)) < 0) {
    return Unfit(folder / kCertificate, "has expired");
  }
  if (X509_cmp_current_time(X509_get0_notBefore(own)) > 0) {
    return Unfit(folder / kCertificate, "is not valid yet; check the clock");
  }
  return chain;
}

void Configure(tls::TlsCredentialsOptions& options) {
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
}

std::shared_ptr<tls::CertificateProviderInterface> Watch(const fs::path& folder) {
  return std::make_shared<tls::FileWatcherCertificateProvider>(
      folder / kKey, folder / kCertificate, folder / kAuthorities, kRereadSeconds);
}

}  // namespace

absl::Status CheckCallerTls(const fs::path& folder) { return ExpiryOf(folder).status(); }

absl::StatusOr<absl::Time> ExpiryOf(const fs::path& folder) {
  PTC_RETURN_IF_ERROR(ReadChain(folder / kAuthorities).status());
  PTC_ASSIGN_OR_RETURN(const Chain chain, ReadOwnChain(folder));
  std::tm expiry{};
  ASN1_TIME_to_tm(X509_get0_notAfter(sk_X509_value(chain.get(), 0)), &expiry);
  return absl::FromTM(expiry, absl::UTCTimeZone());
}

absl::StatusOr<std::string> CheckServerTls(const fs::path& folder, const std::string& host) {
  PTC_ASSIGN_OR_RETURN(const Chain authorities, ReadChain(folder / kAuthorities));
  PTC_ASSIGN_OR_RETURN(const Chain chain, ReadOwnChain(folder));
  X509* own = sk_X509_value(chain.get(), 0);
  const Owned<X509_STORE> trusted(X509_STORE_new());
  for (int i = 0; i < sk_X509_num(authorities.get()); ++i) {
    X509_STORE_add_cert(trusted.get(), sk_X509_value(authorities.get(), i));
  }
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new());
    X509_STORE_CTX_init(check.get(), trusted.get(), own, chain.get());
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    if (X509_verify_cert(check.get()) == 1) continue;
    return Unfit(
        folder / kCertificate,
        absl::StrCat("must be issued under ", kAuthorities, " for both serverAuth and clientAuth: ",
                     X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get()))));
  }
  if (X509_check_ip_asc(own, host.c_str(), 0) != 1 &&
      X509_check_host(own, host.c_str(), 0, 0, nullptr) != 1) {
    return Unfit(folder / kCertificate,
                 absl::StrCat("does not name ", host,
                              ", where peers reach this node; add it as a "
                              "subject alternative name, or change --advertise"));
  }
  std::array<char, 256> name{};
  X509_NAME_get_text_by_NID(X509_get_subject_name(own), NID_commonName, name.data(), name.size());
  return std::string(name.data());
}

std::shared_ptr<grpc::ChannelCredentials> ChannelCredentialsFrom(const fs::path& folder) {
  if (folder.empty()) return grpc::InsecureChannelCredentials();
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(Watch(folder));
  options.set_certificate_verifier(std::make_shared<tls::HostNameCertificateVerifier>());
  Configure(options);
  return tls::TlsCredentials(options);
}

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsFrom(const fs::path& folder) {
  if (folder.empty()) return grpc::InsecureServerCredentials();
  tls::TlsServerCredentialsOptions options(Watch(folder));
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  Configure(options);
  return tls::TlsServerCredentials(options);
}

}  // namespace ptc
