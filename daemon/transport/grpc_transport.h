// Chunks over the Chunks service's Read call: both ends.
#pragma once

#include "daemon/store/store.h"
#include "daemon/transport/inbox.h"
#include "daemon/transport/transport.h"
#include "daemon/wire/peers.h"

namespace grpc {
class ByteBuffer;
}  // namespace grpc

namespace ptc {

class GrpcTransport : public Transport {
 public:
  explicit GrpcTransport(Peers& peers) : peers_(peers) {}

  absl::StatusOr<Pulled> Pull(const ChunkRequest& chunk, std::byte* target) override;

 private:
  Peers& peers_;
};

// Packs the chunk that `request` asks for straight into an encoded ReadReply. Fails with NotFound
// if the node lacks some of it.
absl::Status ServeChunk(Store& store, const Inbox& inbox, const v1::ReadRequest& request,
                        grpc::ByteBuffer& reply);

}  // namespace ptc
