#include "tests/ptc/fake_job.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "ptc/status.h"

namespace ptc {
namespace {

View ViewOf(const Piece& piece, int element_bytes) {
  View view{piece.region.box, piece.offset * element_bytes, piece.strides};
  for (int64_t& stride : view.strides_bytes) stride *= element_bytes;
  return view;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Values& values) {
  return out << ToString(values.shape) << " {" << absl::StrJoin(values.elements, " ") << "}";
}

SavedArray Bare(const std::string& name, std::vector<uint64_t> elements, DType dtype) {
  return {{name, dtype, {static_cast<int64_t>(elements.size())}}, std::move(elements)};
}

std::string OneDeviceEach(int nodes, int first_node) {
  std::vector<Device> devices;
  devices.reserve(nodes);
  for (int node = 0; node < nodes; ++node)
    devices.push_back({absl::StrCat("n", first_node + node)});
  return ToString(devices);
}

absl::StatusOr<FakeJob> FakeJob::Create(const std::string& spec, const std::string& mesh,
                                        const std::string& devices) {
  FakeJob job;
  PTC_RETURN_IF_ERROR(job.ChangeSpec(spec));
  PTC_ASSIGN_OR_RETURN(job.mesh_, ParseMesh(job.spec_, mesh));
  PTC_ASSIGN_OR_RETURN(job.ranks_, ParseDevices(devices));
  PTC_RETURN_IF_ERROR(CheckDevicesFit(job.mesh_, job.ranks_));
  return job;
}

absl::Status FakeJob::ChangeSpec(const std::string& spec) {
  PTC_ASSIGN_OR_RETURN(spec_, ParseSpec(spec));
  return absl::OkStatus();
}

absl::Status FakeJob::Save(const std::function<std::vector<SavedArray>(int)>& arrays_of) {
  const Manifest* previous = manifest_ ? &*manifest_ : nullptr;
  std::vector<std::vector<SavedArray>> saved(mesh_.size());
  std::vector<Part> parts(mesh_.size());
  std::vector<const Part*> pointers;
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    saved[rank] = arrays_of(rank);
    std::vector<Array> arrays;
    for (const SavedArray& array : saved[rank]) arrays.push_back(array.array);
    PTC_ASSIGN_OR_RETURN(parts[rank], LayOutSave(spec_, mesh_, rank, arrays, previous));
    pointers.push_back(&parts[rank]);
  }
  PTC_ASSIGN_OR_RETURN(const Manifest built, Manifest::Build(spec_, mesh_, pointers, previous));
  PTC_ASSIGN_OR_RETURN(manifest_, Manifest::Parse(built.Serialize()));
  nodes_.clear();
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    for (size_t index = 0; index < saved[rank].size(); ++index) {
      const Shard& shard = parts[rank].shards[index];
      const int width = ElementBytes(shard.dtype);
      const auto bytes = std::make_shared<Bytes>(shard.SizeBytes());
      for (int64_t element = 0; element < Volume(shard.shape); ++element) {
        std::memcpy(&(*bytes)[element * width], &saved[rank][index].elements.at(element), width);
      }
      for (const Piece& piece : shard.pieces) {
        const int tensor = *manifest_->Find(parts[rank].tensors[piece.region.tensor].Key());
        nodes_[ranks_[rank].node].push_back({tensor, ViewOf(piece, width), bytes});
      }
    }
  }
  return absl::OkStatus();
}

absl::Status FakeJob::SaveAgain() {
  std::vector<std::vector<SavedArray>> arrays(mesh_.size());
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    PTC_ASSIGN_OR_RETURN(const std::vector<Shard> shards,
                         LayOutAll(spec_, mesh_, rank, *manifest_));
    for (const Shard& shard : shards) {
      PTC_ASSIGN_OR_RETURN(Values values, Fill(rank, shard));
      arrays[rank].push_back({{shard.name, shard.dtype, shard.shape}, std::move(values.elements)});
    }
  }
  return Save([&](int rank) { return arrays[rank]; });
}

int64_t FakeJob::Read(const std::vector<Stored>& node, int tensor, const View& target,
                      Bytes& bytes) const {
  const int width = ElementBytes(manifest_->tensors()[tensor].dtype);
  std::vector<Box> found;
  for (const Stored& stored : node) {
    if (stored.tensor != tensor) continue;
    if (const std::optional<Box> box = Intersect(stored.view.box, target.box)) {
      RunCopy(MakeCopy(stored.view, target, *box, width), stored.bytes->data(), bytes.data());
      found.push_back(*box);
    }
  }
  int64_t missing = 0;
  for (const Box& box : Subtract(target.box, found)) missing += Volume(box);
  return missing;
}

