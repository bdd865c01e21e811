#pragma once

#include "absl/status/statusor.h"
#include "daemon/checkpoint/user_files.h"
#include "daemon/checkpoint/work.h"
#include "daemon/node/job_table.h"
#include "ptc/v1/checkpoint.pb.h"

namespace ptc::checkpoint {

// Checkpoint.Export.
absl::StatusOr<v1::CheckpointSummary> Export(JobTable& jobs, const UserFiles& files,
                                             const v1::ExportRequest& request,
                                             const CallContext& call_context, Progress& progress);

}  // namespace ptc::checkpoint
