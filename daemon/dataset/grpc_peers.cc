#include "daemon/dataset/grpc_peers.h"

#include <stop_token>

#include "absl/time/clock.h"
#include "daemon/dataset/lru_cache.h"
#include "daemon/transport/peer_client.h"
#include "grpcpp/create_channel.h"
#include "ptc/status.h"
#include "ptc/v1/dataset_peer.grpc.pb.h"

namespace ptc {
namespace {

using Stub = v1::DatasetPeer::Stub;

constexpr absl::Duration kCallTime = absl::Seconds(15);
constexpr int kMaxConnections = 64;

class GrpcPeers : public DatasetPeers {
 public:
  GrpcPeers(const Membership& membership, std::string self)
      : membership_(membership), self_(std::move(self)) {}

  absl::StatusOr<std::vector<std::string>> OtherNodes() override {
    PTC_ASSIGN_OR_RETURN(auto nodes, membership_.AliveNodes());
    nodes.erase(self_);
    return std::vector(nodes.begin(), nodes.end());
  }

  absl::StatusOr<v1::DatasetReadReply> Ask(const std::string& node,
                                           const v1::DatasetReadRequest& request) override {
    PTC_ASSIGN_OR_RETURN(const auto stub, stubs_.Get(node, [&] { return Connect(node); }));
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kCallTime));
    context.AddMetadata(kTokenHeader, "Bearer " + membership_.cluster().token());
    context.AddMetadata(kNodeHeader, node);
    const std::stop_callback cancel(stop_.get_token(), [&] { context.TryCancel(); });
    v1::DatasetReadReply reply;
    const grpc::Status status = stub->Read(&context, request, &reply);
    if (status.ok()) return reply;

    auto code = static_cast<absl::StatusCode>(status.error_code());
    if (code == absl::StatusCode::kDeadlineExceeded || code == absl::StatusCode::kCancelled) {
      code = absl::StatusCode::kUnavailable;
    }
    // It may come back at another address.
    if (code == absl::StatusCode::kUnavailable) stubs_.Erase(node);
    return absl::Status(code, absl::StrCat("node '", node, "': ", status.error_message()));
  }

  void Shutdown() override { stop_.request_stop(); }

 private:
  absl::StatusOr<std::shared_ptr<Stub>> Connect(const std::string& node) const {
    PTC_ASSIGN_OR_RETURN(const std::string address, membership_.Address(node));
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
    return std::make_shared<Stub>(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  }

  const Membership& membership_;
  const std::string self_;
  dataset::LruCache<Stub> stubs_{kMaxConnections};
  std::stop_source stop_;
};

}  // namespace

std::shared_ptr<DatasetPeers> MakeGrpcDatasetPeers(const Membership& membership, std::string self) {
  return std::make_shared<GrpcPeers>(membership, std::move(self));
}

}  // namespace ptc
