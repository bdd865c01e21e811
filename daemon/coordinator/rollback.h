// Undoing a rescale whose new workers use up their restarts without saving a step. Only launchers
// report crashes, so this is only for jobs under `ptcctl run`.
#pragma once

#include "absl/status/status.h"
#include "daemon/node/local_job.h"

namespace ptc {

// Whether it is open yet if the workers that `operation` has brought can train, and launchers are
// going to show it; or else, whether the job is still on its way back from there.
bool AwaitsFirstStep(const v1::JobRecord& job, const v1::Operation& operation);

// For the coordinator of a job whose rollback is due. Begins a rescale back to the old devices, or
// fails the job if it cannot have them. Either way it says so in the history.
absl::Status RollBack(const Node& node, LocalJob& job, int64_t term);

}  // namespace ptc
