#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ptc::ctl {

// The JSON text of the spec that --spec names. It is not parsed here.
absl::StatusOr<std::string> ReadSpecFile(const std::string& path);

}  // namespace ptc::ctl
