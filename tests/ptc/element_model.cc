#include "tests/ptc/element_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ptc::model {
namespace {

// Indices along one dimension. Padded rows continue the count; -1 is any other padding.
using Indices = std::vector<int>;

// A padded element has the number of the element in row 0, plus a multiple of this.
constexpr uint64_t kPaddedRow = uint64_t{1} << 32;
constexpr int kMaxDims = 16;

struct Position {
  int coordinate = 0;
  int size = 1;
};

class Rank {
 public:
  Rank(const Spec& spec, const Sizes& mesh, int rank) {
    for (size_t index = spec.axis_order.size(); index-- > 0;) {
      const std::string& axis = spec.axis_order[index];
      const int size = mesh.contains(axis) ? mesh.at(axis) : 1;
      positions_[axis] = {rank % size, size};
      rank /= size;
    }
    std::vector<std::string> in_stage = spec.axis_order;
    std::erase(in_stage, "pp");
    const auto [index, count] = On(in_stage);
    const int etp = positions_["cp"].size;
    const int eep = positions_["ep"].size;
    positions_["etp"] = {index % etp, etp};
    positions_["eep"] = {index / etp % eep, eep};
    positions_["edp"] = {index / etp / eep, count / etp / eep};
  }

  Position On(const std::vector<std::string>& axes) const {
    Position joint;
    for (const std::string& axis : axes) {
      const Position& own = positions_.at(axis);
      joint = {joint.coordinate * own.size + own.coordinate, joint.size * own.size};
    }
    return joint;
  }

