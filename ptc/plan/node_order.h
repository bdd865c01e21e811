// Orders nodes so that, when each gets a run of consecutive ranks, the fewest bytes move.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "ptc/plan/spread.h"

namespace ptc {

// Up to this many nodes of unequal sizes, every order is considered.
inline constexpr int kMaxUnequalNodes = 10;

struct Candidate {
  // Its group in TensorClass::held.
  int node = 0;
  int device_count = 0;
};

struct NodeOrder {
  // Indices into the candidates.
  std::vector<int> order;
  bool optimal = false;
};

// Never worse than the order of `candidates`, which is kept unless another is better. There are
// `node_count` nodes in all, numbered in the order in which they held ranks.
NodeOrder OrderNodes(absl::Span<const TensorClass> classes, absl::Span<const Candidate> candidates,
                     int node_count);

}  // namespace ptc
