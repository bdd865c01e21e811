// One tensor's shards on one mesh.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ptc/geometry/box.h"
#include "ptc/layout/local_array.h"
#include "ptc/layout/rank_grid.h"
#include "ptc/layout/spec_data.h"

namespace ptc {

class FlatLayout;

// Made by Layouts, and valid as long as that is.
struct Layout {
  // Only ranks at these coordinates, which are sorted, hold the tensor.
  struct Pin {
    AxisGroup axes;
    absl::InlinedVector<int, 2> coordinates;
  };
  struct Cut {
    AxisGroup axes;
    const Split* split = nullptr;
    int dim = 0;
  };

  Dims shape;
  std::optional<int> owner_rank;
  absl::InlinedVector<Pin, 1> pins;
  absl::InlinedVector<Cut, 2> cuts;
  bool transposed = false;
  // Set if ranks hold only their part of a flat buffer, of which the tensor is this member.
  const FlatLayout* flat = nullptr;
  int member = 0;
  // Set if the tensor is a box of the padding of another, whose arrays it shares.
  struct Window {
    Dims padded_shape;
    Box box;
  };
  std::optional<Window> window;

  bool Holds(int rank) const;
  // The array that the rank has or would have, before any flat buffer takes it in.
  LocalArray ArrayOf(int rank) const;
  // What the first cut that pads the whole tensor, rather than a share, adds to its end. It may be
  // empty. Null if no cut does.
  std::optional<Box> Padding() const;
  // Where the same arrays have `box`, which lies beyond the tensor's end. REQUIRES: a Padding().
  Layout OfPadding(const Box& box) const;
  // Describes what the rank's array or flat buffer has or would have, as pieces of `tensor`.
  void AppendPieces(int rank, int tensor, std::vector<Piece>& pieces) const;
  // What the rank holds, as disjoint boxes.
  void AppendBoxes(int rank, std::vector<Box>& boxes) const;
  // Of the ranks that hold the tensor, those with equal numbers hold the same boxes.
  int ShardNumber(int rank) const;
  // Layouts from one Layouts with equal signatures give every rank the same boxes.
  std::string Signature() const;
};

}  // namespace ptc
