#pragma once

#include "absl/status/statusor.h"
#include "client/cpp/job.h"

namespace ptc::client {

// Fills in every default, and checks the result. A read-only attachment ignores RANK and
// PTC_GENERATION, which belong to the process's main attachment.
absl::StatusOr<AttachOptions> WithDefaults(AttachOptions options);

}  // namespace ptc::client
