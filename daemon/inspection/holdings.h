#pragma once

#include "absl/status/statusor.h"
#include "daemon/node/job_table.h"
#include "ptc/v1/inspection.pb.h"

namespace ptc {

// Inspection.ListTensors.
absl::StatusOr<v1::TensorsReply> ListTensors(JobTable& jobs, const v1::TensorsRequest& request);

}  // namespace ptc
