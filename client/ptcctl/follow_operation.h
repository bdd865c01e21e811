#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/ptcctl/scheduler_client.h"

namespace ptc::ctl {

// Starts an operation and returns it once it has succeeded; otherwise fails with its error.
// `start` must be safe to repeat. Outlasts a minute without the daemon, such as its restart. On a
// terminal it shows each phase.
//
// Ctrl-C meanwhile cancels the operation and says whether that was in time. A second one ends the
// process.
absl::StatusOr<v1::Operation> FollowOperation(
    SchedulerClient& client, absl::FunctionRef<absl::StatusOr<v1::Operation>()> start);

}  // namespace ptc::ctl
