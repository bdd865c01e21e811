#include "absl/strings/str_split.h"
#include "client/ptcctl/commands.h"
#include "client/ptcctl/plan_output.h"
#include "client/ptcctl/spec_file.h"
#include "ptc/planner.h"
#include "ptc/status.h"

namespace ptc::ctl {
namespace {

v1::Plan ToProto(const Plan& plan) {
  v1::Plan proto;
  for (const Device& device : plan.ranks) {
    v1::Rank& rank = *proto.add_ranks();
    rank.set_rank(proto.ranks_size() - 1);
    rank.set_node(device.node);
    rank.set_device(device.index);
  }
  for (const NodeTraffic& node : plan.nodes) {
    v1::NodeTraffic& traffic = *proto.add_nodes();
    traffic.set_name(node.name);
    traffic.set_send_bytes(node.send_bytes);
    traffic.set_receive_bytes(node.receive_bytes);
  }
  proto.set_exact(plan.exact);
  proto.set_optimal(plan.optimal);
  proto.set_state_bytes(plan.state_bytes);
  if (plan.exact) {
    proto.set_network_bytes(plan.network_bytes);
    proto.set_full_reload_bytes(plan.full_reload_bytes);
  }
  return proto;
}

class PlanCommand final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("--spec FILE", spec_file_, "The rules, and the tensors with their shapes").Required();
    flags.Add("--from-mesh MESH", from_mesh_, "The mesh before").Required();
    flags.Add("--from-devices DEVICES", from_devices_, "Its devices, in rank order").Required();
    flags.Add("--mesh MESH", mesh_, "The mesh after").Required();
    flags.Add("--devices DEVICES", devices_, "Its devices").Required();
    flags.Add("--lost NODE,...", lost_, "Nodes whose state is gone");
    flags.Add("--placement best|fixed", placement_, "Whether nodes are reordered to move less")
        .OneOf({"best", "fixed"});
  }

  absl::StatusOr<Output> Run(const DaemonAddress& /*daemon*/) override {
    PTC_ASSIGN_OR_RETURN(const std::string text, ReadSpecFile(spec_file_));
    Origin origin{.mesh = Mesh(), .lost_nodes = absl::StrSplit(lost_, ',', absl::SkipEmpty())};
    PTC_ASSIGN_OR_RETURN(origin.spec, ParseSpec(text));
    PTC_ASSIGN_OR_RETURN(origin.mesh, ParseMesh(origin.spec, from_mesh_));
    PTC_ASSIGN_OR_RETURN(origin.devices, ParseDevices(from_devices_));
    Target target{.mesh = Mesh(),
                  .placement = placement_ == "fixed" ? Placement::kFixed : Placement::kBest};
    PTC_ASSIGN_OR_RETURN(target.mesh, ParseMesh(origin.spec, mesh_));
    PTC_ASSIGN_OR_RETURN(target.devices, ParseDevices(devices_));
    PTC_ASSIGN_OR_RETURN(const Plan plan, PlanOffline(origin, origin.spec, target));
    return DescribePlan(ToProto(plan));
  }

 private:
  std::string spec_file_;
  std::string from_mesh_;
  std::string from_devices_;
  std::string mesh_;
  std::string devices_;
  std::string lost_;
  std::string placement_ = "best";
};

}  // namespace

void AddPlanCommand(CommandLine& line) {
  line.Add("plan", "Show what a rescale would move, without a daemon",
           std::make_unique<PlanCommand>());
}

}  // namespace ptc::ctl
