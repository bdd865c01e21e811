#pragma once

#include "absl/status/statusor.h"
#include "daemon/checkpoint/first_loads.h"
#include "daemon/checkpoint/user_files.h"
#include "daemon/checkpoint/work.h"
#include "daemon/node/job_table.h"
#include "ptc/v1/checkpoint.pb.h"

namespace ptc::checkpoint {

// Checkpoint.Import.
absl::StatusOr<v1::CheckpointSummary> Import(JobTable& jobs, FirstLoads& loads,
                                             const UserFiles& files,
                                             const v1::ImportRequest& request,
                                             const CallContext& call_context, Progress& progress);

}  // namespace ptc::checkpoint
