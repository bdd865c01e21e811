#pragma once

#include <memory>
#include <string>

#include "daemon/cluster/membership.h"
#include "daemon/dataset/datasets.h"
#include "daemon/wire/peer_client.h"

namespace ptc {

// Reaches the DatasetPeer service of the nodes other than `self`. `client` is for this alone, so
// that training data never queues behind a rescale's chunks. The arguments outlive the result.
std::shared_ptr<DatasetPeers> MakeGrpcDatasetPeers(const Membership& membership, PeerClient& client,
                                                   std::string self);

}  // namespace ptc
