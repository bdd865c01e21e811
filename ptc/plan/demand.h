// What must move once the placement is known, before any source is chosen.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "ptc/geometry/box.h"
#include "ptc/geometry/shard.h"
#include "ptc/plan/spread.h"

namespace ptc {

// Numbers sets of nodes, so that equal sets are stored and treated once.
class NodeSets {
 public:
  // `nodes` is ascending.
  int Add(std::vector<int> nodes);
  // Stays valid while more are added.
  const std::vector<int>& operator[](int set) const { return sets_[set]; }
  int size() const { return sets_.size(); }

 private:
  std::deque<std::vector<int>> sets_;
  absl::flat_hash_map<absl::Span<const int>, int> numbers_;
};

// All the bytes that one set of nodes has and another set lacks and needs.
struct Flow {
  // One box of several tensors.
  struct Item {
    Box box;
    absl::Span<const int> tensors;
    // Of one element of each tensor together.
    int64_t element_bytes = 0;
  };

  // Numbers of sets that are disjoint and not empty.
  int holders = 0;
  int receivers = 0;
  // What each receiver gets.
  int64_t bytes = 0;
  std::vector<Item> items;
};

struct Demand {
  NodeSets sets;
  std::vector<Flow> flows;
  // By node.
  std::vector<int64_t> receive_bytes;
  int64_t kept_bytes = 0;
};

// `ranks` are each node's new ranks; they want nothing unless `exact`. Bytes that nobody wants and
// no new node has go to the new nodes with the least. Every byte is held somewhere, and the result
// refers to `classes`.
Demand FindDemand(absl::Span<const Tensor> tensors, absl::Span<const TensorClass> classes,
                  std::vector<std::vector<int>> ranks, bool exact);

}  // namespace ptc
