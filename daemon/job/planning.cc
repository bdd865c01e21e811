#include "daemon/job/planning.h"

#include "absl/strings/str_format.h"
#include "daemon/cluster/membership.h"
#include "daemon/job/inventory.h"
#include "daemon/job/transitions.h"
#include "ptc/byte_size.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// A job that is moved to where it cannot save has no way back.
absl::Status CheckRoom(const Membership& membership, const Plan& plan, Inventory inventory) {
  PTC_ASSIGN_OR_RETURN(const std::vector<v1::Node> nodes, membership.Nodes());
  std::map<std::string, int64_t> capacity_bytes;
  for (const v1::Node& node : nodes) capacity_bytes[node.name()] = node.memory_bytes();
  for (const NodeTraffic& node : plan.nodes) {
    if (node.shard_bytes + node.receive_bytes == 0) continue;
    // The first save lies beside the start snapshot, and each later one beside the one before.
    const int64_t start_bytes = inventory.held_bytes[node.name] + node.receive_bytes;
    const int64_t needed_bytes = node.shard_bytes + std::max(start_bytes, node.shard_bytes);
    if (needed_bytes <= capacity_bytes[node.name]) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the arena of node '%s' is too small: it needs %s for the job's state and its next save, "
        "and --memory is %s",
        node.name, FormatBytes(needed_bytes), FormatBytes(capacity_bytes[node.name])));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Target> TargetOf(const Spec& spec, const v1::RescaleRequest& request) {
  Target target;
  PTC_ASSIGN_OR_RETURN(target.mesh, ParseMesh(spec, request.mesh()));
  PTC_ASSIGN_OR_RETURN(target.devices, ParseDevices(request.devices()));
  target.placement =
      request.placement() == v1::RescaleRequest::FIXED ? Placement::kFixed : Placement::kBest;
  return target;
}

absl::StatusOr<RescalePlan> MakePlan(const Node& node, const JobView& view,
                                     const v1::JobRecord& job, const Spec& spec,
                                     const v1::RescaleRequest& request) {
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
  question.set_operation(job.last_operation());
  Inventory inventory = TakeInventory(
      node, {snapshot->holders().begin(), snapshot->holders().end()}, question, *result.manifest);
  absl::StatusOr<Plan> plan = PlanRescale(spec, *result.manifest, inventory.holdings, target);
  if (!plan.ok()) return inventory.Explain(plan.status());
  PTC_RETURN_IF_ERROR(CheckRoom(node.membership, *plan, std::move(inventory)));
  result.plan = *std::move(plan);
  return result;
}

}  // namespace ptc
