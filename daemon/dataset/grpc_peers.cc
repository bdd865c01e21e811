#include "daemon/dataset/grpc_peers.h"

#include "ptc/status.h"

namespace ptc {
namespace {

constexpr Rpc<v1::DatasetReadRequest, v1::DatasetReadReply> kRead{"/ptc.v1.DatasetPeer/Read"};

class GrpcPeers : public DatasetPeers {
 public:
  GrpcPeers(const Membership& membership, PeerClient& client, std::string self)
      : membership_(membership), client_(client), self_(std::move(self)) {}

  absl::StatusOr<std::vector<std::string>> OtherNodes() override {
    PTC_ASSIGN_OR_RETURN(const auto live_nodes, membership_.ReadLiveNodes());
    std::vector<std::string> others;
    for (const auto& [name, joined] : *live_nodes) {
      if (name != self_) others.push_back(name);
    }
    return others;
  }

  absl::StatusOr<v1::DatasetReadReply> Ask(const std::string& node,
                                           const v1::DatasetReadRequest& request) override {
    return client_.Call(node, kRead, request);
  }

  void Shutdown() override { client_.Shutdown(); }

 private:
  const Membership& membership_;
  PeerClient& client_;
  const std::string self_;
};

}  // namespace

std::shared_ptr<DatasetPeers> MakeGrpcDatasetPeers(const Membership& membership, PeerClient& client,
                                                   std::string self) {
  return std::make_shared<GrpcPeers>(membership, client, std::move(self));
}

}  // namespace ptc
