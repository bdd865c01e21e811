#include "proto/plan_message.h"

namespace ptc {

void ToProto(absl::Span<const Device> ranks, google::protobuf::RepeatedPtrField<v1::Rank>& out) {
  for (int rank = 0; rank < ranks.size(); ++rank) {
    v1::Rank& placed = *out.Add();
    placed.set_rank(rank);
    placed.set_node(ranks[rank].node);
    placed.set_device(ranks[rank].index);
  }
}

v1::Plan ToProto(const Plan& plan) {
  v1::Plan out;
  ToProto(plan.ranks, *out.mutable_ranks());
  out.set_exact(plan.exact);
  out.set_optimal(plan.optimal);
  out.set_state_bytes(plan.state_bytes);
  if (plan.exact) {
    out.set_network_bytes(plan.network_bytes);
    out.set_full_reload_bytes(plan.full_reload_bytes);
  }
  for (const NodeTraffic& traffic : plan.nodes) {
    v1::NodeTraffic& node = *out.add_nodes();
    node.set_name(traffic.name);
    node.set_send_bytes(traffic.send_bytes);
    node.set_receive_bytes(traffic.receive_bytes);
  }
  return out;
}

}  // namespace ptc
