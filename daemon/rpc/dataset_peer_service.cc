#include "daemon/rpc/services.h"
#include "ptc/v1/dataset_peer.grpc.pb.h"

namespace ptc {
namespace {

class DatasetPeerService : public v1::DatasetPeer::Service {
 public:
  DatasetPeerService(const Gatekeeper& gate, Datasets& datasets)
      : gate_(gate), datasets_(datasets) {}

  grpc::Status Read(grpc::ServerContext* context, const v1::DatasetReadRequest* request,
                    v1::DatasetReadReply* reply) override {
    return gate_.Answer(*context, *reply, [&] { return datasets_.Answer(*request); });
  }

 private:
  const Gatekeeper& gate_;
  Datasets& datasets_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeDatasetPeerService(const Gatekeeper& gate, Datasets& datasets) {
  return std::make_unique<DatasetPeerService>(gate, datasets);
}

}  // namespace ptc
