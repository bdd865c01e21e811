// Decides which rank runs where, and which bytes must move. Plans are deterministic.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ptc/devices.h"
#include "ptc/manifest.h"
#include "ptc/mesh.h"
#include "ptc/shard.h"
#include "ptc/spec.h"

namespace ptc {

enum class Placement {
  kBest,   // Orders whole nodes so that the fewest bytes move.
  kFixed,  // Deals ranks to the devices in the listed order.
};

// Where a job is to run.
struct Target {
  Mesh mesh;
  std::vector<Device> devices;
  Placement placement = Placement::kBest;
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
};

struct Transfer {
  // Indices into Plan::nodes.
  int source = 0;
  int receiver = 0;
  Region region;
  // The source lacks the region, and passes it on as it arrives. An earlier transfer brings it
  // there, as exactly this region.
  bool relayed = false;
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
  // The nodes that hold something or get ranks.
  std::vector<NodeTraffic> nodes;
  // No byte reaches a node twice, or one that holds it. Afterwards the target's nodes hold every
  // byte of the snapshot between them.
  std::vector<Transfer> transfers;
};

// Plans from what the nodes really hold. Fails with DataLoss, naming tensors and ranges, if some
// of the state is on none of them.
absl::StatusOr<Plan> PlanRescale(const Spec& spec, const Manifest& manifest,
                                 absl::Span<const Holdings> holdings, const Target& target);

}  // namespace ptc
