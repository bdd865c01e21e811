// A catalog in memory, on a machine of its own, and the clients that reach it over the network.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "daemon/base/mutex.h"
#include "daemon/catalog/catalog.h"
#include "tests/sim/network.h"

namespace ptc::sim {

inline constexpr char kCatalogMachine[] = "catalog";

// Answers at once, and never fails to. Its clients add the time that etcd would take.
class MemoryCatalog : public Catalog {
 public:
  // Called after each write, before any other thread runs.
  void set_observer(std::function<void(const Transaction&)> observer) {
    observer_ = std::move(observer);
  }
  // Ends the leases that have run out.
  void ExpireLeases();
  // Waits for the server to get to a request, and to spend that long on it.
  void Occupy(absl::Duration time);

  absl::StatusOr<std::optional<Entry>> Get(const std::string& key) override;
  absl::StatusOr<Listing> List(const std::string& prefix) override;
  absl::StatusOr<std::optional<Revision>> Commit(const Transaction& transaction) override;
  absl::StatusOr<LeaseId> GrantLease(absl::Duration ttl) override;
  absl::Status RenewLease(LeaseId lease) override;
  absl::Status RevokeLease(LeaseId lease) override;
  absl::StatusOr<Changes> Watch(const std::string& prefix, Revision after,
                                absl::Duration timeout) override;

 private:
  struct Stored {
    Entry entry;
    LeaseId lease = 0;
  };
  struct Lease {
    absl::Duration life;
    Instant end;
  };

  Revision revision() const { return std::ssize(history_); }
  void Write(const Transaction& transaction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Changes ChangesAfter(const std::string& prefix, Revision after) const;
  void EndLease(LeaseId lease) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::function<void(const Transaction&)> observer_;
  Mutex mutex_;
  std::map<std::string, Stored> entries_;
  std::map<LeaseId, Lease> leases_;
  LeaseId last_lease_ = 0;
  // The keys that each revision has changed, from the first.
  std::vector<std::vector<std::string>> history_{1};
  // By prefix.
  std::map<std::string, std::list<Notification*>> watchers_;
  Instant busy_until_;
};

// A request may be carried out although its answer is lost, or after its caller has given up.
class CatalogClient : public Catalog {
 public:
  CatalogClient(World& world, Network& network, MemoryCatalog& server, std::string machine)
      : world_(world), network_(network), server_(server), machine_(std::move(machine)) {}

  // Its process has died: it sends nothing more, and hears no answers.
  void Disconnect() { connected_ = false; }

  absl::StatusOr<std::optional<Entry>> Get(const std::string& key) override;
  absl::StatusOr<Listing> List(const std::string& prefix) override;
  absl::StatusOr<std::optional<Revision>> Commit(const Transaction& transaction) override;
  absl::StatusOr<LeaseId> GrantLease(absl::Duration ttl) override;
  absl::Status RenewLease(LeaseId lease) override;
  absl::Status RevokeLease(LeaseId lease) override;
  absl::StatusOr<Changes> Watch(const std::string& prefix, Revision after,
                                absl::Duration timeout) override;

 private:
  // `request` owns all that it uses. `count` names what it counts as, and `cost` is the server's
  // time for it, besides that for the bytes of its answer.
  template <typename Request>
  std::invoke_result_t<Request, MemoryCatalog&> Call(const char* count, absl::Duration cost,
                                                     const Request& request);
  // Takes as long as an answer of that size does, which has `time_left`. Fails if it is lost.
  absl::Status Receive(int64_t size_bytes, absl::Duration time_left);

  World& world_;
  Network& network_;
  MemoryCatalog& server_;
  const std::string machine_;
  bool connected_ = true;
};

}  // namespace ptc::sim
