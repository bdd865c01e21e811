#pragma once

#include "absl/status/status.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// Is checked before each write of an edited record. Fails with Internal, naming the rule, if no
// transition should be able to turn `before` into `after`.
//
// The rules are about the change, and not about `after` alone, so that a record which an older
// daemon has written can always be edited.
absl::Status CheckInvariants(const v1::JobRecord& before, const v1::JobRecord& after);

}  // namespace ptc
