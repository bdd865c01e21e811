#include "daemon/cluster/membership.h"

#include <set>

#include "absl/strings/str_format.h"
#include "daemon/base/stored_format.h"
#include "daemon/base/thread.h"
#include "daemon/cluster/job_catalog.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

constexpr char kClusterKey[] = "ptc/cluster";
// Both hold a NodeRecord; the second only under the node's lease.
constexpr char kNodesPrefix[] = "ptc/nodes/";
constexpr char kAlivePrefix[] = "ptc/alive/";
constexpr absl::Duration kLeaseTime = absl::Seconds(5);

}  // namespace

std::string RandomId() {
  const uint64_t high = RandomBits();
  return absl::StrFormat("%016x%016x", high, RandomBits());
}

Membership::Membership(Catalog& catalog, v1::ClusterRecord cluster)
    : catalog_(catalog), cluster_(std::move(cluster)) {}

absl::StatusOr<std::unique_ptr<Membership>> Membership::Open(Catalog& catalog) {
  PTC_ASSIGN_OR_RETURN(auto entry, catalog.Get(kClusterKey));
  // A full etcd refuses a commit even if its condition does not hold.
  if (!entry) {
    v1::ClusterRecord founded;
    founded.set_id(RandomId().substr(0, 12));
    PTC_RETURN_IF_ERROR(
        catalog.Commit({.conditions = {{kClusterKey}}, .puts = {{kClusterKey, Encode(founded)}}})
            .status());
    PTC_ASSIGN_OR_RETURN(entry, catalog.Get(kClusterKey));
  }
  if (!entry) return absl::UnavailableError("the catalog was emptied while this node started");
  PTC_ASSIGN_OR_RETURN(auto cluster, Decode<v1::ClusterRecord>(entry->value, "the catalog"));
  return std::unique_ptr<Membership>(new Membership(catalog, std::move(cluster)));
}

Membership::~Membership() {
  leaving_.Notify();
  renewer_.Join();
  if (lease_ != 0) catalog_.RevokeLease(lease_).IgnoreError();  // It would run out anyway.
  follower_.Join();
}

absl::Status Membership::Join(v1::NodeRecord self) {
  self_ = std::move(self);
  PTC_RETURN_IF_ERROR(Register());
  PTC_RETURN_IF_ERROR(ReadLiveNodes().status());
  renewer_ = Thread(&Membership::StayAlive, this);
  follower_ = Thread(&Membership::FollowLiveNodes, this);
  return absl::OkStatus();
}

absl::Status Membership::Register() {
  PTC_RETURN_IF_ERROR(CheckSameCluster());
  const std::string alive_key = kAlivePrefix + self_.name();
  absl::Status taken = absl::AlreadyExistsError(absl::StrFormat(
      "another ptcd is alive as node '%s'; give this one another --node", self_.name()));
  PTC_ASSIGN_OR_RETURN(const auto entry, catalog_.Get(alive_key));
  if (entry) {
    PTC_ASSIGN_OR_RETURN(const auto other, Decode<v1::NodeRecord>(entry->value, alive_key));
    if (other.identity() != self_.identity()) return taken;
    PTC_RETURN_IF_ERROR(catalog_.RevokeLease(other.lease()));
  }
  PTC_ASSIGN_OR_RETURN(const Catalog::LeaseId lease, catalog_.GrantLease(kLeaseTime));
  self_.set_lease(lease);
  const std::string value = Encode(self_);
  PTC_ASSIGN_OR_RETURN(
      const auto revision,
      catalog_.Commit({.conditions = {{alive_key}},
                       .puts = {{alive_key, value, lease}, {kNodesPrefix + self_.name(), value}}}));
  if (!revision) return taken;
  lease_ = lease;
  return absl::OkStatus();
}

void Membership::StayAlive() {
  absl::Status last;
  while (!leaving_.Wait(kLeaseTime / 5)) {
    absl::Status status = catalog_.RenewLease(lease_);
    if (absl::IsNotFound(status)) {
      status = Register();
      if (status.ok()) spdlog::warn("this node was taken for dead, and has joined again");
    }
    if (!status.ok() && status.code() != last.code()) {
      spdlog::warn("cannot renew this node's lease: {}", std::string(status.message()));
    }
    last = status;
  }
}

absl::Status Membership::CheckSameCluster() const {
  PTC_ASSIGN_OR_RETURN(const auto entry, catalog_.Get(kClusterKey));
  v1::ClusterRecord current;
  if (entry && current.ParseFromString(entry->value) && current.id() == cluster_.id()) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "the catalog is no longer that of cluster %s; restore it, or restart ptcd", cluster_.id()));
}

