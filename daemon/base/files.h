// The daemon's own small files and folders, which only its user may read.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/unique_fd.h"

namespace ptc {

// "cannot VERB PATH: REASON", with the code and reason of `errno`.
absl::Status FileError(const char* verb, const std::filesystem::path& path);

// Creates the folder if needed, and locks it for as long as the descriptor is open. Fails if it is
// another user's, or another daemon has it.
absl::StatusOr<UniqueFd> ClaimFolder(const std::filesystem::path& path);

// Readers see the old content or the new, never a mix.
absl::Status ReplaceFile(const std::filesystem::path& path, const std::string& content);

std::optional<std::string> ReadFile(const std::filesystem::path& path);

}  // namespace ptc
