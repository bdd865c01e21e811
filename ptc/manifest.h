#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ptc/mesh.h"
#include "ptc/part.h"
#include "ptc/shard.h"
#include "ptc/spec.h"

namespace ptc {

// A snapshot's tensors, and what is known of how each is cut. Immutable.
class Manifest {
 public:
  // Joins the parts of all ranks, given in rank order. Fails, naming the tensor, if ranks disagree
  // on its dtype or shape, or if no rank has some of its elements. Where the spec does not explain
  // a tensor's shards, learns its cuts from them, and keeps what `previous` (may be null) learned
  // of axes that now have size 1.
  static absl::StatusOr<Manifest> Build(const Spec& spec, const Mesh& mesh,
                                        absl::Span<const Part* const> parts,
                                        const Manifest* previous);

  // A stored format, with a version. Equal manifests give equal text.
  std::string Serialize() const;
  static absl::StatusOr<Manifest> Parse(absl::string_view text);

  // Sorted by key.
  const std::vector<Tensor>& tensors() const;
  // The index of the tensor with this Tensor::Key().
  std::optional<int> Find(absl::string_view key) const;
};

// Finds replicas that differ. Built once for a set of parts, and used for each of their snapshots.
class ReplicaCheck {
 public:
  explicit ReplicaCheck(absl::Span<const Part* const> parts);

  // `digests[rank]` has one digest for each piece of that rank's part, in order. Returns the sorted
  // names of tensors of which two ranks hold the same box with different digests.
  std::vector<std::string> Unequal(absl::Span<const absl::Span<const uint64_t>> digests) const;
};

}  // namespace ptc
