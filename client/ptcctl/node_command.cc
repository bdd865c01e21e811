#include "client/ptcctl/commands.h"
#include "client/ptcctl/job_output.h"
#include "client/ptcctl/scheduler_client.h"
#include "ptc/status.h"

namespace ptc::ctl {
namespace {

class ListNodes final : public Command {
 public:
  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::ListNodesReply reply, client->ListNodes());
    const Output nodes = DescribeNodes(reply);
    return Output{{{"nodes", nodes.json}}, nodes.text};
  }
};

class DrainNode final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("NODE", *request_.mutable_node(), "The node to give up");
    flags.Add("--deadline TIME", deadline_, "For the workers to stop and save; 300s by default");
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    if (deadline_) *request_.mutable_deadline() = ToProto(*deadline_);
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::DrainNodeReply reply, client->DrainNode(request_));
    std::string text;
    for (const v1::Operation& operation : reply.operations()) {
      absl::StrAppend(&text, "Job ", operation.job(), " is now ", operation.mesh(), " on ",
                      operation.devices(), ".\n");
      for (const std::string& note : operation.notes()) text += "Note: " + note + "\n";
    }
    return Output{
        {{"drained", request_.node()}, {"operations", DescribeHistory(reply.operations()).json}},
        text + "Node " + request_.node() + " may be taken away.\n"};
  }

 private:
  v1::DrainNodeRequest request_;
  std::optional<absl::Duration> deadline_;
};

class RemoveNode final : public Command {
 public:
  void Declare(Flags& flags) override { flags.Add("NODE", node_, "A dead node that no job needs"); }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_RETURN_IF_ERROR(client->RemoveNode(node_));
    return Output{{{"removed", node_}}, "Removed node " + node_ + ".\n"};
  }

 private:
  std::string node_;
};

}  // namespace

void AddNodeCommand(CommandLine& line) {
  line.AddGroup("node", "The cluster's nodes");
  line.Add("node list", "List the nodes, dead ones too", "node list",
           std::make_unique<ListNodes>());
  line.Add("node drain", "Move every job off a node, and wait until it may be taken away",
           "node drain n3 --deadline 60s", std::make_unique<DrainNode>());
  line.Add("node remove", "Forget a dead node", "node remove n3", std::make_unique<RemoveNode>());
}

}  // namespace ptc::ctl
