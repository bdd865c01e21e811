// Decides where the spare copies of a snapshot go. Plans are deterministic.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ptc/manifest/manifest.h"
#include "ptc/plan/planner.h"

namespace ptc {

// A node that may keep copies.
struct CopySite {
  std::string node;
  std::string rack;
  // It is given more than this only if no other site can take it.
  int64_t free_bytes = std::numeric_limits<int64_t>::max();
};

struct CopyPlan {
  // The sites, in order, and then the other holders.
  std::vector<NodeTraffic> nodes;
  std::vector<Transfer> transfers;
};

// Fails with DataLoss, naming tensors and ranges, if some of the state is on none of the nodes.
absl::Status CheckCovered(const Manifest& manifest, absl::Span<const Holdings> holdings);

// The fewest transfers after which every byte is on `copies` of the sites, of which there are at
// least that many. What they hold already counts; a new copy goes to another rack where it can.
// Fails as CheckCovered does.
absl::StatusOr<CopyPlan> PlanCopies(const Manifest& manifest, absl::Span<const Holdings> holdings,
                                    absl::Span<const CopySite> sites, int copies);

}  // namespace ptc
