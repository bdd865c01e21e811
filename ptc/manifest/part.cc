#include "ptc/manifest/part.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "ptc/layout/layouts.h"
#include "ptc/layout/padding.h"
#include "ptc/manifest/array_check.h"
#include "ptc/manifest/manifest.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// Whether the array may hold elements of `dtype`. numpy has no BF16 and no F8.
bool MayHold(const Array& array, DType dtype) {
  if (array.dtype == dtype) return true;
  if (array.kind == Array::Kind::kStated) return false;
  if (array.dtype == DType::kU16) return dtype == DType::kBF16;
  return array.dtype == DType::kU8 && !array.opaque && ElementBytes(dtype) == 1 &&
         dtype != DType::kI8 && dtype != DType::kBool;
}

// `source` is what the tensor is known from, such as "the spec".
absl::Status CheckAgainst(const Array& array, const Tensor& tensor, const char* source) {
  if (!MayHold(array, tensor.dtype)) {
    return absl::InvalidArgumentError(absl::StrFormat("array '%s' has dtype %s, but %s has %s",
                                                      array.name, ToString(array.dtype), source,
                                                      ToString(tensor.dtype)));
  }
  if (array.kind == Array::Kind::kStated && array.global_shape != tensor.shape) {
    return absl::InvalidArgumentError(
        absl::StrFormat("array '%s' states the global shape %s, but %s has %s", array.name,
                        ToString(array.global_shape), source, ToString(tensor.shape)));
  }
  return absl::OkStatus();
}

Shard ShardOf(const std::string& name, DType dtype, const LocalArray& array, int tensor) {
  Shard shard{name, dtype, array.Shape()};
  array.AppendPieces(tensor, {0, Volume(shard.shape)}, 0, shard.pieces);
  return shard;
}

Shard WholeShard(const std::string& name, const Tensor& tensor, int index) {
  return ShardOf(name, tensor.dtype, LocalArray(tensor.shape, false), index);
}

Shard StatedShard(const Array& array, int tensor) {
  Shard shard{array.name, array.dtype, array.shape};
  const Dims strides = RowMajorStrides(array.shape);
  for (const Array::PlacedBox& box : array.boxes) {
    if (Volume(box.shape) == 0) continue;
    int64_t offset = 0;
    for (size_t dim = 0; dim < strides.size(); ++dim)
      offset += box.local_offset[dim] * strides[dim];
    shard.pieces.push_back({{tensor, BoxAt(box.global_offset, box.shape)}, offset, strides});
  }
  return shard;
}

// Adds the pieces that the rank's array has of a tensor with this layout, and of its padding.
using AddPieces =
    absl::FunctionRef<absl::Status(const Tensor&, const Layout&, std::vector<Piece>&)>;

absl::StatusOr<Shard> FlatShard(Layouts& layouts, int buffer, int rank, AddPieces add) {
  PTC_ASSIGN_OR_RETURN(const FlatLayout* flat, layouts.Flat(buffer));
  const SpecData& spec = layouts.spec();
  const std::vector<int>& members = spec.flat[buffer].members;
  Shard shard{spec.flat[buffer].name, spec.tensors[members[0]].dtype, {flat->Length(rank)}};
  for (const int member : members) {
    PTC_ASSIGN_OR_RETURN(const Layout layout, layouts.Of(spec.tensors[member]));
    if (layout.Holds(rank)) PTC_RETURN_IF_ERROR(add(spec.tensors[member], layout, shard.pieces));
  }
  return shard;
}

absl::StatusOr<int> FindMember(const Manifest& manifest, const Tensor& member) {
  const std::optional<int> index = manifest.Find(member.name);
  if (!index) {
    return absl::NotFoundError(
        absl::StrFormat("the snapshot has no tensor '%s', which a flat buffer needs", member.name));
  }
  const Tensor& saved = manifest.tensors()[*index];
  if (saved != member) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is %s %s in the snapshot, but %s %s in the spec", member.name, ToString(saved.dtype),
        ToString(saved.shape), ToString(member.dtype), ToString(member.shape)));
  }
  return *index;
}

