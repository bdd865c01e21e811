#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "ptc/layout/spec.h"

namespace ptc::ctl {

struct SpecFile {
  std::string text;
  Spec spec;
};

// Reads the spec that --spec names, a file or "builtin:NAME", and prints its warnings.
absl::StatusOr<SpecFile> LoadSpecFile(const std::string& path);

// The same, for those that only pass the JSON text on.
absl::StatusOr<std::string> ReadSpecFile(const std::string& path);

}  // namespace ptc::ctl
