// Who holds, or wants, which boxes of a tensor.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "ptc/geometry/box.h"
#include "ptc/layout/layout.h"

namespace ptc {

// Boxes, and the groups that have exactly these. A group is a node, or a run of ranks.
struct Share {
  std::vector<Box> boxes;
  // Ascending.
  std::vector<int> groups;

  friend bool operator==(const Share&, const Share&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const Share& share) {
    return H::combine(std::move(hash), share.boxes, share.groups);
  }
};

// No group is in two shares, and none is listed that has nothing.
using Spread = std::vector<Share>;

class SpreadBuilder {
 public:
  // Groups come in ascending order. Returns the group's share, or -1 if it has nothing.
  int Add(int group, std::vector<Box> boxes);
  // For a group with the same boxes as one that Add has put in `share`.
  void Join(int group, int share);
  Spread Finish() && { return std::move(spread_); }

 private:
  Spread spread_;
  absl::flat_hash_map<std::vector<Box>, int> shares_;
};

// Sets of ranks, which may overlap or be empty.
class RankGroups {
 public:
  explicit RankGroups(std::vector<std::vector<int>> ranks);

  int size() const { return ranks_.size(); }
  // What each group's ranks hold between them.
  Spread SpreadOf(const Layout& layout) const;

 private:
  std::vector<std::vector<int>> ranks_;
  std::vector<std::vector<int>> groups_by_rank_;
};

// Visits disjoint cells that cover both spreads, each with the shares of either that contain it.
void VisitCells(const Spread& held, const Spread& wanted,
                absl::FunctionRef<void(const Box& cell, absl::Span<const int> held_shares,
                                       absl::Span<const int> wanted_shares)>
                    visit);

// Tensors of one shape that are held alike and wanted alike, and so are planned once.
struct TensorClass {
  std::vector<int> tensors;
  // Of one element of each tensor together.
  int64_t element_bytes = 0;
  // By node.
  Spread held;
  // Of no use but for its shape if the plan is inexact.
  Layout wanted;
};

}  // namespace ptc
