// A catalog in memory, on a machine of its own, and the clients that reach it over the network.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "daemon/base/mutex.h"
#include "daemon/catalog/catalog.h"
#include "tests/sim/network.h"

namespace ptc::sim {

inline constexpr char kCatalogMachine[] = "catalog";

// Answers at once, and never fails to.
class MemoryCatalog : public Catalog {
 public:
  // Called after each write, before any other thread runs.
  void set_observer(std::function<void(const Transaction&)> observer) {
    observer_ = std::move(observer);
  }
  // Ends the leases that have run out.
  void ExpireLeases();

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
  void EndLease(LeaseId lease) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::function<void(const Transaction&)> observer_;
  Mutex mutex_;
  std::map<std::string, Stored> entries_;
  std::map<LeaseId, Lease> leases_;
  LeaseId last_lease_ = 0;
  // The keys that each revision has changed, from the first.
  std::vector<std::vector<std::string>> history_{1};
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
  // `request` owns all that it uses. `count` names what it counts as.
  template <typename Request>
  std::invoke_result_t<Request, MemoryCatalog&> Call(const char* count, const Request& request);

  World& world_;
  Network& network_;
  MemoryCatalog& server_;
  const std::string machine_;
  bool connected_ = true;
};

}  // namespace ptc::sim
