#pragma once

#include "absl/status/statusor.h"
#include "daemon/transport/transport.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// Finds out whether a source can deliver to this node at the request's speed, by pulling about one
// second's worth of a sample from it. Returns within seconds. A source that fails is not fast.
absl::StatusOr<v1::TestSourceReply> CheckSpeed(Transport& transport,
                                               const v1::TestSourceRequest& request);

}  // namespace ptc
