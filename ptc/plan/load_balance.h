// Divides work among nodes so that the busiest finishes soonest.
#pragma once

#include <vector>

#include "absl/types/span.h"

namespace ptc {

// Bytes that any of these nodes may send, in any proportion.
struct Chore {
  absl::Span<const int> nodes;
  double bytes = 0;
};

struct Balance {
  // For each chore, the bytes of each of its nodes.
  std::vector<std::vector<double>> bytes;
  // When the busiest node finishes, and a time that no division can beat.
  double seconds = 0;
  double lower_bound_seconds = 0;
};

// `speeds` is by node, in bytes a second.
Balance BalanceLoad(absl::Span<const Chore> chores, absl::Span<const double> speeds);

}  // namespace ptc
