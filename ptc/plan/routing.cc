// A flow's first copy comes from its holders, and each further one from them or from a receiver
// that has it. Dividing those copies among the nodes in fractions gives every node a quota. The
// flow is then cut into bundles, and each hop of a bundle goes to the node furthest behind its
// quota.

#include "ptc/plan/routing.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "ptc/plan/load_balance.h"

namespace ptc {
namespace {

// A node misses its quota by about one bundle, so by this fraction of the busiest node's bytes.
constexpr int64_t kBundlesPerNode = 32;
constexpr int64_t kMinBundleBytes = 1024;
// A relay adds delay and a node that can fail, so it has to save more than this.
constexpr double kRelayGain = 1.02;

// The flows' copies, as chores, and how they are divided.
struct Quotas {
  struct Copies {
    int first = 0;
    int further = 0;
  };

  std::vector<Chore> chores;
  // By flow, indices into `chores`.
  std::vector<Copies> copies;
  Balance balance;
  bool relays = false;
};

Quotas Divide(Demand& demand, absl::Span<const double> speeds, bool relays) {
  Quotas quotas{.relays = relays};
  absl::flat_hash_map<int, int> chores_by_set;
  const auto add = [&](int set, double bytes) {
    const auto [entry, is_new] = chores_by_set.try_emplace(set, quotas.chores.size());
    if (is_new) quotas.chores.push_back({demand.sets[set]});
    quotas.chores[entry->second].bytes += bytes;
    return entry->second;
  };
  for (const Flow& flow : demand.flows) {
    const std::vector<int>& holders = demand.sets[flow.holders];
    const std::vector<int>& receivers = demand.sets[flow.receivers];
    int senders = flow.holders;
    if (relays && receivers.size() > 1) {
      std::vector<int> both;
      std::merge(holders.begin(), holders.end(), receivers.begin(), receivers.end(),
                 std::back_inserter(both));
      senders = demand.sets.Add(std::move(both));
    }
    const auto bytes = static_cast<double>(flow.bytes);
    quotas.copies.push_back({add(flow.holders, bytes),
                             add(senders, bytes * static_cast<double>(receivers.size() - 1))});
  }
  quotas.balance = BalanceLoad(quotas.chores, speeds);
  return quotas;
}

class Router {
 public:
  Router(absl::Span<const Tensor> tensors, const Demand& demand, const Quotas& quotas,
         bool list_transfers)
      : tensors_(tensors),
        demand_(demand),
        quotas_(quotas),
        list_transfers_(list_transfers),
        credits_(demand.receive_bytes.size()),
        bundle_limit_(std::max(kMinBundleBytes, *std::max_element(demand.receive_bytes.begin(),
                                                                  demand.receive_bytes.end()) /
                                                    kBundlesPerNode)) {}

  Routes Run() && {
    for (size_t flow = 0; flow < demand_.flows.size(); ++flow) RouteFlow(flow);
    for (const auto& [ends, bytes] : link_bytes_) {
      routes_.links.push_back({ends.first, ends.second, bytes});
    }
    std::sort(routes_.links.begin(), routes_.links.end(), [](const Link& a, const Link& b) {
      return std::tie(b.bytes, a.source, a.receiver) < std::tie(a.bytes, b.source, b.receiver);
    });
    return std::move(routes_);
  }

 private:
  void RouteFlow(size_t index) {
    const Flow& flow = demand_.flows[index];
    const bool has_choice = demand_.sets[flow.holders].size() > 1 ||
                            (quotas_.relays && demand_.sets[flow.receivers].size() > 1);
    const int64_t limit = has_choice ? bundle_limit_ : flow.bytes;
    const auto add = [&](int tensor, const Box& box, int64_t bytes) {
      if (bundle_bytes_ + bytes > limit) SendBundle(index);
      bundle_bytes_ += bytes;
      if (list_transfers_) bundle_.push_back({tensor, box});
    };
    for (const Flow::Item& item : flow.items) {
      const int64_t volume = Volume(item.box);
      if (!list_transfers_ && bundle_bytes_ + volume * item.element_bytes <= limit) {
        bundle_bytes_ += volume * item.element_bytes;
        continue;
      }
      for (const int tensor : item.tensors) {
        const int element_bytes = ElementBytes(tensors_[tensor].dtype);
        if (volume * element_bytes <= limit) {
          add(tensor, item.box, volume * element_bytes);
          continue;
        }
        for (const Box& slice : Slice(item.box, limit / element_bytes)) {
          add(tensor, slice, Volume(slice) * element_bytes);
        }
      }
    }
    SendBundle(index);
  }

