// Sets of boxes: what lies where, without looking at single elements or at all pairs.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "ptc/geometry/box.h"

namespace ptc {

struct LabelledBox {
  const Box* box = nullptr;
  int label = 0;
};

// Cuts the union of `boxes` into disjoint cells, each wholly inside or outside every box. Visits
// each cell with the labels of the boxes around it, sorted and each once.
void Overlay(absl::Span<const LabelledBox> boxes,
             absl::FunctionRef<void(const Box& cell, absl::Span<const int> labels)> visit);

// The same elements, sorted, without empty or repeated boxes, and with neighbours joined.
std::vector<Box> Coalesce(std::vector<Box> boxes);

// Whether two sets of boxes have the same union.
bool SameElements(absl::Span<const Box> a, absl::Span<const Box> b);

// The elements of a tensor that are in none of `boxes`, which lie within it.
std::vector<Box> Uncovered(const Dims& shape, absl::Span<const Box* const> boxes);

}  // namespace ptc