 private:
  std::map<std::string, Position> positions_;
};

bool IsDealtTo(int number, int count, Position position, int chunks) {
  std::vector<int> lengths(position.size * chunks);
  for (int dealt = 0; dealt < count; ++dealt) ++lengths[dealt % lengths.size()];
  std::vector<int> owners;
  for (int run = 0; run < lengths.size(); ++run) {
    owners.insert(owners.end(), lengths[run], run % position.size);
  }
  return owners[number] == position.coordinate;
}

bool Holds(const Spec& spec, const Tensor& tensor, const Rank& rank) {
  const Position stage = rank.On({"pp"});
  const auto is_stage = [&](int listed) {
    return (listed < 0 ? stage.size - 1 : std::min(listed, stage.size - 1)) == stage.coordinate;
  };
  if (!tensor.stages.empty()) {
    if (std::none_of(tensor.stages.begin(), tensor.stages.end(), is_stage)) return false;
  } else if (tensor.layer && !IsDealtTo(*tensor.layer, spec.layers, stage, spec.chunks)) {
    return false;
  }
  return !tensor.expert ||
         IsDealtTo(*tensor.expert, spec.experts, rank.On({spec.expert_grid ? "eep" : "ep"}), 1);
}

Indices Cut(Indices indices, const Split& split, Position position, bool keeps_padding) {
  while (split.pad > 0 && indices.size() % (split.pad * position.size) != 0) {
    indices.push_back(keeps_padding ? static_cast<int>(indices.size()) : -1);
  }
  std::vector<Indices> sections;
  auto next = indices.begin();
  for (const int size : split.sections) {
    sections.emplace_back(next, next + size);
    next += size;
  }
  if (split.groups > 0) {
    indices.clear();
    for (size_t group = 0; group < split.groups; ++group) {
      for (const Indices& section : sections) {
        for (size_t place = 0; place < section.size(); ++place) {
          if (place * split.groups / section.size() == group) indices.push_back(section[place]);
        }
      }
    }
  }
  if (sections.empty() || split.groups > 0) sections = {indices};
  Indices kept;
  for (const Indices& section : sections) {
    const int units = section.size() / split.unit;
    int chunk = 1;
    while (chunk * position.size < units) ++chunk;
    for (int place = 0; place < section.size(); ++place) {
      const int unit = place / split.unit;
      if (split.replicate && units < position.size
              ? unit == position.coordinate * units / position.size
              : unit / chunk == position.coordinate) {
        kept.push_back(section[place]);
      }
    }
  }
  return kept;
}

Values ArrayOf(const Tensor& tensor, const Rank& rank) {
  std::vector<Indices> indices;
  for (const int64_t size : tensor.shape) {
    Indices& all = indices.emplace_back(size);
    std::iota(all.begin(), all.end(), 0);
  }
  std::set<int> cut_dims;
  bool padded = false;
  for (const Split& split : tensor.splits) {
    if (indices.empty()) break;
    const bool keeps_padding = cut_dims.insert(split.dim).second && split.pad > 0 && !padded;
    padded |= keeps_padding;
    indices[split.dim] = Cut(indices[split.dim], split, rank.On(split.axes), keeps_padding);
  }
  std::vector<int> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  if (tensor.transpose && order.size() >= 2) std::reverse(order.end() - 2, order.end());
  Values array{{}, {tensor.first_number}};
  for (const int dim : order) {
    int64_t stride = 1;
    for (size_t inner = dim + 1; inner < order.size(); ++inner) stride *= tensor.shape[inner];
    array.shape.push_back(indices[dim].size());
    for (const uint64_t number : std::exchange(array.elements, {})) {
      for (const int index : indices[dim]) {
        const uint64_t step =
            index < tensor.shape[dim] ? index * stride : (index * kMaxDims + dim) * kPaddedRow;
        array.elements.push_back(number == 0 || index < 0 ? 0 : number + step);
      }
    }
  }
  return array;
}

Values BufferOf(const Spec& spec, std::vector<const Tensor*> members, const Rank& rank) {
  const auto [coordinate, size] = rank.On(spec.buffer_axes);
  const bool megatron = spec.style == "megatron";
  const auto [stage, stages] = rank.On({"pp"});
  if (megatron && stages > 1 && stage == stages - 1) {
    for (const Tensor* member : std::vector(members)) {
      if (!member->shared_embedding) continue;
      std::erase(members, member);
      members.push_back(member);
    }
  }
  if (megatron) std::reverse(members.begin(), members.end());
  if (spec.round_robin) {
    std::vector<std::vector<const Tensor*>> hands(size);
    for (size_t index = 0; index < members.size(); ++index) {
      hands[index % size].push_back(members[index]);
    }
    members.clear();
    for (const auto& hand : hands) members.insert(members.end(), hand.begin(), hand.end());
  }
  const int multiple = megatron ? spec.bucket_multiple : spec.style == "zero1" ? 2 * size : 1;
  std::vector<uint64_t> whole;
  std::vector<uint64_t> own;
  size_t bucket_begin = 0;
  const auto close_bucket = [&, coordinate = coordinate, size = size] {
    while (whole.size() % multiple != 0 || whole.size() % size != 0) whole.push_back(0);
    const size_t part = (whole.size() - bucket_begin) / size;
    const auto begin = whole.begin() + bucket_begin + coordinate * part;
    own.insert(own.end(), begin, begin + part);
    bucket_begin = whole.size();
  };
  for (const Tensor* member : members) {
    const bool alone =
        spec.style == "zero3" || (megatron && stages > 1 && member->shared_embedding);
    if (alone) close_bucket();
    while (megatron && whole.size() % 64 != 0) whole.push_back(0);
    for (const uint64_t number : ArrayOf(*member, rank).elements) whole.push_back(number);
    if (alone || (megatron && stage == 0 && whole.size() - bucket_begin >= spec.bucket_size)) {
      close_bucket();
    }
  }
  close_bucket();
  return {{static_cast<int64_t>(own.size())}, own};
}

std::string Quoted(const std::vector<std::string>& words) {
  return absl::StrCat("[\"", absl::StrJoin(words, "\", \""), "\"]");
}

std::string RuleOf(const Tensor& tensor) {
  std::vector<std::string> splits;
  for (const Split& split : tensor.splits) {
    std::string& text = splits.emplace_back(absl::StrFormat(
        R"({"axis": %s, "dim": %d, "unit": %d, "replicate": %s)", Quoted(split.axes), split.dim,
        split.unit, split.replicate ? "true" : "false"));
    if (!split.sections.empty()) {
      absl::StrAppend(&text, R"(, "sections": [)", absl::StrJoin(split.sections, ", "), "]");
    }
    if (split.groups > 0) absl::StrAppend(&text, R"(, "groups": )", split.groups);
    if (split.pad > 0) absl::StrAppend(&text, R"(, "pad": )", split.pad);
    text += "}";
  }
  return absl::StrFormat(
      R"({"match": "^%s$", "stages": %s, "transpose": %s, "split": [%s]})", tensor.name,
      tensor.stages.empty() ? "null" : "[" + absl::StrJoin(tensor.stages, ", ") + "]",
      tensor.transpose ? "true" : "false", absl::StrJoin(splits, ", "));
}

}  // namespace

