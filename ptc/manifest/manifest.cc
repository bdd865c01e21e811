#include "ptc/manifest/manifest.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "ptc/geometry/gaps.h"
#include "ptc/geometry/overlay.h"
#include "ptc/layout/layouts.h"
#include "ptc/layout/learning.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// What all ranks have of one tensor.
struct Sighting {
  std::string key;
  const Tensor* tensor = nullptr;
  int first_rank = 0;
  bool stated = false;
  std::vector<HeldBox> held;
};

std::string Describe(const Tensor& tensor) {
  return absl::StrCat(tensor.opaque ? "a serialised value of " : "", ToString(tensor.dtype), " ",
                      ToString(tensor.shape));
}

// Sorted by key.
absl::StatusOr<std::vector<Sighting>> Join(absl::Span<const Part* const> parts) {
  std::vector<Sighting> sightings;
  absl::flat_hash_map<std::string, int> indices;
  std::vector<int> joined;
  for (int rank = 0; rank < parts.size(); ++rank) {
    const Part& part = *parts[rank];
    joined.clear();
    for (const Tensor& tensor : part.tensors) {
      const auto [entry, is_new] = indices.try_emplace(tensor.Key(), sightings.size());
      if (is_new) sightings.push_back({entry->first, &tensor, rank});
      Sighting& sighting = sightings[entry->second];
      if (*sighting.tensor != tensor) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "'%s' is %s on rank %d, but %s on rank %d; split it by a rule, or mark it as per-rank",
            tensor.name, Describe(*sighting.tensor), sighting.first_rank, Describe(tensor), rank));
      }
      sighting.stated |= part.stated[joined.size()];
      joined.push_back(entry->second);
    }
    for (const Shard& shard : part.shards) {
      for (const Piece& piece : shard.pieces) {
        sightings[joined[piece.region.tensor]].held.push_back({rank, &piece.region.box});
      }
    }
  }
  for (const Sighting& sighting : sightings) {
    if (!sighting.tensor->owner_rank) continue;
    if (const auto shared = indices.find(sighting.tensor->name); shared != indices.end()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("'%s' is a per-rank value on rank %d, but not on rank %d", shared->first,
                          sighting.first_rank, sightings[shared->second].first_rank));
    }
  }
  std::sort(sightings.begin(), sightings.end(),
            [](const Sighting& a, const Sighting& b) { return a.key < b.key; });
  return sightings;
}

absl::Status CheckCovered(absl::Span<const Sighting> sightings) {
  Gaps gaps;
  std::vector<const Box*> boxes;
  for (const Sighting& sighting : sightings) {
    boxes.clear();
    for (const HeldBox& held : sighting.held) boxes.push_back(held.box);
    gaps.Add(*sighting.tensor, Uncovered(sighting.tensor->shape, boxes));
  }
  if (gaps.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("no rank saved ", gaps.ToString()));
}

LearnedLayout LearnedLayoutOf(const Sighting& sighting, Layouts& layouts,
                              const Manifest* previous) {
  const Tensor& tensor = *sighting.tensor;
  if (sighting.stated) {
    const std::optional<int> index = previous ? previous->Find(sighting.key) : std::nullopt;
    if (index && previous->tensors()[*index].shape.size() == tensor.shape.size()) {
      return Learn(layouts, tensor, sighting.held, previous->learned(*index));
    }
    return Learn(layouts, tensor, sighting.held, {});
  }
  if (!tensor.opaque || tensor.owner_rank) return {};
  // The names of serialised values match rules by chance, so any rank may save one.
  const absl::StatusOr<Layout> layout = layouts.Of(tensor);
  const auto expected = [&](const HeldBox& held) { return layout->Holds(held.rank); };
  const std::optional<int> index = previous ? previous->Find(sighting.key) : std::nullopt;
  return {.everywhere = (index && previous->learned(*index).everywhere) || !layout.ok() ||
                        !std::all_of(sighting.held.begin(), sighting.held.end(), expected)};
}

}  // namespace

absl::StatusOr<Manifest> Manifest::Build(const Spec& spec, const Mesh& mesh,
                                         absl::Span<const Part* const> parts,
                                         const Manifest* previous) {
  if (parts.size() != mesh.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("mesh %s has %d ranks, but there are %d parts", mesh.ToString(),
                        mesh.size(), parts.size()));
  }
  PTC_ASSIGN_OR_RETURN(Layouts layouts, Layouts::Create(spec, mesh));
  PTC_ASSIGN_OR_RETURN(const std::vector<Sighting> sightings, Join(parts));
  PTC_RETURN_IF_ERROR(CheckCovered(sightings));

  Manifest manifest;
  std::map<LearnedLayout, int> learned_indices;
  for (const Sighting& sighting : sightings) {
    const auto [entry, is_new] = learned_indices.try_emplace(
        LearnedLayoutOf(sighting, layouts, previous), learned_indices.size());
    if (is_new) manifest.learned_layouts_.push_back(entry->first);
    manifest.Add(*sighting.tensor, entry->second);
  }
  return manifest;
}

void Manifest::Add(Tensor tensor, int learned_index) {
  indices_.emplace(tensor.Key(), tensors_.size());
  if (tensor.owner_rank) per_rank_names_.insert(tensor.name);
  tensors_.push_back(std::move(tensor));
  learned_indices_.push_back(learned_index);
}

std::optional<int> Manifest::Find(absl::string_view key) const {
  const auto found = indices_.find(key);
  if (found == indices_.end()) return std::nullopt;
  return found->second;
}

}  // namespace ptc
