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

class CordonNode final : public Command {
 public:
  explicit CordonNode(bool uncordon) { request_.set_uncordon(uncordon); }

  void Declare(Flags& flags) override { flags.Add("NODE", *request_.mutable_node(), "The node"); }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_RETURN_IF_ERROR(client->CordonNode(request_));
    const std::string& node = request_.node();
    if (request_.uncordon()) {
      return Output{{{"uncordoned", node}}, "Node " + node + " takes new ranks.\n"};
    }
    return Output{{{"cordoned", node}}, "Node " + node + " is cordoned; its jobs stay.\n"};
  }

 private:
  v1::CordonNodeRequest request_;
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
        text + "Node " + request_.node() + " may be taken away. It stays cordoned until " +
            "`ptcctl node uncordon " + request_.node() + "`.\n"};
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
  line.Add("node cordon", "Keep new ranks, and their state, off a node", "node cordon n3",
           std::make_unique<CordonNode>(/*uncordon=*/false));
  line.Add("node uncordon", "Let a cordoned or drained node be used again", "node uncordon n3",
           std::make_unique<CordonNode>(/*uncordon=*/true));
  line.Add("node drain", "Cordon a node, move every job off it, and wait until it may go",
           "node drain n3 --deadline 60s", std::make_unique<DrainNode>());
  line.Add("node remove", "Forget a dead node", "node remove n3", std::make_unique<RemoveNode>());
}

}  // namespace ptc::ctl
