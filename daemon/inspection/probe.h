// The one question that daemons ask each other for an operator's sake.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/node.h"
#include "ptc/v1/inspection.pb.h"

namespace ptc {

inline constexpr int kMaxBallastBytes = 2 << 20;

v1::ProbeReply ServeProbe(const Node& node, const v1::ProbeRequest& request);
// Gives up within seconds.
absl::StatusOr<v1::ProbeReply> Probe(const Node& node, const std::string& peer, int ballast_bytes);

// Of no node while the catalog is unreachable; the conditions then say so.
v1::UsageReply GetUsage(const Node& node);

}  // namespace ptc
