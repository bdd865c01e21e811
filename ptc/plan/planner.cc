#include "ptc/plan/planner.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "ptc/geometry/gaps.h"
#include "ptc/geometry/overlay.h"
#include "ptc/layout/layouts.h"
#include "ptc/layout/padding.h"
#include "ptc/plan/demand.h"
#include "ptc/plan/node_order.h"
#include "ptc/plan/routing.h"
#include "ptc/plan/spread.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// No count in a plan exceeds the state plus a full reload, so none overflows.
constexpr int64_t kMaxPlanBytes = int64_t{1} << 61;

absl::Status AddBytes(int64_t elements, int64_t element_bytes, int64_t& total) {
  int64_t bytes = 0;
  if (__builtin_mul_overflow(elements, element_bytes, &bytes) || bytes > kMaxPlanBytes - total) {
    return absl::InvalidArgumentError("the ranks' state adds up to more than 2 EiB");
  }
  total += bytes;
  return absl::OkStatus();
}

// What both planners share. They differ only in how they find the classes of tensors.
class Planner {
 public:
  Planner(absl::Span<const Tensor> tensors, const Target& target)
      : tensors_(tensors), target_(target) {}

  int Node(const std::string& name) {
    const auto [entry, is_new] = node_numbers_.try_emplace(name, plan_.nodes.size());
    if (is_new) plan_.nodes.push_back({name});
    return entry->second;
  }

  // By node, the ranks that are on its devices. Those of `absent` nodes are left out.
  std::vector<std::vector<int>> RanksByNode(absl::Span<const Device> devices,
                                            const absl::flat_hash_set<std::string>& absent = {}) {
    std::vector<std::vector<int>> ranks(plan_.nodes.size());
    for (int rank = 0; rank < devices.size(); ++rank) {
      if (absent.contains(devices[rank].node)) continue;
      const int node = Node(devices[rank].node);
      ranks.resize(plan_.nodes.size());
      ranks[node].push_back(rank);
    }
    return ranks;
  }

  // Returns the number of a new class.
  int AddClass(Spread held, Layout wanted) {
    classes_.push_back({.held = std::move(held), .wanted = std::move(wanted)});
    return classes_.size() - 1;
  }

  void AddTensor(int tensor, int class_number) {
    classes_[class_number].tensors.push_back(tensor);
    classes_[class_number].element_bytes += ElementBytes(tensors_[tensor].dtype);
  }

  absl::StatusOr<Plan> Finish(bool exact, bool list_transfers) && {
    plan_.exact = exact;
    PTC_RETURN_IF_ERROR(CheckNothingLost());
    PTC_ASSIGN_OR_RETURN(const std::vector<int64_t> rank_bytes, CountBytes());
    Place();
    for (size_t rank = 0; rank < plan_.ranks.size(); ++rank) {
      plan_.nodes[Node(plan_.ranks[rank].node)].shard_bytes += rank_bytes[rank];
    }
    Demand demand = FindDemand(tensors_, classes_, RanksByNode(plan_.ranks), exact);
    plan_.kept_bytes = demand.kept_bytes;
    if (!target_.slow_nodes.empty()) SpareSlowNodes(demand);

    const LinkSpeeds link_speeds = target_.link_speeds.value_or(LinkSpeeds());
    std::vector<double> speeds;
    for (const NodeTraffic& node : plan_.nodes) {
      const auto own = link_speeds.by_node.find(node.name);
      speeds.push_back(own == link_speeds.by_node.end() ? link_speeds.usual : own->second);
    }
    Routes routes = Route(tensors_, std::move(demand), speeds, list_transfers);
    plan_.links = std::move(routes.links);
    plan_.transfers = std::move(routes.transfers);
    for (const Link& link : plan_.links) {
      plan_.nodes[link.source].send_bytes += link.bytes;
      plan_.nodes[link.receiver].receive_bytes += link.bytes;
      plan_.network_bytes += link.bytes;
    }
    if (target_.link_speeds) {
      double seconds = 0;
      for (size_t node = 0; node < speeds.size(); ++node) {
        const int64_t bytes =
            std::max(plan_.nodes[node].send_bytes, plan_.nodes[node].receive_bytes);
        seconds = std::max(seconds, static_cast<double>(bytes) / speeds[node]);
      }
      plan_.predicted_seconds = seconds;
      plan_.lower_bound_seconds = routes.lower_bound_seconds;
    }
    return std::move(plan_);
  }

