// Taking a node out of the cluster. scheduler.proto has the contracts.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/job_table.h"

namespace ptc {

absl::StatusOr<v1::DrainNodeReply> DrainNode(JobTable& jobs, const v1::DrainNodeRequest& request,
                                             const CallContext& call_context);
absl::Status RemoveNode(JobTable& jobs, const std::string& node);

}  // namespace ptc
