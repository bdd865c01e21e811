#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/catalog/catalog.h"
#include "daemon/record/live_nodes.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// A daemon that restarts counts as dead for a moment, while its workers and launchers live on.
// This is how long to wait before giving up on them.
inline constexpr absl::Duration kRestartTime = absl::Seconds(5);

// 32 random hexadecimal digits, fit for a secret.
std::string RandomId();

// This node's place in the cluster, and its view of the others. A node is alive while it renews
// its lease. Thread-safe.
class Membership {
 public:
  // Founds the cluster if the catalog is empty. The node is not a member until Join.
  static absl::StatusOr<std::unique_ptr<Membership>> Open(Catalog& catalog);
  // Leaves: the node is dead at once, and coordinates nothing.
  ~Membership();

  // Fails if another daemon is alive under this name. One with the same identity is taken to be
  // this one before a crash. After a failure it may be called again.
  absl::Status Join(v1::NodeRecord self);

  const v1::ClusterRecord& cluster() const { return cluster_; }
  // Fails if the catalog has been emptied or replaced since Open, so that it cannot be believed.
  absl::Status CheckSameCluster() const;

  // Where other nodes reach this one. It has joined.
  const std::string& address() const { return self_.address(); }
  // 0 until it has joined. Changes if the node was taken for dead and has joined again.
  Catalog::LeaseId lease() const { return lease_; }

  // All that have ever joined, by name.
  absl::StatusOr<std::vector<v1::Node>> Nodes() const;
  absl::StatusOr<absl::flat_hash_set<std::string>> AliveNodes() const;
  // Fails, naming the first node that is unknown or dead.
  absl::Status CheckAlive(const std::vector<std::string>& nodes) const;
  // Fails with Unavailable if the node is dead.
  absl::StatusOr<std::string> Address(const std::string& node) const;
  // Fails if the node has never joined, or has been forgotten.
  absl::Status CheckKnown(const std::string& node) const;
  // Sets or lifts the mark that keeps new ranks off a known node.
  absl::Status SetCordoned(const std::string& node, bool cordoned);
  // Also lifts its cordon. Fails unless the node is known and dead.
  absl::Status Forget(const std::string& node);

  // Reads the live nodes from the catalog.
  absl::StatusOr<std::shared_ptr<const LiveNodes>> ReadLiveNodes() const;
  // Those last known, which follow the catalog in the background. The same object for as long as
  // nothing changes.
  std::shared_ptr<const LiveNodes> live_nodes() const;

 private:
  Membership(Catalog& catalog, v1::ClusterRecord cluster);
  absl::Status Register();
  void StayAlive();
  void FollowLiveNodes();

  Catalog& catalog_;
  const v1::ClusterRecord cluster_;
  v1::NodeRecord self_;
  std::atomic<Catalog::LeaseId> lease_ = 0;
  mutable Mutex mutex_;
  mutable std::shared_ptr<const LiveNodes> live_nodes_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<LiveNodes>();
  mutable Catalog::Revision live_revision_ ABSL_GUARDED_BY(mutex_) = 0;
  Notification leaving_;
  Thread renewer_;
  Thread follower_;
};

}  // namespace ptc