// The array that `layout` gives the rank of the manifest's tensor, outside any flat buffer.
Shard ShardToLoad(const std::string& name, const Manifest& manifest, int tensor, Layout layout,
                  int rank) {
  const Tensor& saved = manifest.tensors()[tensor];
  layout.flat = nullptr;
  Shard shard = ShardOf(name, saved.dtype, layout.ArrayOf(rank), tensor);
  AppendSavedPadding(manifest.tensors(), saved, layout, rank, shard.pieces);
  return shard;
}

absl::StatusOr<Shard> FlatShardToLoad(Layouts& layouts, int buffer, int rank,
                                      const Manifest& manifest) {
  const auto add = [&](const Tensor& member, const Layout& layout,
                       std::vector<Piece>& pieces) -> absl::Status {
    PTC_ASSIGN_OR_RETURN(const int index, FindMember(manifest, member));
    layout.AppendPieces(rank, index, pieces);
    AppendSavedPadding(manifest.tensors(), member, layout, rank, pieces);
    return absl::OkStatus();
  };
  return FlatShard(layouts, buffer, rank, add);
}

absl::StatusOr<Layouts> LayoutsFor(const Spec& spec, const Mesh& mesh, std::optional<int> rank) {
  if (rank && (*rank < 0 || *rank >= mesh.size())) {
    return absl::InvalidArgumentError(absl::StrFormat("mesh %s has ranks 0 to %d, and no rank %d",
                                                      mesh.ToString(), mesh.size() - 1, *rank));
  }
  return Layouts::Create(spec, mesh);
}

// Passes `shard` on if the array has its shape. `tensor` is null for a flat buffer.
absl::StatusOr<Shard> CheckFits(const Array& array, Shard shard, const Tensor* tensor,
                                const Mesh& mesh, std::optional<int> rank) {
  if (array.shape == shard.shape) return shard;
  std::string expected = absl::StrCat("expected ", ToString(shard.shape));
  if (tensor == nullptr || tensor->shape != shard.shape) {
    absl::StrAppendFormat(&expected, ", the share of rank %d of %s in %s", rank.value_or(0),
                          mesh.ToString(), tensor ? ToString(tensor->shape) : "the flat buffer");
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("array '%s' has shape %s; %s", array.name, ToString(array.shape), expected));
}

absl::StatusOr<Shard> CheckFlatFits(const Array& array, Shard shard, const Mesh& mesh, int rank) {
  PTC_RETURN_IF_ERROR(CheckAgainst(array, {shard.name, shard.dtype}, "the spec"));
  return CheckFits(array, std::move(shard), nullptr, mesh, rank);
}

std::optional<int> FlatBufferOf(const SpecData& spec, const Array& array) {
  const auto found = spec.flat_index.find(array.name);
  if (found == spec.flat_index.end() || array.kind != Array::Kind::kBare || array.opaque) {
    return std::nullopt;
  }
  return found->second;
}

class Saver {
 public:
  Saver(Layouts& layouts, int rank, const Manifest* previous)
      : layouts_(layouts), spec_(layouts.spec()), rank_(rank), previous_(previous) {}

  absl::StatusOr<Part> Run(absl::Span<const Array> arrays) {
    part_.shards.reserve(arrays.size());
    part_.tensors.reserve(arrays.size());
    indices_.reserve(arrays.size());
    for (const Array& array : arrays) {
      PTC_ASSIGN_OR_RETURN(Shard shard, LayOut(array));
      part_.shards.push_back(std::move(shard));
    }
    return std::move(part_);
  }

