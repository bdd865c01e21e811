#include "daemon/record/retention.h"

#include <algorithm>

#include "daemon/record/queries.h"
#include "ptc/layout/devices.h"

namespace ptc {

std::vector<std::string> RankNodes(const v1::JobRecord& job) {
  const auto devices = ParseDevices(job.generation().devices());
  return devices.ok() ? NodesOf(*devices) : std::vector<std::string>();
}

std::vector<std::string> HomeNodes(const v1::JobRecord& job) {
  std::vector<std::string> nodes = HasEnded(job) ? std::vector<std::string>() : RankNodes(job);
  if (const v1::SnapshotRecord* latest = FindSnapshot(job); latest != nullptr && nodes.empty()) {
    nodes.assign(latest->holders().begin(), latest->holders().end());
  }
  return nodes;
}

std::set<std::string> NeededNodes(const v1::JobRecord& job) {
  const std::vector<std::string> home = HomeNodes(job);
  std::set<std::string> nodes(home.begin(), home.end());
  for (const v1::SnapshotRecord& snapshot : job.snapshots()) {
    nodes.insert(snapshot.holders().begin(), snapshot.holders().end());
  }
  return nodes;
}

int WantedCopies(const v1::JobRecord& job) {
  return std::max(1, std::min<int>(job.policy().copies(), HomeNodes(job).size()));
}

std::optional<int64_t> ProtectedStep(const v1::JobRecord& job, const LiveNodes& live_nodes) {
  const int wanted = WantedCopies(job);
  std::optional<int64_t> step;
  for (const v1::SnapshotRecord& snapshot : job.snapshots()) {
    const auto dead =
        std::count_if(snapshot.holders().begin(), snapshot.holders().end(),
                      [&](const std::string& node) { return !live_nodes.contains(node); });
    if (snapshot.copies() - dead >= wanted && IsCopyable(snapshot)) {
      step = snapshot.step();
    }
  }
  return step;
}

bool IsCopyable(const v1::SnapshotRecord& snapshot) { return snapshot.unequal_replicas().empty(); }

bool NeedsCopying(const v1::JobRecord& job) {
  const v1::SnapshotRecord* latest = nullptr;
  for (const v1::SnapshotRecord& kept : job.snapshots()) {
    if (IsCopyable(kept) && kept.copies() > 0) latest = &kept;
  }
  if (latest == nullptr) return false;
  const std::vector<std::string> home = HomeNodes(job);
  const std::set<std::string> at_home(home.begin(), home.end());
  return latest->copies() < WantedCopies(job) ||
         std::any_of(
             latest->holders().begin(), latest->holders().end(),
             [&](const std::string& node) { return !at_home.contains(node); });
}

bool LatestIsLost(const v1::JobRecord& job) {
  return !job.snapshots().empty() && FindSnapshot(job)->copies() == 0;
}

}  // namespace ptc
