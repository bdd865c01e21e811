// Decides which rank runs where, and which bytes must move. Plans are deterministic.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/devices.h"
#include "ptc/layout/mesh.h"
#include "ptc/layout/spec.h"
#include "ptc/manifest/manifest.h"

namespace ptc {

enum class Placement {
  kBest,   // Orders whole nodes so that the fewest bytes move.
  kFixed,  // Deals ranks to the devices in the listed order.
};

// How fast nodes send, and at the same time receive, in bytes a second. Speeds are positive.
struct LinkSpeeds {
  double usual = 1;
  std::map<std::string, double> by_node;
};

// Where a job is to run.
struct Target {
  Mesh mesh;
  std::vector<Device> devices;
  Placement placement = Placement::kBest;
  // If absent, all nodes count as equally fast, and the plan predicts no time.
  std::optional<LinkSpeeds> link_speeds;
  // Holders that send only what no holder outside this set has.
  std::set<std::string> slow_nodes;
};

// What a node has of a snapshot. Regions refer to the manifest's tensors, and may overlap.
struct Holdings {
  std::string node;
  std::vector<Region> regions;
};

struct NodeTraffic {
  std::string name;
  int64_t send_bytes = 0;
  int64_t receive_bytes = 0;
  // The sum of its new ranks' shards, if the plan is exact.
  int64_t shard_bytes = 0;
};

struct Link {
  // Indices into Plan::nodes.
  int source = 0;
  int receiver = 0;
  int64_t bytes = 0;
};

struct Transfer {
  // Indices into Plan::nodes.
  int source = 0;
  int receiver = 0;
  Region region;
  // The source lacks the region, and passes it on as it arrives. An earlier transfer brings it
  // there, as exactly this region.
  bool relayed = false;
  // Unless 0, it numbers regions that travel together: every hop has all of them, in one order.
  int bundle = 0;
};

struct Plan {
  // Each rank's device.
  std::vector<Device> ranks;
  // Whether the new layout is known. If not, ranks are dealt in the listed order, and the transfers
  // only see that the new nodes hold one full copy between them.
  bool exact = false;
  // Whether it is proven that no order of the nodes moves less.
  bool optimal = false;
  // One copy of the state.
  int64_t state_bytes = 0;
  // The sum of the transfers.
  int64_t network_bytes = 0;
  // The sum of all new ranks' shards, if exact.
  int64_t full_reload_bytes = 0;
  // What the new nodes need and have already, summed over the nodes, if exact.
  int64_t kept_bytes = 0;
  // With link speeds: how long the busiest node sends or receives, and a time that no choice of
  // sources and relays could beat.
  std::optional<double> predicted_seconds;
  std::optional<double> lower_bound_seconds;
  // The nodes that hold something or get ranks.
  std::vector<NodeTraffic> nodes;
  // The pairs of nodes between which bytes move, the busiest first.
  std::vector<Link> links;
  // No byte reaches a node twice, or one that holds it. Afterwards the target's nodes hold every
  // byte of the snapshot between them.
  std::vector<Transfer> transfers;
};

// Plans from what the nodes really hold. Fails with DataLoss, naming tensors and ranges, if some
// of the state is on none of them.
absl::StatusOr<Plan> PlanRescale(const Spec& spec, const Manifest& manifest,
                                 absl::Span<const Holdings> holdings, const Target& target);

// Where a job has run: its ranks hold the tensors that `spec` lists, and nothing else.
struct Origin {
  Spec spec;
  Mesh mesh;
  // In rank order.
  std::vector<Device> devices;
  // Nodes whose state is gone.
  std::vector<std::string> lost_nodes;
};

// Plans as PlanRescale does, but from specs alone, and leaves out Plan::transfers. `spec` gives the
// new layout.
absl::StatusOr<Plan> PlanOffline(const Origin& origin, const Spec& spec, const Target& target);

}  // namespace ptc
