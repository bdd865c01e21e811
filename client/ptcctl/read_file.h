#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ptc::ctl {

// All of a file or pipe. `kind` is for messages, such as "spec".
absl::StatusOr<std::string> ReadFile(const std::string& kind, const std::string& path,
                                     size_t max_bytes);

}  // namespace ptc::ctl
