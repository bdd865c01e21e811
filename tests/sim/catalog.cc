#include "tests/sim/catalog.h"

#include <algorithm>
#include <set>

#include "daemon/catalog/rules.h"
#include "ptc/status.h"

namespace ptc::sim {
namespace {

// A write takes this long to reach the disks of a quorum, and many share that wait.
constexpr absl::Duration kWriteTime = absl::Milliseconds(5);
// What each request costs the server alone: it does 10,000 writes a second, 50,000 reads, or
// 100,000 events of watches, and sends 10 Gbit/s.
constexpr absl::Duration kWriteCost = absl::Microseconds(100);
constexpr absl::Duration kReadCost = absl::Microseconds(20);
constexpr absl::Duration kEventCost = absl::Microseconds(10);
constexpr double kBytesPerSecond = 1.25e9;
constexpr absl::Duration kTimeout = absl::Seconds(4);

absl::Status FailAfter(absl::Duration time) {
  Sleep(time);
  return absl::UnavailableError("the catalog does not answer");
}

int64_t SizeOf(const Catalog::Entry& entry) {
  return std::ssize(entry.key) + std::ssize(entry.value);
}

// The keys and values in an answer.
template <typename Answer>
int64_t SizeOf(const Answer& answer) {
  int64_t size_bytes = 0;
  if constexpr (requires { answer->entries; }) {
    for (const Catalog::Entry& entry : answer->entries) size_bytes += SizeOf(entry);
  } else if constexpr (requires { (*answer)->key; }) {
    if (*answer) size_bytes = SizeOf(**answer);
  }
  return size_bytes;
}

}  // namespace

absl::StatusOr<std::optional<Catalog::Entry>> MemoryCatalog::Get(const std::string& key) {
  const auto found = entries_.find(key);
  return found == entries_.end() ? std::nullopt : std::optional(found->second.entry);
}

absl::StatusOr<Catalog::Listing> MemoryCatalog::List(const std::string& prefix) {
  Listing listing{.revision = revision()};
  for (auto it = entries_.lower_bound(prefix);
       it != entries_.end() && it->first.starts_with(prefix); ++it) {
    listing.entries.push_back(it->second.entry);
  }
  return listing;
}

void MemoryCatalog::Write(const Transaction& transaction) {
  std::vector<std::string> keys;
  for (const auto& [key, prefix] : transaction.deletes) {
    auto it = entries_.lower_bound(key);
    while (it != entries_.end() && (prefix ? it->first.starts_with(key) : it->first == key)) {
      keys.push_back(it->first);
      it = entries_.erase(it);
    }
  }
  for (const Put& put : transaction.puts) {
    keys.push_back(put.key);
    entries_[put.key] = {{put.key, put.value, revision() + 1}, put.lease};
  }
  if (keys.empty()) return;
  for (auto& [prefix, watchers] : watchers_) {
    if (std::ranges::none_of(keys, [&](const auto& key) { return key.starts_with(prefix); })) {
      continue;
    }
    for (Notification* changed : watchers) changed->Notify();
  }
  history_.push_back(std::move(keys));
  if (observer_) observer_(transaction);
}

absl::StatusOr<std::optional<Catalog::Revision>> MemoryCatalog::Commit(
    const Transaction& transaction) {
  PTC_RETURN_IF_ERROR(CheckTransaction(transaction));
  const MutexLock lock(&mutex_);
  for (const Condition& condition : transaction.conditions) {
    const auto found = entries_.find(condition.key);
    if (condition.revision != (found == entries_.end() ? 0 : found->second.entry.revision)) {
      return std::nullopt;
    }
  }
  for (const Put& put : transaction.puts) {
    if (put.lease != 0 && !leases_.contains(put.lease)) return LeaseEndedError();
  }
  Write(transaction);
  return revision();
}

absl::StatusOr<Catalog::LeaseId> MemoryCatalog::GrantLease(absl::Duration ttl) {
  leases_[++last_lease_] = {LeaseLife(ttl), Now() + LeaseLife(ttl)};
  return last_lease_;
}

absl::Status MemoryCatalog::RenewLease(LeaseId lease) {
  const auto found = leases_.find(lease);
  if (found == leases_.end()) return LeaseEndedError();
  found->second.end = Now() + found->second.life;
  return absl::OkStatus();
}

void MemoryCatalog::EndLease(LeaseId lease) {
  if (leases_.erase(lease) == 0) return;
  Transaction transaction;
  for (const auto& [key, stored] : entries_) {
    if (stored.lease == lease) transaction.deletes.push_back({key});
  }
  Write(transaction);
}

absl::Status MemoryCatalog::RevokeLease(LeaseId lease) {
  const MutexLock lock(&mutex_);
  EndLease(lease);
  return absl::OkStatus();
}

void MemoryCatalog::ExpireLeases() {
  const MutexLock lock(&mutex_);
  for (const auto& [id, lease] : std::map(leases_)) {
    if (lease.end <= Now()) EndLease(id);
  }
}

void MemoryCatalog::Occupy(absl::Duration time) {
  busy_until_ = std::max(busy_until_, Now()) + time;
  Sleep(busy_until_ - Now());
}

Catalog::Changes MemoryCatalog::ChangesAfter(const std::string& prefix, Revision after) const {
  std::set<std::string> keys;
  for (; after < revision(); ++after) {
    for (const std::string& key : history_[after]) {
      if (key.starts_with(prefix)) keys.insert(key);
    }
  }
  Changes changes{.revision = revision()};
  for (const std::string& key : keys) {
    const auto found = entries_.find(key);
    changes.entries.push_back(found == entries_.end() ? Entry{key} : found->second.entry);
  }
  return changes;
}

absl::StatusOr<Catalog::Changes> MemoryCatalog::Watch(const std::string& prefix, Revision after,
                                                      absl::Duration timeout) {
  Changes changes = ChangesAfter(prefix, after);
  if (!changes.entries.empty()) return changes;
  Notification changed;
  std::list<Notification*>& watchers = watchers_[prefix];
  const auto own = watchers.insert(watchers.end(), &changed);
  changed.Wait(timeout);
  watchers.erase(own);
  return ChangesAfter(prefix, changes.revision);
}

absl::Status CatalogClient::Receive(int64_t size_bytes, absl::Duration time_left) {
  world_.counts["catalog: bytes sent"] += size_bytes;
  const Instant deadline = Now() + time_left;
  if (size_bytes > 1000) {
    server_.Occupy(absl::Seconds(static_cast<double>(size_bytes) / kBytesPerSecond));
  }
  const std::optional<absl::Duration> back = network_.Trip(kCatalogMachine, machine_);
  if (!back) return FailAfter(absl::Milliseconds(1));
  if (Now() + *back > deadline) return FailAfter(deadline - Now());
  Sleep(*back);
  return connected_ ? absl::OkStatus() : FailAfter(absl::ZeroDuration());
}

template <typename Request>
std::invoke_result_t<Request, MemoryCatalog&> CatalogClient::Call(const char* count,
                                                                  absl::Duration cost,
                                                                  const Request& request) {
  if (!connected_) return FailAfter(absl::Milliseconds(10));
  ++world_.counts[count];
  const std::optional<absl::Duration> there = network_.Trip(machine_, kCatalogMachine);
  if (!there) return FailAfter(absl::Milliseconds(1));
  if (*there > kTimeout) {
    world_.scheduler.Detach(std::make_shared<Process>(), [&server = server_, there, request] {
      Sleep(*there);
      request(server).IgnoreError();
    });
    return FailAfter(kTimeout);
  }
  const Instant deadline = Now() + kTimeout;
  Sleep(*there);
  server_.Occupy(cost);
  auto answer = request(server_);
  PTC_RETURN_IF_ERROR(Receive(SizeOf(answer), deadline - Now()));
  return answer;
}

absl::StatusOr<std::optional<Catalog::Entry>> CatalogClient::Get(const std::string& key) {
  return Call("catalog: reads", kReadCost, [key](Catalog& server) { return server.Get(key); });
}

absl::StatusOr<Catalog::Listing> CatalogClient::List(const std::string& prefix) {
  return Call("catalog: reads", kReadCost,
              [prefix](Catalog& server) { return server.List(prefix); });
}

absl::StatusOr<std::optional<Catalog::Revision>> CatalogClient::Commit(
    const Transaction& transaction) {
  return Call("catalog: writes", kWriteCost, [transaction](Catalog& server) {
    Sleep(kWriteTime);
    return server.Commit(transaction);
  });
}

absl::StatusOr<Catalog::LeaseId> CatalogClient::GrantLease(absl::Duration ttl) {
  return Call("catalog: lease calls", kWriteCost,
              [ttl](Catalog& server) { return server.GrantLease(ttl); });
}

absl::Status CatalogClient::RenewLease(LeaseId lease) {
  return Call("catalog: lease calls", kReadCost,
              [lease](Catalog& server) { return server.RenewLease(lease); });
}

absl::Status CatalogClient::RevokeLease(LeaseId lease) {
  return Call("catalog: lease calls", kWriteCost,
              [lease](Catalog& server) { return server.RevokeLease(lease); });
}

// As with etcd, its stream stays open, and carries nothing until something changes.
absl::StatusOr<Catalog::Changes> CatalogClient::Watch(const std::string& prefix, Revision after,
                                                      absl::Duration timeout) {
  if (!connected_) return FailAfter(absl::Milliseconds(10));
  if (network_.CutUntil(machine_, kCatalogMachine) > Now() + kTimeout) return FailAfter(kTimeout);
  absl::StatusOr<Changes> changes = server_.Watch(prefix, after, timeout);
  if (changes->entries.empty()) return changes;
  world_.counts["catalog: events"] += std::ssize(changes->entries);
  server_.Occupy(kEventCost);
  PTC_RETURN_IF_ERROR(Receive(SizeOf(changes), kTimeout));
  return changes;
}

}  // namespace ptc::sim
