// The secret that TCP callers on loopback present. It is never in the catalog.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace ptc {

// Daemons that race to make the file get the same token. Fails if another user could have read or
// written it.
absl::StatusOr<std::string> ReadOrMakeToken(const std::filesystem::path& path);

// In a time that does not tell where they differ.
bool SecretsEqual(const std::string& a, const std::string& b);

}  // namespace ptc
