#include "daemon/inspection/probe.h"

#include <algorithm>
#include <iterator>
#include <ranges>

#include "daemon/base/fan_out.h"
#include "daemon/cluster/membership.h"
#include "daemon/node/monitor.h"
#include "daemon/store/arena.h"
#include "daemon/wire/peers.h"

namespace ptc {

v1::ProbeReply ServeProbe(const Node& node, const v1::ProbeRequest& request) {
  v1::ProbeReply reply;
  reply.set_used_bytes(node.arena.used_bytes());
  reply.mutable_ballast()->resize(std::clamp(request.ballast_bytes(), 0, kMaxBallastBytes));
  return reply;
}

absl::StatusOr<v1::ProbeReply> Probe(const Node& node, const std::string& peer, int ballast_bytes) {
  v1::ProbeRequest request;
  request.set_ballast_bytes(ballast_bytes);
  constexpr Rpc<v1::ProbeRequest, v1::ProbeReply> kProbe{"/ptc.v1.Inspection/Probe"};
  return node.peers.Call(peer, kProbe, request, {.time = absl::Seconds(3)});
}

v1::UsageReply GetUsage(const Node& node) {
  const auto alive = node.membership.ReadLiveNodes();
  if (!alive.ok()) node.monitor->catalog_check().NoteFailedRead(alive.status());
  node.monitor->catalog_check().Refresh(absl::Seconds(1));
  std::vector<std::string> names;
  if (alive.ok()) std::ranges::copy(std::views::keys(**alive), std::back_inserter(names));
  std::vector<absl::StatusOr<v1::ProbeReply>> replies(names.size());
  FanOut(names.size(), [&](size_t i) { replies[i] = Probe(node, names[i], 0); });
  v1::UsageReply usage;
  const Conditions conditions = node.monitor->OfNode();
  usage.mutable_conditions()->Assign(conditions.begin(), conditions.end());
  for (size_t i = 0; i < names.size(); ++i) {
    if (replies[i].ok()) (*usage.mutable_used_bytes())[names[i]] = replies[i]->used_bytes();
  }
  return usage;
}

}  // namespace ptc
