#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "daemon/catalog/catalog.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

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
  // this one before a crash.
  absl::Status Join(v1::NodeRecord self);

  const v1::ClusterRecord& cluster() const { return cluster_; }
  // Fails if the catalog has been emptied or replaced since Open, so that it cannot be believed.
  absl::Status CheckSameCluster() const;

  // Changes if the node was taken for dead and has joined again.
  Catalog::LeaseId lease() const { return lease_; }

  // All that have ever joined, by name.
  absl::StatusOr<std::vector<v1::Node>> Nodes() const;
  absl::StatusOr<absl::flat_hash_set<std::string>> AliveNodes() const;
  // Fails, naming the first node that is unknown or dead.
  absl::Status CheckAlive(const std::vector<std::string>& nodes) const;
  // Fails with Unavailable if the node is dead.
  absl::StatusOr<std::string> Address(const std::string& node) const;

 private:
  Membership(Catalog& catalog, v1::ClusterRecord cluster);
  absl::Status Register();
  void StayAlive();

  Catalog& catalog_;
  const v1::ClusterRecord cluster_;
  v1::NodeRecord self_;
  std::atomic<Catalog::LeaseId> lease_ = 0;
  absl::Notification leaving_;
  std::thread renewer_;
};

}  // namespace ptc
