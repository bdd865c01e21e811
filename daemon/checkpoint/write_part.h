#pragma once

#include "absl/status/statusor.h"
#include "daemon/checkpoint/user_files.h"
#include "daemon/checkpoint/work.h"
#include "daemon/node/job_table.h"
#include "ptc/v1/checkpoint_peer.pb.h"

namespace ptc::checkpoint {

// A node's side of writing a durable snapshot: CheckpointPeer.WritePart.
absl::StatusOr<v1::TaskProgress> WritePart(JobTable& jobs, const UserFiles& files,
                                           const v1::WritePartRequest& request,
                                           const CallContext& call_context, Progress& progress);

}  // namespace ptc::checkpoint