  void Credit(int chore, double bytes) {
    const Chore& whole = quotas_.chores[chore];
    const double fraction = bytes / whole.bytes;
    for (size_t index = 0; index < whole.nodes.size(); ++index) {
      credits_[whole.nodes[index]] += quotas_.balance.bytes[chore][index] * fraction;
    }
  }

  void SendBundle(size_t flow) {
    const std::vector<int>& holders = demand_.sets[demand_.flows[flow].holders];
    std::vector<int> receivers = demand_.sets[demand_.flows[flow].receivers];
    const auto bytes = static_cast<double>(bundle_bytes_);
    Credit(quotas_.copies[flow].first, bytes);
    if (receivers.size() > 1) {
      Credit(quotas_.copies[flow].further, bytes * static_cast<double>(receivers.size() - 1));
    }
    const auto less_due = [&](int a, int b) {
      return std::tie(credits_[a], b) < std::tie(credits_[b], a);
    };
    // Those that have the most to pass on get it first.
    std::sort(receivers.rbegin(), receivers.rend(), less_due);
    const int number = quotas_.relays && receivers.size() > 1 ? ++numbered_bundles_ : 0;
    std::vector<int> senders = holders;
    std::make_heap(senders.begin(), senders.end(), less_due);
    for (const int receiver : receivers) {
      std::pop_heap(senders.begin(), senders.end(), less_due);
      const int source = senders.back();
      credits_[source] -= bytes;
      std::push_heap(senders.begin(), senders.end(), less_due);
      if (quotas_.relays) {
        senders.push_back(receiver);
        std::push_heap(senders.begin(), senders.end(), less_due);
      }
      link_bytes_[{source, receiver}] += bundle_bytes_;
      const bool relayed = !std::binary_search(holders.begin(), holders.end(), source);
      for (const Region& region : bundle_) {
        routes_.transfers.push_back({source, receiver, region, relayed, number});
      }
    }
    bundle_.clear();
    bundle_bytes_ = 0;
  }

  absl::Span<const Tensor> tensors_;
  const Demand& demand_;
  const Quotas& quotas_;
  bool list_transfers_;
  // By node, the bytes by which it is behind its quota.
  std::vector<double> credits_;
  int64_t bundle_limit_;
  std::vector<Region> bundle_;
  int64_t bundle_bytes_ = 0;
  int numbered_bundles_ = 0;
  absl::flat_hash_map<std::pair<int, int>, int64_t> link_bytes_;
  Routes routes_;
};

}  // namespace

Routes Route(absl::Span<const Tensor> tensors, Demand demand, absl::Span<const double> speeds,
             bool list_transfers) {
  double bound = 0;
  for (size_t node = 0; node < speeds.size(); ++node) {
    bound = std::max(bound, static_cast<double>(demand.receive_bytes[node]) / speeds[node]);
  }
  Quotas quotas = Divide(demand, speeds, /*relays=*/false);
  if (quotas.balance.seconds > bound) {
    Quotas relayed = Divide(demand, speeds, /*relays=*/true);
    bound = std::max(bound, relayed.balance.lower_bound_seconds);
    if (quotas.balance.seconds > kRelayGain * std::max(bound, relayed.balance.seconds)) {
      quotas = std::move(relayed);
    }
  }
  Routes routes = Router(tensors, demand, quotas, list_transfers).Run();
  routes.lower_bound_seconds = bound;
  return routes;
}

}  // namespace ptc