 private:
  absl::StatusOr<Shard> LayOut(const Array& array) {
    if (const std::optional<int> buffer = FlatBufferOf(spec_, array)) {
      PTC_ASSIGN_OR_RETURN(Shard shard, FlatShard(layouts_, *buffer, rank_,
                                                  std::bind_front(&Saver::AddMember, this)));
      return CheckFlatFits(array, std::move(shard), layouts_.mesh(), rank_);
    }
    PTC_ASSIGN_OR_RETURN(const Tensor tensor, TensorOf(array));
    const bool stated = array.kind == Array::Kind::kStated;
    PTC_ASSIGN_OR_RETURN(const int index, Add(tensor, stated));
    if (stated) return StatedShard(array, index);
    if (tensor.opaque || tensor.owner_rank) return WholeShard(array.name, tensor, index);

    PTC_ASSIGN_OR_RETURN(const Layout layout, layouts_.Of(tensor));
    if (layout.flat != nullptr) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "array '%s' is part of the spec's flat buffer '%s'; save that buffer instead", array.name,
          spec_.flat[spec_.memberships.at(tensor.name).buffer].name));
    }
    if (!layout.Holds(rank_)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "array '%s' is not on rank %d of %s: the spec puts it on another stage or expert rank",
          array.name, rank_, layouts_.mesh().ToString()));
    }
    Shard shard = ShardOf(array.name, tensor.dtype, layout.ArrayOf(rank_), index);
    PTC_RETURN_IF_ERROR(AddPadding(tensor, layout, shard.pieces));
    return CheckFits(array, std::move(shard), &tensor, layouts_.mesh(), rank_);
  }

  absl::Status AddMember(const Tensor& member, const Layout& layout, std::vector<Piece>& pieces) {
    PTC_ASSIGN_OR_RETURN(const int index, Add(member, false));
    layout.AppendPieces(rank_, index, pieces);
    return AddPadding(member, layout, pieces);
  }

  absl::Status AddPadding(const Tensor& tensor, const Layout& layout, std::vector<Piece>& pieces) {
    for (const Box& box : PaddingToSave(layout, rank_, layouts_.mesh().size())) {
      const std::optional<Tensor> padding = PaddingTensor(tensor, box);
      if (!padding) continue;
      PTC_ASSIGN_OR_RETURN(const int index, Add(*padding, false));
      layout.OfPadding(box).AppendPieces(rank_, index, pieces);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> TensorOf(const Array& array) const {
    Tensor tensor{array.name, array.dtype, array.shape, std::nullopt, array.opaque};
    // A load returns a per-rank value as a bare array, which may be saved again as it is.
    const bool was_per_rank = previous_ != nullptr && previous_->IsPerRank(array.name);
    if (array.kind == Array::Kind::kPerRank || (array.kind == Array::Kind::kBare && was_per_rank)) {
      tensor.owner_rank = rank_;
    }
    if (array.opaque) return tensor;
    const bool bare = array.kind == Array::Kind::kBare && !tensor.owner_rank;
    if (bare) tensor.name = spec_.Untie(array.name);
    if (const Tensor* listed = spec_.FindTensor(tensor.name); listed && !tensor.owner_rank) {
      PTC_RETURN_IF_ERROR(CheckAgainst(array, *listed, "the spec"));
      return *listed;
    }
    if (array.kind == Array::Kind::kStated) {
      tensor.shape = array.global_shape;
      return tensor;
    }

    const std::optional<int> index = previous_ ? previous_->Find(tensor.Key()) : std::nullopt;
    const Tensor* saved = index ? &previous_->tensors()[*index] : nullptr;
    if (saved != nullptr && MayHold(array, saved->dtype)) tensor.dtype = saved->dtype;
    if (!bare) return tensor;
    if (std::optional<Dims> shape = layouts_.GlobalShape(tensor.name, array.shape)) {
      tensor.shape = *std::move(shape);
    } else if (saved != nullptr) {
      tensor.shape = saved->shape;
    } else {
      return absl::InvalidArgumentError(absl::StrFormat(
          "array '%s' of shape %s is split by a rule, but its global shape is unknown; list it in "
          "the spec's tensors, or state its boxes",
          array.name, ToString(array.shape)));
    }
    return tensor;
  }

  // Tied arrays and flat buffers may name a tensor again.
  absl::StatusOr<int> Add(const Tensor& tensor, bool stated) {
    const auto [entry, is_new] = indices_.try_emplace(tensor.name, part_.tensors.size());
    if (is_new) {
      part_.tensors.push_back(tensor);
      part_.stated.push_back(stated);
    } else if (const Tensor& first = part_.tensors[entry->second]; first != tensor) {
      return absl::InvalidArgumentError(
          absl::StrFormat("two arrays stand for '%s', but one is %s %s and the other %s %s",
                          tensor.name, ToString(first.dtype), ToString(first.shape),
                          ToString(tensor.dtype), ToString(tensor.shape)));
    }
    return entry->second;
  }

  Layouts& layouts_;
  const SpecData& spec_;
  int rank_;
  const Manifest* previous_;
  Part part_;
  absl::flat_hash_map<std::string, int> indices_;
};

absl::StatusOr<std::optional<Shard>> LayOutOneLoad(const Array& array, Layouts& layouts,
                                                   std::optional<int> rank,
                                                   const Manifest& manifest) {
  if (const std::optional<int> buffer = FlatBufferOf(layouts.spec(), array); buffer && rank) {
    PTC_ASSIGN_OR_RETURN(Shard shard, FlatShardToLoad(layouts, *buffer, *rank, manifest));
    return CheckFlatFits(array, std::move(shard), layouts.mesh(), *rank);
  }
  std::optional<int> index = manifest.Find(array.name);
  if (!index && manifest.IsPerRank(array.name)) {
    if (rank) index = manifest.Find(Tensor{.name = array.name, .owner_rank = rank}.Key());
    if (!index) return std::nullopt;
  }
  if (!index) index = manifest.Find(layouts.spec().Untie(array.name));
  if (!index) {
    return absl::NotFoundError(absl::StrFormat("the snapshot has no tensor '%s'", array.name));
  }
  const Tensor& tensor = manifest.tensors()[*index];
  PTC_RETURN_IF_ERROR(CheckAgainst(array, tensor, "the snapshot"));
  if (array.kind == Array::Kind::kStated) return StatedShard(array, *index);
  if (!rank || array.kind == Array::Kind::kPerRank || tensor.opaque) {
    return CheckFits(array, WholeShard(array.name, tensor, *index), &tensor, layouts.mesh(), rank);
  }
  PTC_ASSIGN_OR_RETURN(const Layout layout, layouts.Of(tensor));
  return CheckFits(array, ShardToLoad(array.name, manifest, *index, layout, *rank), &tensor,
                   layouts.mesh(), rank);
}

}  // namespace