absl::StatusOr<std::shared_ptr<const LiveNodes>> Membership::ReadLiveNodes() const {
  const Catalog::Revision seen = [this] {
    MutexLock lock(&mutex_);
    return live_revision_;
  }();
  PTC_ASSIGN_OR_RETURN(const Catalog::Listing listing, catalog_.List(kAlivePrefix));
  LiveNodes live_nodes;
  for (const Catalog::Entry& entry : listing.entries) {
    live_nodes[entry.key.substr(sizeof(kAlivePrefix) - 1)] = entry.revision;
  }
  MutexLock lock(&mutex_);
  // A revision below one that was seen before the read began means a restored catalog.
  if (listing.revision >= live_revision_ || listing.revision < seen) {
    live_revision_ = listing.revision;
    if (live_nodes != *live_nodes_)
      live_nodes_ = std::make_shared<LiveNodes>(std::move(live_nodes));
  }
  return live_nodes_;
}

std::shared_ptr<const LiveNodes> Membership::live_nodes() const {
  MutexLock lock(&mutex_);
  return live_nodes_;
}

void Membership::FollowLiveNodes() {
  constexpr absl::Duration kTick = absl::Milliseconds(250);
  // 0 while the live nodes have to be read.
  Catalog::Revision after = 0;
  while (!leaving_.HasBeenNotified()) {
    if (after != 0) {
      const absl::StatusOr<Catalog::Changes> changes = catalog_.Watch(kAlivePrefix, after, kTick);
      after = changes.ok() && changes->keys.empty() ? changes->revision : 0;
      if (!changes.ok()) leaving_.Wait(kTick);
    } else if (ReadLiveNodes().ok()) {
      MutexLock lock(&mutex_);
      after = live_revision_;
    } else {
      leaving_.Wait(kTick);
    }
  }
}

absl::StatusOr<absl::flat_hash_set<std::string>> Membership::AliveNodes() const {
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<const LiveNodes> live_nodes, ReadLiveNodes());
  absl::flat_hash_set<std::string> names;
  for (const auto& [name, joined] : *live_nodes) names.insert(name);
  return names;
}

absl::StatusOr<std::vector<v1::Node>> Membership::Nodes() const {
  PTC_ASSIGN_OR_RETURN(const Catalog::Listing listing, catalog_.List(kNodesPrefix));
  PTC_ASSIGN_OR_RETURN(const auto alive, AliveNodes());
  PTC_ASSIGN_OR_RETURN(const std::set<std::string> cordoned, ReadCordons(catalog_));
  std::vector<v1::Node> nodes;
  for (const Catalog::Entry& entry : listing.entries) {
    PTC_ASSIGN_OR_RETURN(const auto record, Decode<v1::NodeRecord>(entry.value, entry.key));
    v1::Node& node = nodes.emplace_back();
    node.set_name(record.name());
    node.set_alive(alive.contains(record.name()));
    node.set_cordoned(cordoned.contains(record.name()));
    node.set_address(record.address());
    node.set_rack(record.rack());
    node.set_memory_bytes(record.memory_bytes());
    node.set_job_memory_bytes(record.job_memory_bytes());
  }
  return nodes;
}

absl::Status Membership::CheckAlive(const std::vector<std::string>& nodes) const {
  PTC_ASSIGN_OR_RETURN(const auto alive, AliveNodes());
  for (const std::string& node : nodes) {
    if (alive.contains(node)) continue;
    PTC_ASSIGN_OR_RETURN(const auto known, catalog_.Get(kNodesPrefix + node));
    if (known) {
      return absl::FailedPreconditionError(
          absl::StrFormat("node '%s' is dead; start its ptcd, or choose other devices", node));
    }
    return absl::NotFoundError(
        absl::StrFormat("node '%s' is unknown; `ptcctl node list` shows the nodes", node));
  }
  return absl::OkStatus();
}

absl::Status Membership::CheckKnown(const std::string& node) const {
  const absl::Status alive = CheckAlive({node});
  return absl::IsFailedPrecondition(alive) ? absl::OkStatus() : alive;
}

absl::Status Membership::SetCordoned(const std::string& node, bool cordoned) {
  PTC_RETURN_IF_ERROR(CheckKnown(node));
  return catalog_.Commit(CordonWrites(node, cordoned)).status();
}

absl::Status Membership::Forget(const std::string& node) {
  PTC_RETURN_IF_ERROR(CheckKnown(node));
  Catalog::Transaction forget = CordonWrites(node, false);
  forget.conditions.push_back({kAlivePrefix + node});
  forget.deletes.push_back({kNodesPrefix + node});
  PTC_ASSIGN_OR_RETURN(const auto revision, catalog_.Commit(forget));
  if (revision) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("node '%s' is alive; drain it and stop its ptcd first", node));
}

absl::StatusOr<std::string> Membership::Address(const std::string& node) const {
  PTC_ASSIGN_OR_RETURN(const auto entry, catalog_.Get(kAlivePrefix + node));
  if (!entry) return absl::UnavailableError("it is dead");
  PTC_ASSIGN_OR_RETURN(const auto record, Decode<v1::NodeRecord>(entry->value, entry->key));
  return record.address();
}

}  // namespace ptc
