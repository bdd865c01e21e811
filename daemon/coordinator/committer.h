#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/cluster/job_view.h"
#include "daemon/node/local_job.h"
#include "daemon/node/node.h"
#include "ptc/layout/devices.h"
#include "ptc/manifest/manifest.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// The coordinator's side of a job's snapshots: collects the ranks' seals, and commits a snapshot
// once it has them all. It stores nothing else, since nodes report again to a successor.
// Thread-safe.
class Committer {
 public:
  Committer(const Node& node, const JobView& view) : node_(node), view_(view) {}

  // The view knows the request's generation. Repeating a report is safe.
  absl::StatusOr<v1::ReportReply> Report(const v1::ReportRequest& request);

 private:
  using Layout = std::shared_ptr<const Part>;
  struct Seal {
    Layout layout;
    std::vector<uint64_t> digests;
  };
  // By rank.
  using Seals = std::map<int, Seal>;
  // What follows from the ranks' layouts, which seldom change within a generation.
  struct Assembly {
    std::vector<Layout> layouts;
    // Serialised, or why the parts do not fit together.
    absl::StatusOr<std::string> manifest = "";
    std::string manifest_hash;
    // The last manifest that could be built.
    std::shared_ptr<const Manifest> built;
    std::vector<std::string> spec_warnings;
    std::optional<ReplicaCheck> replicas;
  };
  struct State {
    int64_t term = 0;
    int64_t generation = 0;
    std::vector<Device> ranks;
    absl::flat_hash_map<std::string, std::weak_ptr<const Part>> layouts;
    std::map<int64_t, Seals> steps;
    Assembly assembly;
  };

  // False if a layout is unknown.
  absl::StatusOr<bool> Collect(const v1::ReportRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Assemble(const Seals& seals) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Commit(int64_t step, const Seals& seals) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Node& node_;
  const JobView& view_;
  // Held across the catalog write, which keeps commits in order.
  Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_);
};

// A Committer for each job that this node has been sent a report of. Thread-safe.
class Committers {
 public:
  explicit Committers(const Node& node) : node_(node) {}

  // The result lasts as long as `job`.
  Committer& For(const std::shared_ptr<LocalJob>& job);

 private:
  const Node& node_;
  Mutex mutex_;
  std::map<std::weak_ptr<LocalJob>, Committer, std::owner_less<>> committers_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
