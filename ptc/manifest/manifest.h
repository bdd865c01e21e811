#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ptc/geometry/shard.h"
#include "ptc/layout/learned_layout.h"
#include "ptc/layout/mesh.h"
#include "ptc/layout/spec.h"
#include "ptc/manifest/part.h"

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
  const std::vector<Tensor>& tensors() const { return tensors_; }
  // The index of the tensor with this Tensor::Key().
  std::optional<int> Find(absl::string_view key) const;
  // Whether any rank saved a per-rank value of this name.
  bool IsPerRank(absl::string_view name) const { return per_rank_names_.contains(name); }
  // What is known of a tensor's layout, beyond the spec.
  const LearnedLayout& learned(int tensor) const {
    return learned_layouts_[learned_indices_[tensor]];
  }

 private:
  void Add(Tensor tensor, int learned_index);

  std::vector<Tensor> tensors_;
  absl::flat_hash_map<std::string, int> indices_;
  absl::flat_hash_set<std::string> per_rank_names_;
  // Each once, in order of first use.
  std::vector<LearnedLayout> learned_layouts_;
  std::vector<int> learned_indices_;
};

// Finds replicas that differ. Built once for a set of parts, and used for each of their snapshots.
class ReplicaCheck {
 public:
  // A box within a piece. Pieces are counted through all of a rank's shards.
  struct Probe {
    int rank = 0;
    int piece = 0;
    Box box;
  };

  explicit ReplicaCheck(absl::Span<const Part* const> parts);

  // Where pieces overlap without being the same box, so that their own digests tell nothing.
  const std::vector<Probe>& probes() const { return probes_; }

  // `digests[rank]` has one digest for each piece of that rank's part, and `probed` one for each
  // probe. Returns the sorted names of tensors for which two pieces have different bytes.
  std::vector<std::string> Unequal(absl::Span<const absl::Span<const uint64_t>> digests,
                                   absl::Span<const uint64_t> probed = {}) const;

 private:
  struct Replica {
    int rank = 0;
    int piece = 0;
  };
  struct Pair {
    Replica first;
    Replica second;
    // An index into names_.
    int name = 0;
  };

  // `pieces` are the different boxes of one tensor.
  void ProbeOverlaps(int name, std::vector<Probe> pieces);

  std::vector<std::string> names_;
  std::vector<Pair> pairs_;
  // Two for each entry of `probed_names_`.
  std::vector<Probe> probes_;
  std::vector<int> probed_names_;
};

}  // namespace ptc
