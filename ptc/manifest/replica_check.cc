// ReplicaCheck.

#include <algorithm>
#include <set>
#include <utility>

#include "ptc/manifest/manifest.h"

namespace ptc {

ReplicaCheck::ReplicaCheck(absl::Span<const Part* const> parts) {
  absl::flat_hash_map<std::string, int> name_indices;
  absl::flat_hash_map<std::pair<int, Box>, Replica> firsts;
  // By name: its different boxes, and by how many elements they exceed the tensor.
  std::vector<std::vector<Probe>> boxes;
  std::vector<int64_t> excess;
  for (int rank = 0; rank < parts.size(); ++rank) {
    Replica replica{rank, -1};
    for (const Shard& shard : parts[rank]->shards) {
      for (const Piece& piece : shard.pieces) {
        ++replica.piece;
        const Tensor& tensor = parts[rank]->tensors[piece.region.tensor];
        if (tensor.owner_rank) continue;
        const auto [name, is_new] = name_indices.try_emplace(tensor.name, names_.size());
        if (is_new) {
          names_.push_back(tensor.name);
          boxes.emplace_back();
          excess.push_back(-Volume(tensor.shape));
        }
        const auto [first, is_first] =
            firsts.try_emplace({name->second, piece.region.box}, replica);
        if (is_first) {
          boxes[name->second].push_back({rank, replica.piece, piece.region.box});
          if (excess[name->second] <= 0) excess[name->second] += Volume(piece.region.box);
        } else {
          pairs_.push_back({first->second, replica, name->second});
        }
      }
    }
  }
  // The boxes cover their tensor, so they overlap only if they are larger than it.
  for (int name = 0; name < names_.size(); ++name) {
    if (excess[name] > 0) ProbeOverlaps(name, std::move(boxes[name]));
  }
}

void ReplicaCheck::ProbeOverlaps(int name, std::vector<Probe> pieces) {
  std::ranges::sort(pieces, {}, [](const Probe& piece) { return piece.box[0].begin; });
  for (auto a = pieces.begin(); a != pieces.end(); ++a) {
    for (auto b = a + 1; b != pieces.end() && b->box[0].begin < a->box[0].end; ++b) {
      const std::optional<Box> shared = Intersect(a->box, b->box);
      if (!shared) continue;
      probes_.push_back({a->rank, a->piece, *shared});
      probes_.push_back({b->rank, b->piece, *shared});
      probed_names_.push_back(name);
    }
  }
}

std::vector<std::string> ReplicaCheck::Unequal(absl::Span<const absl::Span<const uint64_t>> digests,
                                               absl::Span<const uint64_t> probed) const {
  std::set<std::string> names;
  for (const auto& [first, second, name] : pairs_) {
    if (digests[first.rank][first.piece] != digests[second.rank][second.piece]) {
      names.insert(names_[name]);
    }
  }
  for (size_t i = 0; i < probed_names_.size(); ++i) {
    if (probed[2 * i] != probed[2 * i + 1]) names.insert(names_[probed_names_[i]]);
  }
  return {names.begin(), names.end()};
}

}  // namespace ptc
