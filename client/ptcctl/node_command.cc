#include "client/ptcctl/commands.h"
#include "client/ptcctl/scheduler_client.h"
#include "ptc/status.h"

namespace ptc::ctl {
namespace {

class ListNodes final : public Command {
 public:
  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::ListNodesReply reply, client->ListNodes());
    Json nodes = Json::array();
    Table table = {{"NODE", "STATE", "ADDRESS", "MEMORY"}};
    for (const v1::Node& node : reply.nodes()) {
      nodes.push_back({{"name", node.name()},
                       {"alive", node.alive()},
                       {"address", node.address()},
                       {"memory_bytes", node.memory_bytes()}});
      table.push_back({node.name(), node.alive() ? "alive" : "dead", node.address(),
                       FormatBytes(node.memory_bytes())});
    }
    return Output{{{"nodes", nodes}}, Format(table)};
  }
};

}  // namespace

void AddNodeCommand(CommandLine& line) {
  line.AddGroup("node", "The cluster's nodes");
  line.Add("node list", "List the nodes, dead ones too", std::make_unique<ListNodes>());
}

}  // namespace ptc::ctl
