#include "ptc/plan/demand.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <utility>

#include "ptc/geometry/overlay.h"

namespace ptc {
namespace {

// The sets of nodes that the cells of one spread have.
class SetsOfShares {
 public:
  SetsOfShares(const Spread& spread, NodeSets& sets) : spread_(spread), sets_(sets) {}

  int Of(absl::Span<const int> shares) {
    const auto [entry, is_new] = known_.try_emplace({shares.begin(), shares.end()});
    if (is_new) {
      std::vector<int> nodes;
      for (const int share : shares) {
        nodes.insert(nodes.end(), spread_[share].groups.begin(), spread_[share].groups.end());
      }
      std::sort(nodes.begin(), nodes.end());
      entry->second = sets_.Add(std::move(nodes));
    }
    return entry->second;
  }

 private:
  const Spread& spread_;
  NodeSets& sets_;
  absl::flat_hash_map<absl::InlinedVector<int, 2>, int> known_;
};

class DemandFinder {
 public:
  DemandFinder(absl::Span<const Tensor> tensors, const std::vector<std::vector<int>>& ranks)
      : tensors_(tensors) {
    for (const std::vector<int>& own : ranks) is_target_.push_back(!own.empty());
    demand_.receive_bytes.resize(ranks.size());
  }

  void AddClass(const TensorClass& tensors, const Spread& wanted) {
    SetsOfShares holder_sets(tensors.held, demand_.sets);
    SetsOfShares wanter_sets(wanted, demand_.sets);
    // By holders and wanters.
    std::map<std::pair<int, int>, std::vector<Box>> cells;
    VisitCells(tensors.held, wanted, [&](const Box& cell, auto held_shares, auto wanted_shares) {
      const int holders = holder_sets.Of(held_shares);
      cells[{holders, wanter_sets.Of(wanted_shares)}].push_back(cell);
    });
    for (auto& [sets, boxes] : cells) {
      const auto [holders, wanters] = sets;
      const int receivers = Difference(wanters, holders);
      const size_t wanter_count = demand_.sets[wanters].size();
      const size_t receiver_count = demand_.sets[receivers].size();
      const bool stranded = wanter_count == 0 && !HasTarget(holders);
      for (Box& box : Coalesce(std::move(boxes))) {
        Flow::Item item{std::move(box), tensors.tensors, tensors.element_bytes};
        const int64_t bytes = Volume(item.box) * item.element_bytes;
        held_bytes_[holders] += bytes;
        demand_.kept_bytes += bytes * (wanter_count - receiver_count);
        if (stranded) {
          stranded_.emplace_back(holders, std::move(item));
        } else if (receiver_count > 0) {
          AddItem(holders, receivers, std::move(item));
        }
      }
    }
  }

  Demand Finish() && {
    for (const Flow& flow : demand_.flows) {
      for (const int node : demand_.sets[flow.receivers]) demand_.receive_bytes[node] += flow.bytes;
    }
    if (!stranded_.empty()) Rescue();
    return std::move(demand_);
  }

 private:
  bool HasTarget(int set) const {
    const std::vector<int>& nodes = demand_.sets[set];
    return std::any_of(nodes.begin(), nodes.end(), [&](int node) { return is_target_[node]; });
  }

  int Difference(int set, int removed) {
    const auto [entry, is_new] = differences_.try_emplace({set, removed});
    if (is_new) {
      const std::vector<int>& others = demand_.sets[removed];
      std::vector<int> nodes = demand_.sets[set];
      std::erase_if(
          nodes, [&](int node) { return std::binary_search(others.begin(), others.end(), node); });
      entry->second = demand_.sets.Add(std::move(nodes));
    }
    return entry->second;
  }

  void AddItem(int holders, int receivers, Flow::Item item) {
    const auto [entry, is_new] = flows_.try_emplace({holders, receivers}, demand_.flows.size());
    if (is_new) demand_.flows.push_back({holders, receivers});
    Flow& flow = demand_.flows[entry->second];
    flow.bytes += Volume(item.box) * item.element_bytes;
    flow.items.push_back(std::move(item));
  }

  // Deals out the bytes that would otherwise leave with their nodes.
  void Rescue() {
    std::vector<int64_t> totals = demand_.receive_bytes;
    for (const auto& [set, bytes] : held_bytes_) {
      for (const int node : demand_.sets[set]) totals[node] += bytes;
    }
    using Entry = std::pair<int64_t, int>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> emptiest;
    for (int node = 0; node < totals.size(); ++node) {
      if (is_target_[node]) emptiest.emplace(totals[node], node);
    }
    for (const auto& [holders, item] : stranded_) {
      for (const int& tensor : item.tensors) {
        const auto [total, node] = emptiest.top();
        const int element_bytes = ElementBytes(tensors_[tensor].dtype);
        const int64_t bytes = Volume(item.box) * element_bytes;
        emptiest.pop();
        emptiest.emplace(total + bytes, node);
        demand_.receive_bytes[node] += bytes;
        AddItem(holders, demand_.sets.Add({node}), {item.box, {&tensor, 1}, element_bytes});
      }
    }
  }

  absl::Span<const Tensor> tensors_;
  std::vector<bool> is_target_;
  Demand demand_;
  absl::flat_hash_map<std::pair<int, int>, int> differences_;
  absl::flat_hash_map<std::pair<int, int>, int> flows_;
  // By set of holders.
  absl::flat_hash_map<int, int64_t> held_bytes_;
  std::vector<std::pair<int, Flow::Item>> stranded_;
};

}  // namespace

int NodeSets::Add(std::vector<int> nodes) {
  if (const auto found = numbers_.find(nodes); found != numbers_.end()) return found->second;
  sets_.push_back(std::move(nodes));
  return numbers_[sets_.back()] = size() - 1;
}

Demand FindDemand(absl::Span<const Tensor> tensors, absl::Span<const TensorClass> classes,
                  std::vector<std::vector<int>> ranks, bool exact) {
  DemandFinder finder(tensors, ranks);
  const RankGroups nodes(std::move(ranks));
  for (const TensorClass& like : classes) {
    finder.AddClass(like, exact ? nodes.SpreadOf(like.wanted) : Spread());
  }
  return std::move(finder).Finish();
}

}  // namespace ptc
