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

  absl::StatusOr<int> Pull(const std::string& source, const v1::SnapshotRef& snapshot,
                           absl::Span<const TensorBox> slices, bool relayed,
                           std::byte* target) override;

 private:
  PeerClient& peers_;
};

// The steps of a Pull, in order.
v1::ReadRequest AskForChunk(const v1::SnapshotRef& snapshot, absl::Span<const TensorBox> slices,
                            bool relayed);
// Packs the chunk that `request` asks for. Fails with NotFound if the node lacks some of it.
absl::StatusOr<v1::ReadReply> ServeChunk(Store& store, const Inbox& inbox,
                                         const v1::ReadRequest& request);
// Writes nothing unless the chunk is sound.
absl::StatusOr<int> UnpackChunk(const v1::ReadReply& reply, absl::Span<const TensorBox> slices,
                                std::byte* target);

}  // namespace ptc