 private:
  absl::Status CheckNothingLost() const {
    Gaps gaps;
    for (const TensorClass& like : classes_) {
      std::vector<const Box*> boxes;
      for (const Share& share : like.held) {
        for (const Box& box : share.boxes) boxes.push_back(&box);
      }
      const std::vector<Box> lost = Uncovered(like.wanted.shape, boxes);
      for (const int tensor : like.tensors) gaps.Add(tensors_[tensor], lost);
    }
    if (gaps.empty()) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("no surviving copy of ", gaps.ToString()));
  }

  void SpareSlowNodes(Demand& demand) const {
    for (Flow& flow : demand.flows) {
      std::vector<int> holders = demand.sets[flow.holders];
      std::erase_if(holders,
                    [&](int node) { return target_.slow_nodes.contains(plan_.nodes[node].name); });
      if (!holders.empty()) flow.holders = demand.sets.Add(std::move(holders));
    }
  }

  // Returns the bytes of each new rank.
  absl::StatusOr<std::vector<int64_t>> CountBytes() {
    std::vector<int64_t> rank_bytes(target_.mesh.size());
    std::vector<Box> boxes;
    for (const TensorClass& like : classes_) {
      const Layout& layout = like.wanted;
      PTC_RETURN_IF_ERROR(AddBytes(Volume(layout.shape), like.element_bytes, plan_.state_bytes));
      if (!plan_.exact) continue;
      absl::flat_hash_map<int, int64_t> volumes;
      const int first = layout.owner_rank.value_or(0);
      const int end = std::min(target_.mesh.size(), layout.owner_rank ? first + 1 : kMaxRanks);
      for (int rank = first; rank < end; ++rank) {
        if (!layout.Holds(rank)) continue;
        const auto [entry, is_new] = volumes.try_emplace(layout.ShardNumber(rank));
        if (is_new) {
          boxes.clear();
          layout.AppendBoxes(rank, boxes);
          for (const Box& box : boxes) entry->second += Volume(box);
        }
        PTC_RETURN_IF_ERROR(AddBytes(entry->second, like.element_bytes, plan_.full_reload_bytes));
        rank_bytes[rank] += entry->second * like.element_bytes;
      }
    }
    return rank_bytes;
  }

  void Place() {
    const std::vector<std::vector<int>> listed = RanksByNode(target_.devices);
    std::vector<Candidate> candidates;
    for (const std::string& name : NodesOf(target_.devices)) {
      const int node = Node(name);
      candidates.push_back({node, static_cast<int>(listed[node].size())});
    }
    if (!plan_.exact || target_.placement == Placement::kFixed) {
      plan_.ranks = target_.devices;
      plan_.optimal = plan_.exact && candidates.size() == 1;
      return;
    }
    const NodeOrder best = OrderNodes(classes_, candidates, plan_.nodes.size());
    plan_.optimal = best.optimal;
    for (const int candidate : best.order) {
      for (const int place : listed[candidates[candidate].node]) {
        plan_.ranks.push_back(target_.devices[place]);
      }
    }
  }

  absl::Span<const Tensor> tensors_;
  const Target& target_;
  absl::flat_hash_map<std::string, int> node_numbers_;
  std::vector<TensorClass> classes_;
  Plan plan_;
};

// By tensor, each node's boxes.
using BoxesByNode = std::vector<std::pair<int, const Box*>>;

absl::StatusOr<std::vector<BoxesByNode>> SortByTensor(absl::Span<const Tensor> tensors,
                                                      absl::Span<const Holdings> holdings,
                                                      Planner& planner) {
  std::vector<BoxesByNode> held(tensors.size());
  for (const Holdings& own : holdings) {
    if (own.regions.empty()) continue;
    const int node = planner.Node(own.node);
    for (const auto& [tensor, box] : own.regions) {
      bool inside =
          tensor >= 0 && tensor < tensors.size() && box.size() == tensors[tensor].shape.size();
      for (size_t dim = 0; inside && dim < box.size(); ++dim) {
        inside = 0 <= box[dim].begin && box[dim].begin <= box[dim].end &&
                 box[dim].end <= tensors[tensor].shape[dim];
      }
      if (!inside) {
        return absl::InvalidArgumentError(
            absl::StrFormat("node %s claims %s of tensor %d, which the snapshot lacks", own.node,
                            ToString(box), tensor));
      }
      held[tensor].emplace_back(node, &box);
    }
  }
  return held;
}

