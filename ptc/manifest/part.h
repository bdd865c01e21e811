// Turns the arrays that a worker names into shards, for a save or a load.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/mesh.h"
#include "ptc/layout/spec.h"

namespace ptc {

class Manifest;

// An array as a worker describes it. Nothing in it has been checked.
struct Array {
  enum class Kind {
    kBare,     // Follows the spec's rules; replicated if none applies.
    kStated,   // Holds `boxes` of a tensor of `global_shape`.
    kPerRank,  // Whole, and different on each rank.
  };
  struct PlacedBox {
    Dims global_offset;
    Dims shape;
    Dims local_offset;
  };

  std::string name;
  // A bare or per-rank array may stand for BF16 or F8 with the unsigned type of the same width.
  DType dtype = DType::kU8;
  Dims shape;
  Kind kind = Kind::kBare;
  Dims global_shape;
  std::vector<PlacedBox> boxes;
  bool opaque = false;
};

// What one rank saves.
struct Part {
  // What the shards' pieces refer to, and tensors of which the rank has an empty shard.
  std::vector<Tensor> tensors;
  // For each tensor: whether the worker gave its boxes, so that the spec need not describe it.
  std::vector<bool> stated;
  std::vector<Shard> shards;
};

// One shard for each array, in order. Global shapes of bare arrays come from the spec, else from
// `previous` (may be null) if the array is split. An error names the array, and what was expected.
absl::StatusOr<Part> LayOutSave(const Spec& spec, const Mesh& mesh, int rank,
                                absl::Span<const Array> arrays, const Manifest* previous);

// One shard for each array, in order, whose pieces refer to the manifest's tensors. Null for a
// per-rank value that `rank` did not save. Without a rank, a bare array is the whole tensor.
absl::StatusOr<std::vector<std::optional<Shard>>> LayOutLoad(const Spec& spec, const Mesh& mesh,
                                                             std::optional<int> rank,
                                                             absl::Span<const Array> arrays,
                                                             const Manifest& manifest);

// All shards that the spec gives `rank`, and its per-rank values. Without a rank, whole tensors.
absl::StatusOr<std::vector<Shard>> LayOutAll(const Spec& spec, const Mesh& mesh,
                                             std::optional<int> rank, const Manifest& manifest);

}  // namespace ptc
