// Plans a rescale from what the nodes hold now.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/job/job_view.h"
#include "daemon/job/node.h"
#include "proto/plan_message.h"
#include "ptc/planner.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// `request` has its mesh filled in.
absl::StatusOr<Target> TargetOf(const Spec& spec, const v1::RescaleRequest& request);

struct RescalePlan {
  Plan plan;
  // Both unset if the job has no snapshot or is being suspended: then nothing moves.
  v1::SnapshotRef snapshot;
  std::shared_ptr<const Manifest> manifest;
};

// Plans from the snapshot that `request` names, or the latest in `job`, to the layout of `spec`.
// Fails with DataLoss if the live holders do not cover it, with FailedPrecondition if its replicas
// differ, and with ResourceExhausted if a new node would have no room to save.
absl::StatusOr<RescalePlan> MakePlan(const Node& node, const JobView& view,
                                     const v1::JobRecord& job, const Spec& spec,
                                     const v1::RescaleRequest& request);

}  // namespace ptc