Spread SpreadOf(BoxesByNode held) {
  std::sort(held.begin(), held.end());
  SpreadBuilder builder;
  for (auto next = held.begin(); next != held.end();) {
    const int node = next->first;
    std::vector<Box> boxes;
    for (; next != held.end() && next->first == node; ++next) boxes.push_back(*next->second);
    builder.Add(node, std::move(boxes));
  }
  return std::move(builder).Finish();
}

}  // namespace

absl::StatusOr<Plan> PlanRescale(const Spec& spec, const Manifest& manifest,
                                 absl::Span<const Holdings> holdings, const Target& target) {
  PTC_RETURN_IF_ERROR(CheckDevicesFit(target.mesh, target.devices));
  PTC_ASSIGN_OR_RETURN(Layouts layouts, Layouts::Create(spec, target.mesh));
  const std::vector<Tensor>& tensors = manifest.tensors();
  Planner planner(tensors, target);
  PTC_ASSIGN_OR_RETURN(std::vector<BoxesByNode> held, SortByTensor(tensors, holdings, planner));
  bool exact = true;
  absl::flat_hash_map<std::pair<std::string, Spread>, int> classes;
  for (int tensor = 0; tensor < tensors.size(); ++tensor) {
    PTC_ASSIGN_OR_RETURN(std::optional<Layout> wanted,
                         layouts.Predict(tensors[tensor], manifest.learned(tensor)));
    if (!wanted) {
      exact = false;
      wanted = {tensors[tensor].shape};
    }
    const auto [entry, is_new] =
        classes.try_emplace({wanted->Signature(), SpreadOf(std::move(held[tensor]))});
    if (is_new) entry->second = planner.AddClass(entry->first.second, *std::move(wanted));
    planner.AddTensor(tensor, entry->second);
  }
  return std::move(planner).Finish(exact, /*list_transfers=*/true);
}

absl::StatusOr<Plan> PlanOffline(const Origin& origin, const Spec& spec, const Target& target) {
  PTC_RETURN_IF_ERROR(CheckDevicesFit(origin.mesh, origin.devices));
  PTC_RETURN_IF_ERROR(CheckDevicesFit(target.mesh, target.devices));
  std::vector<Tensor> tensors = origin.spec.tensors();
  if (tensors.empty()) {
    return absl::InvalidArgumentError("the spec lists no tensors, and a plan needs their shapes");
  }
  const std::vector<std::string> old_nodes = NodesOf(origin.devices);
  for (const std::string& node : origin.lost_nodes) {
    if (std::find(old_nodes.begin(), old_nodes.end(), node) == old_nodes.end()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the lost node '%s' had none of the job's devices", node));
    }
  }
  PTC_ASSIGN_OR_RETURN(Layouts before, Layouts::Create(origin.spec, origin.mesh));
  PTC_ASSIGN_OR_RETURN(Layouts after, Layouts::Create(spec, target.mesh));
  for (const Tensor& tensor : origin.spec.tensors()) {
    PTC_ASSIGN_OR_RETURN(const Layout layout, before.Of(tensor));
    const std::optional<Box> box = layout.Padding();
    std::optional<Tensor> padding = box ? PaddingTensor(tensor, *box) : std::nullopt;
    if (padding) tensors.push_back(*std::move(padding));
  }
  Planner planner(tensors, target);
  const RankGroups holders(
      planner.RanksByNode(origin.devices, {origin.lost_nodes.begin(), origin.lost_nodes.end()}));
  absl::flat_hash_map<std::pair<std::string, std::string>, int> classes;
  for (int tensor = 0; tensor < tensors.size(); ++tensor) {
    PTC_ASSIGN_OR_RETURN(const std::optional<Layout> held, before.Predict(tensors[tensor], {}));
    PTC_ASSIGN_OR_RETURN(std::optional<Layout> wanted, after.Predict(tensors[tensor], {}));
    const auto [entry, is_new] = classes.try_emplace({held->Signature(), wanted->Signature()});
    if (is_new) entry->second = planner.AddClass(holders.SpreadOf(*held), *std::move(wanted));
    planner.AddTensor(tensor, entry->second);
  }
  return std::move(planner).Finish(/*exact=*/true, /*list_transfers=*/false);
}

}  // namespace ptc
