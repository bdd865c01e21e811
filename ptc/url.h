#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace ptc {

// Fails if what a user gave as a path is a URL, which would otherwise name a local folder such as
// "s3:". One slash after the colon is enough, since Python's pathlib makes one of two.
inline absl::Status CheckNotUrl(const std::string& path) {
  const size_t slash = path.find('/');
  if (slash == std::string::npos || slash < 2 || path[slash - 1] != ':') return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "'%s' is a URL, and the scheme '%s' is not supported; give a path on a mounted filesystem",
      path, path.substr(0, slash - 1)));
}

}  // namespace ptc
