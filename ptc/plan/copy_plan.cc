#include "ptc/plan/copy_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "ptc/geometry/gaps.h"
#include "ptc/geometry/overlay.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// The regions that the same nodes hold. They are copied to the same sites.
struct Group {
  std::vector<Region> regions;
  int64_t size_bytes = 0;
};
// By their holders, as sorted indices into the plan's nodes.
using Groups = std::map<std::vector<int>, Group>;

int64_t SizeBytes(const Manifest& manifest, const Region& region) {
  return Volume(region.box) * ElementBytes(manifest.tensors()[region.tensor].dtype);
}

// The groups that are on too few sites. Adds the other holders to `nodes`.
Groups FindShortGroups(const Manifest& manifest, absl::Span<const Holdings> holdings, int copies,
                       std::vector<NodeTraffic>& nodes) {
  const int site_count = static_cast<int>(nodes.size());
  absl::flat_hash_map<std::string, int> indices;
  for (int i = 0; i < site_count; ++i) indices[nodes[i].name] = i;
  std::vector<std::vector<LabelledBox>> by_tensor(manifest.tensors().size());
  for (const Holdings& held : holdings) {
    const auto [entry, is_new] = indices.try_emplace(held.node, nodes.size());
    if (is_new) nodes.push_back({held.node});
    for (const Region& region : held.regions) {
      by_tensor[region.tensor].push_back({&region.box, entry->second});
    }
  }
  Groups groups;
  for (int tensor = 0; tensor < by_tensor.size(); ++tensor) {
    Overlay(by_tensor[tensor], [&](const Box& cell, absl::Span<const int> holders) {
      if (std::ranges::lower_bound(holders, site_count) - holders.begin() >= copies) return;
      Group& group = groups[{holders.begin(), holders.end()}];
      group.regions.push_back({tensor, cell});
      group.size_bytes += SizeBytes(manifest, group.regions.back());
    });
  }
  return groups;
}

// One more site for `size_bytes` that are on the sites `have`, and first came from node `origin`.
int ChooseSite(absl::Span<const CopySite> sites, absl::Span<const NodeTraffic> nodes,
               absl::Span<const int> have, int origin, int64_t size_bytes) {
  const int count = static_cast<int>(sites.size());
  const auto cost = [&](int site) {
    const auto same_rack = [&](int other) { return sites[other].rack == sites[site].rack; };
    return std::tuple(std::ranges::count(have, site),
                      nodes[site].receive_bytes + size_bytes > sites[site].free_bytes,
                      std::ranges::count_if(have, same_rack), nodes[site].receive_bytes);
  };
  // Among equals the next one round a ring, which leaves no node with only itself to turn to.
  int best = (origin + 1) % count;
  for (int distance = 2; distance <= count; ++distance) {
    if (const int site = (origin + distance) % count; cost(site) < cost(best)) best = site;
  }
  return best;
}

}  // namespace

absl::Status CheckCovered(const Manifest& manifest, absl::Span<const Holdings> holdings) {
  std::vector<std::vector<const Box*>> by_tensor(manifest.tensors().size());
  for (const Holdings& held : holdings) {
    for (const Region& region : held.regions) by_tensor[region.tensor].push_back(&region.box);
  }
  Gaps gaps;
  for (size_t i = 0; i < by_tensor.size(); ++i) {
    const Tensor& tensor = manifest.tensors()[i];
    gaps.Add(tensor, Uncovered(tensor.shape, by_tensor[i]));
  }
  return gaps.empty() ? absl::OkStatus()
                      : absl::DataLossError("no surviving copy of " + gaps.ToString());
}

absl::StatusOr<CopyPlan> PlanCopies(const Manifest& manifest, absl::Span<const Holdings> holdings,
                                    absl::Span<const CopySite> sites, int copies) {
  PTC_RETURN_IF_ERROR(CheckCovered(manifest, holdings));
  CopyPlan plan;
  for (const CopySite& site : sites) plan.nodes.push_back({site.node});
  const Groups groups = FindShortGroups(manifest, holdings, copies, plan.nodes);
  for (const auto& [holders, group] : groups) {
    std::vector<int> have(holders.begin(), std::ranges::lower_bound(holders, std::ssize(sites)));
    while (have.size() < copies) {
      const int receiver = ChooseSite(sites, plan.nodes, have, holders.back(), group.size_bytes);
      have.push_back(receiver);
      plan.nodes[receiver].receive_bytes += group.size_bytes;
      for (const Region& region : group.regions) {
        const int source =
            std::ranges::min(holders, {}, [&](int node) { return plan.nodes[node].send_bytes; });
        plan.nodes[source].send_bytes += SizeBytes(manifest, region);
        plan.transfers.push_back({source, receiver, region});
      }
    }
  }
  return plan;
}

}  // namespace ptc
