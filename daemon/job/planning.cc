#include "daemon/job/planning.h"

#include "absl/strings/str_format.h"
#include "daemon/job/inventory.h"
#include "daemon/job/transitions.h"
#include "ptc/status.h"

namespace ptc {

absl::StatusOr<Target> TargetOf(const Spec& spec, const v1::RescaleRequest& request) {
  Target target;
  PTC_ASSIGN_OR_RETURN(target.mesh, ParseMesh(spec, request.mesh()));
  PTC_ASSIGN_OR_RETURN(target.devices, ParseDevices(request.devices()));
  target.placement =
      request.placement() == v1::RescaleRequest::FIXED ? Placement::kFixed : Placement::kBest;
  return target;
}

absl::StatusOr<RescalePlan> MakePlan(const Node& node, const JobView& view,
                                     const v1::JobRecord& job, const v1::RescaleRequest& request) {
  PTC_ASSIGN_OR_RETURN(const Spec spec, view.spec());
  PTC_ASSIGN_OR_RETURN(const Target target, TargetOf(spec, request));
  const v1::SnapshotRecord* snapshot = StartSnapshot(job, request);
  if (snapshot == nullptr && request.has_step()) return NoSuchSnapshot(job, request.step());
  if (snapshot != nullptr && snapshot->unequal_replicas_size() > 0 &&
      !request.accept_unequal_replicas()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("at step %d %s, or pass --accept-unequal-replicas", snapshot->step(),
                        DescribeUnequal(*snapshot)));
  }
  RescalePlan result;
  if (snapshot == nullptr || target.devices.empty()) {
    result.plan.ranks = target.devices;
    result.plan.exact = result.plan.optimal = true;
    for (std::string& name : NodesOf(target.devices))
      result.plan.nodes.push_back({std::move(name)});
    return result;
  }

  result.snapshot = RefOf(job, *snapshot);
  PTC_ASSIGN_OR_RETURN(result.manifest, view.manifest(*snapshot));
  v1::InventoryRequest question;
  *question.mutable_snapshot() = result.snapshot;
  const Inventory inventory = TakeInventory(
      node, {snapshot->holders().begin(), snapshot->holders().end()}, question, *result.manifest);
  absl::StatusOr<Plan> plan = PlanRescale(spec, *result.manifest, inventory.holdings, target);
  if (!plan.ok()) return inventory.Explain(plan.status());
  result.plan = *std::move(plan);
  return result;
}

}  // namespace ptc
