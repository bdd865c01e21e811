// The padding that a split's `pad` adds to the end of a tensor.
//
// Megatron trains those rows, so a snapshot keeps them. Their number depends on the mesh, and a
// tensor's shape must not, so they are tensors of their own. These are stored as per-rank values of
// a rank that no mesh has. So workers and exports never see them, their replicas need not be equal,
// and daemons that know nothing of them still copy and persist them.
#pragma once

#include <optional>
#include <vector>

#include "ptc/geometry/shard.h"
#include "ptc/layout/layout.h"

namespace ptc {

// The tensor that holds `box`, which lies beyond the end of `tensor`. Null if the box is empty, or
// if its name or size would be over the limits.
std::optional<Tensor> PaddingTensor(const Tensor& tensor, const Box& box);

bool IsPadding(const Tensor& tensor);

// The arguments of PaddingTensor.
struct Padded {
  Tensor tensor;
  Box box;
};
// Null unless IsPadding.
std::optional<Padded> PaddedBy(const Tensor& padding);

// The rank's share of the padding, in boxes that any other of the mesh's ranks has either whole or
// not at all. So a snapshot has no half tensor if some ranks' daemons are too old to keep padding.
std::vector<Box> PaddingToSave(const Layout& layout, int rank, int rank_count);

// Adds the pieces that a snapshot has of the padding in the rank's array. What it lacks stays
// unfilled. `saved` are the snapshot's tensors, sorted by name.
void AppendSavedPadding(const std::vector<Tensor>& saved, const Tensor& tensor,
                        const Layout& layout, int rank, std::vector<Piece>& pieces);

}  // namespace ptc