absl::StatusOr<Part> LayOutSave(const Spec& spec, const Mesh& mesh, int rank,
                                absl::Span<const Array> arrays, const Manifest* previous) {
  PTC_RETURN_IF_ERROR(CheckArrays(arrays));
  PTC_ASSIGN_OR_RETURN(Layouts layouts, LayoutsFor(spec, mesh, rank));
  return Saver(layouts, rank, previous).Run(arrays);
}

absl::StatusOr<std::vector<std::optional<Shard>>> LayOutLoad(const Spec& spec, const Mesh& mesh,
                                                             std::optional<int> rank,
                                                             absl::Span<const Array> arrays,
                                                             const Manifest& manifest) {
  PTC_RETURN_IF_ERROR(CheckArrays(arrays));
  PTC_ASSIGN_OR_RETURN(Layouts layouts, LayoutsFor(spec, mesh, rank));
  std::vector<std::optional<Shard>> shards;
  shards.reserve(arrays.size());
  for (const Array& array : arrays) {
    PTC_ASSIGN_OR_RETURN(shards.emplace_back(), LayOutOneLoad(array, layouts, rank, manifest));
  }
  return shards;
}

absl::StatusOr<std::vector<Shard>> LayOutAll(const Spec& spec, const Mesh& mesh,
                                             std::optional<int> rank, const Manifest& manifest) {
  PTC_ASSIGN_OR_RETURN(Layouts layouts, LayoutsFor(spec, mesh, rank));
  std::vector<Shard> shards;
  std::vector<bool> buffer_done(spec.data().flat.size());
  for (int index = 0; index < manifest.tensors().size(); ++index) {
    const Tensor& tensor = manifest.tensors()[index];
    if (!rank) {
      if (!tensor.owner_rank) shards.push_back(WholeShard(tensor.name, tensor, index));
      continue;
    }
    const LearnedLayout learned{.everywhere = tensor.opaque && manifest.learned(index).everywhere};
    PTC_ASSIGN_OR_RETURN(const Layout layout, layouts.Of(tensor, learned));
    if (!layout.Holds(*rank)) continue;
    if (layout.flat == nullptr) {
      shards.push_back(ShardToLoad(tensor.name, manifest, index, layout, *rank));
    } else if (const int buffer = spec.data().memberships.at(tensor.name).buffer;
               !buffer_done[buffer]) {
      buffer_done[buffer] = true;
      PTC_ASSIGN_OR_RETURN(shards.emplace_back(),
                           FlatShardToLoad(layouts, buffer, *rank, manifest));
    }
  }
  return shards;
}

}  // namespace ptc