std::string Spec::ToJson() const {
  std::vector<std::string> rules;
  std::vector<std::string> listed;
  std::vector<std::string> members;
  std::vector<std::string> alone;
  for (const Tensor& tensor : tensors) {
    rules.push_back(RuleOf(tensor));
    listed.push_back(absl::StrFormat(R"({"name": "%s", "dtype": "%s", "shape": %s})", tensor.name,
                                     ptc::ToString(tensor.dtype), ptc::ToString(tensor.shape)));
    if (tensor.in_buffer) members.push_back(tensor.name);
    if (tensor.shared_embedding) alone.push_back(tensor.name);
  }
  std::string flat;
  if (!members.empty()) {
    flat = absl::StrFormat(R"({"name": "flat", "match": "^(%s)$", "axis": %s, "style": "%s")",
                           absl::StrJoin(members, "|"), Quoted(buffer_axes), style);
    if (round_robin) flat += R"(, "round_robin": true)";
    if (style == "megatron") {
      absl::StrAppendFormat(
          &flat, R"(, "bucket_size": %d, "bucket_multiple": %d, "shared_embedding": "^(%s)$")",
          bucket_size, bucket_multiple, absl::StrJoin(alone, "|"));
    }
    flat += "}";
  }
  return absl::StrFormat(
      R"json({"axis_order": %s,
"expert_grid": [{"axis": "edp"}, {"axis": "eep", "size": "ep"}, {"axis": "etp", "size": "cp"}],
"layers": {"pattern": "_l(\\d+)", "count": %d, "virtual": %d},
"experts": {"pattern": "_e(\\d+)", "count": %d, "axis": "%s"},
"rules": [%s],
"flat": [%s],
"tensors": [%s]})json",
      Quoted(axis_order), layers, chunks, experts, expert_grid ? "eep" : "ep",
      absl::StrJoin(rules, ",\n"), flat, absl::StrJoin(listed, ",\n"));
}

State Spec::NumbersOf(const Sizes& mesh, int rank) const {
  const Rank own(*this, mesh, rank);
  State state;
  std::vector<const Tensor*> members;
  for (const Tensor& tensor : tensors) {
    if (!Holds(*this, tensor, own)) continue;
    if (tensor.in_buffer) {
      members.push_back(&tensor);
    } else {
      state[tensor.name] = ArrayOf(tensor, own);
    }
  }
  if (!members.empty()) state["flat"] = BufferOf(*this, members, own);
  return state;
}

const Tensor& Spec::TensorOf(uint64_t number) const {
  return *std::find_if(tensors.rbegin(), tensors.rend(), [&](const Tensor& tensor) {
    return tensor.first_number <= number % kPaddedRow;
  });
}

DType Spec::DTypeOf(const std::string& array) const {
  return std::find_if(tensors.begin(), tensors.end(),
                      [&](const Tensor& tensor) {
                        return array == "flat" ? tensor.in_buffer : tensor.name == array;
                      })
      ->dtype;
}

std::string ToString(const Sizes& mesh) {
  return absl::StrJoin(mesh, ",", absl::PairFormatter("="));
}

int CountRanks(const Sizes& mesh) {
  int ranks = 1;
  for (const auto& [axis, size] : mesh) ranks *= size;
  return ranks;
}

int64_t Change::BytesOf(const Numbers& numbers) const {
  int64_t bytes = 0;
  for (const uint64_t number : numbers) bytes += ElementBytes(spec->TensorOf(number).dtype);
  return bytes;
}

std::map<std::string, int64_t> Change::Missing(const std::vector<Device>& ranks) const {
  std::map<std::string, Numbers> lacked;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto own = held.find(ranks[rank].node);
    for (const uint64_t number : wanted[rank]) {
      if (ranks[rank].node.empty() || (own != held.end() && own->second.contains(number))) continue;
      lacked[ranks[rank].node].insert(number);
    }
  }
  std::map<std::string, int64_t> bytes;
  for (const auto& [node, numbers] : lacked) bytes[node] = BytesOf(numbers);
  return bytes;
}

int64_t Change::Cost(const std::vector<Device>& ranks) const {
  int64_t total = 0;
  for (const auto& [node, bytes] : Missing(ranks)) total += bytes;
  return total;
}

int64_t Change::LeastCost(const std::vector<Device>& devices) const {
  const std::vector<std::string> nodes = NodesOf(devices);
  std::vector<int> sizes;
  // By node and first rank.
  std::vector<std::vector<int64_t>> costs;
  for (const std::string& node : nodes) {
    sizes.push_back(std::count_if(devices.begin(), devices.end(),
                                  [&](const Device& device) { return device.node == node; }));
    costs.emplace_back();
    for (int first = 0; first + sizes.back() <= devices.size(); ++first) {
      std::vector<Device> ranks(first);
      ranks.insert(ranks.end(), sizes.back(), {node});
      costs.back().push_back(Cost(ranks));
    }
  }
  std::vector<int> order(nodes.size());
  std::iota(order.begin(), order.end(), 0);
  int64_t least = INT64_MAX;
  do {
    int64_t cost = 0;
    int first = 0;
    for (const int node : order) {
      cost += costs[node][first];
      first += sizes[node];
    }
    least = std::min(least, cost);
  } while (std::next_permutation(order.begin(), order.end()));
  return least;
}

}  // namespace ptc::model
