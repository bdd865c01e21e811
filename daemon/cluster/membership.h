#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/base/signal.h"
#include "daemon/base/thread.h"
#include "daemon/catalog/catalog.h"
#include "daemon/cluster/catalog_mirror.h"
#include "daemon/record/live_nodes.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// A daemon that restarts counts as dead for a moment, while its workers and launchers live on.
// This is how long to wait before giving up on them.
inline constexpr absl::Duration kRestartTime = absl::Seconds(5);

// Whether a dead node's daemon may have been stopped on purpose. One that was says so by clearing
// its lease in its record, unless it is too old to.
inline bool MayHaveLeft(const v1::NodeRecord& node) {
  return node.lease() == 0 || node.job_record_version() == 0;
}

// 32 random hexadecimal digits, fit for a secret.
std::string RandomId();

// This node's place in the cluster, and its view of the others. A node is alive while it renews
// its lease. Thread-safe.
class Membership {
 public:
  // Founds the cluster if the catalog is empty. The node is not a member until Join. Raises
  // `changes` when a node joins or dies.
  static absl::StatusOr<std::unique_ptr<Membership>> Open(Catalog& catalog, Signal& changes);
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
  // What a node said of itself when it last joined. Reads the catalog only if the node is dead.
  absl::StatusOr<v1::NodeRecord> Find(const std::string& node) const;
  // Whether every node that has joined, and has not been forgotten, reads packed job records. Reads
  // the catalog only after the live nodes have changed.
  absl::StatusOr<bool> AllReadPackedRecords() const;
  // Fails, naming the first node that is unknown or dead.
  absl::Status CheckAlive(const std::vector<std::string>& nodes) const;
  // Fails with Unavailable if the node is dead.
  absl::StatusOr<std::string> Address(const std::string& node) const;
  // Fails if the node has never joined, or has been forgotten.
  absl::Status CheckKnown(const std::string& node) const { return Find(node).status(); }
  // Sets or lifts the mark that keeps new ranks off a known node.
  absl::Status SetCordoned(const std::string& node, bool cordoned);
  // Also lifts its cordon. Fails unless the node is known and dead.
  absl::Status Forget(const std::string& node);

  // Reads the live nodes from the catalog.
  absl::StatusOr<std::shared_ptr<const LiveNodes>> ReadLiveNodes() const;
  // Those last known, which follow the catalog in the background. The same object for as long as
  // nothing changes.
  std::shared_ptr<const LiveNodes> live_nodes() const;

  // A lost node is a dead one whose machine has not answered either, so that calling it would only
  // cost time. It is that until it joins again. Only the node that has found out knows.
  void MarkLost(const std::string& node);
  bool IsLost(const std::string& node) const;

 private:
  Membership(Catalog& catalog, v1::ClusterRecord cluster, Signal& changes);
  absl::Status Register();
  void StayAlive();
  void NoteChange(const CatalogMirror::Entries& alive);

  Catalog& catalog_;
  const v1::ClusterRecord cluster_;
  Signal& changes_;
  v1::NodeRecord self_;
  std::atomic<Catalog::LeaseId> lease_ = 0;
  // Of the key under that lease.
  Catalog::Revision joined_ = 0;
  mutable Mutex mutex_;
  // Null from a change until they are next asked for.
  mutable std::shared_ptr<const LiveNodes> live_nodes_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> lost_ ABSL_GUARDED_BY(mutex_);
  // The last answer of AllReadPackedRecords, and the live nodes then.
  mutable std::pair<bool, std::shared_ptr<const LiveNodes>> all_read_ ABSL_GUARDED_BY(mutex_);
  mutable CatalogMirror alive_;
  Notification leaving_;
  Thread renewer_;
};

}  // namespace ptc
