// Mutual TLS from a folder that holds `ca.crt`, the authorities to trust, and `tls.crt` and
// `tls.key`, one's own certificate and key. All are PEM.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace ptc {

// A failed handshake tells neither side why, so these find beforehand what they can: a file that
// is missing or malformed, a key of another certificate, a certificate out of date.
absl::Status CheckCallerTls(const std::filesystem::path& folder);
// Also that others with the same authorities will accept it, as a caller and as the server at
// `host`. Returns its common name.
absl::StatusOr<std::string> CheckServerTls(const std::filesystem::path& folder,
                                           const std::string& host);

// When the certificate runs out. Fails as CheckCallerTls does.
absl::StatusOr<absl::Time> ExpiryOf(const std::filesystem::path& folder);

// With an empty path, no TLS. New connections use files that were replaced a second or more ago.
std::shared_ptr<grpc::ChannelCredentials> ChannelCredentialsFrom(
    const std::filesystem::path& folder);
std::shared_ptr<grpc::ServerCredentials> ServerCredentialsFrom(const std::filesystem::path& folder);

}  // namespace ptc
