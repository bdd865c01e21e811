#pragma once

#include <memory>
#include <string>

#include "daemon/cluster/membership.h"
#include "daemon/dataset/datasets.h"

namespace ptc {

// Reaches the DatasetPeer service of the nodes other than `self`, on connections of its own, so
// that training data never queues behind a rescale's chunks. `membership` outlives the result.
std::shared_ptr<DatasetPeers> MakeGrpcDatasetPeers(const Membership& membership, std::string self);

}  // namespace ptc
