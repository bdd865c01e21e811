// ReplicaCheck.

#include <set>
#include <utility>

#include "ptc/manifest.h"

namespace ptc {

ReplicaCheck::ReplicaCheck(absl::Span<const Part* const> parts) {
  absl::flat_hash_map<std::string, int> name_indices;
  absl::flat_hash_map<std::pair<int, Box>, Replica> firsts;
  for (int rank = 0; rank < parts.size(); ++rank) {
    Replica replica{rank, -1};
    for (const Shard& shard : parts[rank]->shards) {
      for (const Piece& piece : shard.pieces) {
        ++replica.piece;
        const Tensor& tensor = parts[rank]->tensors[piece.region.tensor];
        if (tensor.owner_rank) continue;
        const auto [name, is_new] = name_indices.try_emplace(tensor.name, names_.size());
        if (is_new) names_.push_back(tensor.name);
        const auto [first, is_first] =
            firsts.try_emplace({name->second, piece.region.box}, replica);
        if (!is_first) pairs_.push_back({first->second, replica, name->second});
      }
    }
  }
}

std::vector<std::string> ReplicaCheck::Unequal(
    absl::Span<const absl::Span<const uint64_t>> digests) const {
  std::set<std::string> names;
  for (const auto& [first, second, name] : pairs_) {
    if (digests[first.rank][first.piece] != digests[second.rank][second.piece]) {
      names.insert(names_[name]);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace ptc
