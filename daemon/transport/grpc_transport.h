// Chunks over the Peer service's Read call: both ends.
#pragma once

#include "daemon/store/store.h"
#include "daemon/transport/inbox.h"
#include "daemon/transport/peer_client.h"
#include "daemon/transport/transport.h"

namespace ptc {

class GrpcTransport : public Transport {
 public:
  explicit GrpcTransport(PeerClient& peers) : peers_(peers) {}

  absl::StatusOr<Pulled> Pull(const ChunkRequest& chunk, std::byte* target) override;

 private:
  PeerClient& peers_;
};

// Packs the chunk that `request` asks for. Fails with NotFound if the node lacks some of it.
absl::StatusOr<v1::ReadReply> ServeChunk(Store& store, const Inbox& inbox,
                                         const v1::ReadRequest& request);

}  // namespace ptc
