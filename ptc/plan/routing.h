// Chooses who sends what, so that the busiest node finishes soonest.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/plan/demand.h"
#include "ptc/plan/planner.h"

namespace ptc {

struct Routes {
  // The busiest first.
  std::vector<Link> links;
  // Empty unless asked for.
  std::vector<Transfer> transfers;
  // No other choice of sources and relays finishes sooner.
  double lower_bound_seconds = 0;
};

// `speeds` is by node, in bytes a second. Relays are used only if they save time.
Routes Route(absl::Span<const Tensor> tensors, Demand demand, absl::Span<const double> speeds,
             bool list_transfers);

}  // namespace ptc
