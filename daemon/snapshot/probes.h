// Digests of the boxes in which replicas overlap, from the nodes that hold them.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/store.h"
#include "daemon/wire/peers.h"
#include "ptc/layout/devices.h"
#include "ptc/manifest/manifest.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

absl::StatusOr<v1::DigestReply> ServeDigests(const Store& store, const v1::DigestRequest& request);

// One for each probe. Calls no node if there is none.
absl::StatusOr<std::vector<uint64_t>> DigestProbes(Peers& peers, const v1::SnapshotRef& snapshot,
                                                   absl::Span<const Device> ranks,
                                                   absl::Span<const ReplicaCheck::Probe> probes);

}  // namespace ptc
