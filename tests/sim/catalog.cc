#include "tests/sim/catalog.h"

#include <algorithm>
#include <set>

#include "daemon/catalog/rules.h"
#include "ptc/status.h"

namespace ptc::sim {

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

absl::StatusOr<Catalog::Changes> MemoryCatalog::Watch(const std::string& prefix, Revision after,
                                                      absl::Duration timeout) {
  const MutexLock lock(&mutex_);
  std::set<std::string> keys;
  const auto changed = [&] {
    for (; after < revision(); ++after) {
      for (const std::string& key : history_[after]) {
        if (key.starts_with(prefix)) keys.insert(key);
      }
    }
    return !keys.empty();
  };
  mutex_.Await(changed, timeout);
  return Changes{{keys.begin(), keys.end()}, revision()};
}

template <typename Request>
std::invoke_result_t<Request, MemoryCatalog&> CatalogClient::Call(const char* count,
                                                                  const Request& request) {
  constexpr absl::Duration kTimeout = absl::Seconds(4);
  const auto fail_after = [](absl::Duration time) {
    Sleep(time);
    return absl::UnavailableError("the catalog does not answer");
  };
  if (!connected_) return fail_after(absl::Milliseconds(10));
  ++world_.counts[count];
  const std::optional<absl::Duration> there = network_.Trip(machine_, kCatalogMachine);
  if (!there) return fail_after(absl::Milliseconds(1));
  if (*there > kTimeout) {
    world_.scheduler.Detach(std::make_shared<Process>(), [&server = server_, there, request] {
      Sleep(*there);
      request(server).IgnoreError();
    });
    return fail_after(kTimeout);
  }
  Sleep(*there);
  auto answer = request(server_);
  const std::optional<absl::Duration> back = network_.Trip(kCatalogMachine, machine_);
  if (!back) return fail_after(absl::Milliseconds(1));
  if (*there + *back > kTimeout) return fail_after(kTimeout - *there);
  Sleep(*back);
  if (!connected_) return fail_after(absl::ZeroDuration());
  return answer;
}

absl::StatusOr<std::optional<Catalog::Entry>> CatalogClient::Get(const std::string& key) {
  return Call("catalog: reads", [key](Catalog& server) { return server.Get(key); });
}

absl::StatusOr<Catalog::Listing> CatalogClient::List(const std::string& prefix) {
  return Call("catalog: reads", [prefix](Catalog& server) { return server.List(prefix); });
}

absl::StatusOr<std::optional<Catalog::Revision>> CatalogClient::Commit(
    const Transaction& transaction) {
  return Call("catalog: writes", [transaction](Catalog& server) {
    Sleep(absl::Milliseconds(5));
    return server.Commit(transaction);
  });
}

absl::StatusOr<Catalog::LeaseId> CatalogClient::GrantLease(absl::Duration ttl) {
  return Call("catalog: lease calls", [ttl](Catalog& server) { return server.GrantLease(ttl); });
}

absl::Status CatalogClient::RenewLease(LeaseId lease) {
  return Call("catalog: lease calls",
              [lease](Catalog& server) { return server.RenewLease(lease); });
}

absl::Status CatalogClient::RevokeLease(LeaseId lease) {
  return Call("catalog: lease calls",
              [lease](Catalog& server) { return server.RevokeLease(lease); });
}

absl::StatusOr<Catalog::Changes> CatalogClient::Watch(const std::string& prefix, Revision after,
                                                      absl::Duration timeout) {
  return Call("catalog: watches",
              [=](Catalog& server) { return server.Watch(prefix, after, timeout); });
}

}  // namespace ptc::sim
