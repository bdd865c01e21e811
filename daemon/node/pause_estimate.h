// How long a job's rescales pause its training.
#pragma once

#include "daemon/node/local_job.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// Ends the wait for that step. Adds the pause to the history of the rescale that opened the
// generation, if workers had stopped for it.
absl::Status RecordFirstStep(JobCatalog& catalog, LocalJob& job, const StopGate::FirstStep& first);

// Fills in the predicted pause of a dry run, from its plan, and notes what that assumes.
void PredictPause(const v1::PaceRecord& pace, v1::Operation& operation);

}  // namespace ptc