absl::Status FakeJob::Run(const Plan& plan) {
  std::vector<NodeTraffic> counted(plan.nodes.size());
  int64_t total_bytes = 0;
  // By bundle and receiver.
  std::map<int, std::map<int, std::vector<std::pair<int, Box>>>> bundles;
  for (const auto& [source, receiver, region, relayed, bundle] : plan.transfers) {
    const int width = ElementBytes(manifest_->tensors()[region.tensor].dtype);
    const View view = PackedView(region.box, width);
    const int64_t volume = Volume(region.box);
    const auto bytes = std::make_shared<Bytes>(volume * width);
    std::vector<Stored>& target = nodes_[plan.nodes[receiver].name];
    if (volume == 0 || Read(target, region.tensor, view, *bytes) != volume) {
      return absl::InternalError("a transfer is empty, or brings bytes that are there already");
    }
    std::vector<Stored> allowed = nodes_[plan.nodes[source].name];
    std::erase_if(allowed, [&, relayed = relayed](const Stored& stored) {
      return stored.received != relayed || (relayed && stored.view.box != view.box);
    });
    if (Read(allowed, region.tensor, view, *bytes) > 0) {
      return absl::InternalError("a transfer's source lacks its region");
    }
    if (relayed && bundle == 0) return absl::InternalError("a relayed region is in no bundle");
    if (bundle != 0) bundles[bundle][receiver].emplace_back(region.tensor, region.box);
    target.push_back({region.tensor, view, bytes, true});
    counted[source].send_bytes += volume * width;
    counted[receiver].receive_bytes += volume * width;
    total_bytes += volume * width;
  }
  for (const auto& [bundle, hops] : bundles) {
    for (const auto& [receiver, regions] : hops) {
      if (regions != hops.begin()->second) return absl::InternalError("a bundle's hops differ");
    }
  }
  for (size_t node = 0; node < counted.size(); ++node) {
    if (counted[node].send_bytes != plan.nodes[node].send_bytes ||
        counted[node].receive_bytes != plan.nodes[node].receive_bytes) {
      return absl::InternalError("a node's counts are not those of its transfers");
    }
  }
  if (total_bytes == plan.network_bytes) return absl::OkStatus();
  return absl::InternalError("network_bytes is not the sum of the transfers");
}

absl::StatusOr<Plan> FakeJob::Rescale(const std::string& mesh, const std::string& devices,
                                      Placement placement) {
  Target target{Mesh(), {}, placement};
  PTC_ASSIGN_OR_RETURN(target.mesh, ParseMesh(spec_, mesh));
  PTC_ASSIGN_OR_RETURN(target.devices, ParseDevices(devices));
  std::vector<Holdings> holdings;
  for (auto& [name, node] : nodes_) {
    holdings.push_back({name});
    for (Stored& stored : node) {
      stored.received = false;
      holdings.back().regions.push_back({stored.tensor, stored.view.box});
    }
  }
  PTC_ASSIGN_OR_RETURN(Plan plan, PlanRescale(spec_, *manifest_, holdings, target));
  PTC_RETURN_IF_ERROR(Run(plan));
  mesh_ = target.mesh;
  ranks_ = plan.ranks;
  const std::vector<std::string> kept = NodesOf(ranks_);
  std::erase_if(nodes_, [&](const auto& node) {
    return std::find(kept.begin(), kept.end(), node.first) == kept.end();
  });
  for (int index = 0; index < manifest_->tensors().size(); ++index) {
    const Tensor& tensor = manifest_->tensors()[index];
    const Piece whole{{index, WholeBox(tensor.shape)}, 0, RowMajorStrides(tensor.shape)};
    PTC_RETURN_IF_ERROR(
        Fill(std::nullopt, {tensor.name, tensor.dtype, tensor.shape, {whole}}).status());
  }
  return plan;
}

absl::StatusOr<Values> FakeJob::Fill(std::optional<int> rank, const Shard& shard) const {
  std::vector<Stored> readable;
  for (const auto& [name, node] : nodes_) {
    if (!rank || name == ranks_[*rank].node)
      readable.insert(readable.end(), node.begin(), node.end());
  }
  const int width = ElementBytes(shard.dtype);
  Bytes bytes(shard.SizeBytes());
  for (const Piece& piece : shard.pieces) {
    if (Read(readable, piece.region.tensor, ViewOf(piece, width), bytes) > 0) {
      return absl::NotFoundError(absl::StrCat("part of '", shard.name, "' is not on the node"));
    }
  }
  Values values{shard.shape, std::vector<uint64_t>(Volume(shard.shape))};
  for (size_t index = 0; index < values.elements.size(); ++index) {
    std::memcpy(&values.elements[index], &bytes[index * width], width);
  }
  return values;
}

absl::StatusOr<State> FakeJob::Load(std::optional<int> rank) const {
  PTC_ASSIGN_OR_RETURN(const std::vector<Shard> shards, LayOutAll(spec_, mesh_, rank, *manifest_));
  State state;
  for (const Shard& shard : shards) {
    PTC_ASSIGN_OR_RETURN(state[shard.name], Fill(rank, shard));
  }
  return state;
}

absl::StatusOr<std::optional<Values>> FakeJob::Load(std::optional<int> rank,
                                                    const Array& array) const {
  PTC_ASSIGN_OR_RETURN(const auto shards, LayOutLoad(spec_, mesh_, rank, {array}, *manifest_));
  if (!shards[0]) return std::nullopt;
  return Fill(rank, *shards[0]);
}

}  // namespace ptc
