// Which of a tensor's elements a rank's array has, and where.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "ptc/geometry/box.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/spec_data.h"

namespace ptc {

// Fails, with the reason, if `split` cannot cut a dimension of that many elements.
absl::Status CheckSplitFits(const Split& split, int64_t extent);

// Splits treat dimensions apart, so an array is the product of one list of ranges for each.
class LocalArray {
 public:
  // The whole tensor. If `transposed`, the array has the tensor's last two dimensions swapped.
  LocalArray(const Dims& shape, bool transposed);

  // Keeps the share of one of `size` ranks along the tensor's dimension `dim`. The split fits.
  void Cut(const Split& split, int dim, int size, int coordinate);

  // Along the tensor's dimension `dim`, with padding.
  int64_t Extent(int dim) const;
  Dims Shape() const;

  // Describes the array's `elements`, counted row-major, as pieces of `tensor` in a shard that has
  // the first of them at `offset`.
  void AppendPieces(int tensor, Range elements, int64_t offset, std::vector<Piece>& pieces) const;

 private:
  // Global indices. Those below 0 are padding.
  using Ranges = absl::InlinedVector<Range, 3>;

  static void AppendWindow(const Ranges& from, Range window, Ranges& to);
  void AppendPiecesOfBox(const Box& local, size_t dim, Piece& piece,
                         std::vector<Piece>& pieces) const;

  absl::InlinedVector<Ranges, 2> dims_;
  bool transposed_;
};

}  // namespace ptc
