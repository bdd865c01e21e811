#include "daemon/record/retention.h"

#include <algorithm>

#include "daemon/record/transitions.h"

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

void DropUnneededSnapshots(v1::JobRecord& job) {
  if (job.snapshots_size() < 2) return;
  // A job that has no room for spare copies has none for a second snapshot either.
  const int wanted = job.unprotected().empty() ? WantedCopies(job) : 1;
  const int last = job.snapshots_size() - 1;
  int kept = last;
  for (int i = last - 1; i >= 0; --i) {
    if (std::min(job.snapshots(i).copies(), wanted) > job.snapshots(kept).copies()) kept = i;
  }
  for (int i = last - 1; i >= 0; --i) {
    if (i != kept) job.mutable_snapshots()->DeleteSubrange(i, 1);
  }
}

void AbandonAfter(v1::JobRecord& job, SnapshotId snapshot) {
  while (!job.snapshots().empty() && IdOf(*FindSnapshot(job)) != snapshot) {
    job.mutable_snapshots()->RemoveLast();
  }
}

v1::SnapshotRecord* FindKept(v1::JobRecord& job, SnapshotId snapshot) {
  for (v1::SnapshotRecord& kept : *job.mutable_snapshots()) {
    if (IdOf(kept) == snapshot) return &kept;
  }
  return nullptr;
}

void Place(v1::SnapshotRecord& snapshot, const std::vector<std::string>& holders, int copies) {
  snapshot.set_placed_by(snapshot.placed_by() + 1);
  snapshot.mutable_holders()->Assign(holders.begin(), holders.end());
  snapshot.set_copies(copies);
}

void StopCopying(v1::JobRecord& job) {
  auto& pins = *job.mutable_pins();
  const auto copying = [](const v1::PinRecord& pin) {
    return pin.purpose() == v1::PinRecord::COPYING;
  };
  pins.erase(std::remove_if(pins.begin(), pins.end(), copying), pins.end());
}

}  // namespace ptc
