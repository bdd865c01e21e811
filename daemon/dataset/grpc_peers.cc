#include "daemon/dataset/grpc_peers.h"

#include "grpcpp/channel.h"
#include "ptc/status.h"
#include "ptc/v1/dataset_peer.grpc.pb.h"

namespace ptc {
namespace {

constexpr absl::Duration kCallTime = absl::Seconds(15);

class GrpcPeers : public DatasetPeers {
 public:
  GrpcPeers(const Membership& membership, PeerClient& client, std::string self)
      : membership_(membership), client_(client), self_(std::move(self)) {}

  absl::StatusOr<std::vector<std::string>> OtherNodes() override {
    PTC_ASSIGN_OR_RETURN(auto nodes, membership_.AliveNodes());
    nodes.erase(self_);
    return std::vector(nodes.begin(), nodes.end());
  }

  absl::StatusOr<v1::DatasetReadReply> Ask(const std::string& node,
                                           const v1::DatasetReadRequest& request) override {
    v1::DatasetReadReply reply;
    PTC_RETURN_IF_ERROR(client_.Invoke(node, kCallTime, [&](const auto& channel, auto& context) {
      return v1::DatasetPeer::NewStub(channel)->Read(&context, request, &reply);
    }));
    return reply;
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
