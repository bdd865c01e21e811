#include "daemon/catalog/etcd_catalog.h"

#include <algorithm>
#include <list>
#include <map>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "daemon/catalog/etcd_client.h"
#include "daemon/catalog/etcd_compactor.h"
#include "daemon/catalog/rules.h"
#include "proto/address.h"
#include "ptc/status.h"

namespace ptc {
namespace {

namespace etcd = etcdserverpb;
using Revision = Catalog::Revision;

constexpr std::string_view kRoot = "/ptcd/";
constexpr size_t kMaxIdleWatches = 16;
// Lets a watch return under a flood of changes.
constexpr int kMaxResponsesPerWatch = 64;

std::string ToEtcd(const std::string& key) { return std::string(kRoot) + key; }
std::string FromEtcd(const std::string& key) { return key.substr(kRoot.size()); }

template <typename Request>
void SetKeys(Request& request, const std::string& key, bool prefix) {
  request.set_key(ToEtcd(key));
  if (prefix) request.set_range_end(PrefixEnd(request.key()));
}

// An open watch whose stream will deliver every change under `prefix` after `position`.
struct OpenWatch {
  // Waits for changes, and adds those that have arrived with them.
  absl::StatusOr<Catalog::Changes> Next(Deadline deadline) {
    std::map<std::string, Catalog::Entry> keys;
    Revision reached = position;
    for (int responses = 0; keys.empty() || responses < kMaxResponsesPerWatch; ++responses) {
      PTC_ASSIGN_OR_RETURN(const auto response,
                           stream->Next(keys.empty() ? deadline : DeadlineIn({})));
      if (!response) break;
      if (response->compact_revision() != 0) return HistoryGoneError(position);
      if (response->canceled()) {
        return absl::UnavailableError("etcd ended a watch: " + response->cancel_reason());
      }
      for (const etcd::Event& event : response->events()) {
        if (event.kv().mod_revision() <= position) continue;
        reached = event.kv().mod_revision();
        const std::string key = FromEtcd(event.kv().key());
        keys[key] = {key, event.kv().value(), event.type() == etcd::Event::DELETE ? 0 : reached};
      }
    }
    position = reached;
    Catalog::Changes changes{.revision = position};
    for (auto& [key, entry] : keys) changes.entries.push_back(std::move(entry));
    return changes;
  }

  std::string prefix;
  Revision position = 0;
  std::unique_ptr<EtcdClient::Stream> stream;
};

class EtcdCatalog final : public Catalog {
 public:
  EtcdCatalog(const std::vector<std::string>& endpoints, const std::string& tls_dir)
      : client_(endpoints, tls_dir) {}

  absl::StatusOr<std::optional<Entry>> Get(const std::string& key) override {
    PTC_ASSIGN_OR_RETURN(Listing listing, Range(key, /*prefix=*/false));
    if (listing.entries.empty()) return std::nullopt;
    return std::move(listing.entries.front());
  }

  absl::StatusOr<Listing> List(const std::string& prefix) override {
    return Range(prefix, /*prefix=*/true);
  }

  absl::StatusOr<std::optional<Revision>> Commit(const Transaction& transaction) override {
    PTC_RETURN_IF_ERROR(CheckTransaction(transaction));
    etcd::TxnRequest request;
    for (const Condition& condition : transaction.conditions) {
      etcd::Compare& compare = *request.add_compare();
      compare.set_target(etcd::Compare::MOD);
      compare.set_key(ToEtcd(condition.key));
      compare.set_mod_revision(condition.revision);
    }
    for (const Put& put : transaction.puts) {
      etcd::PutRequest& operation = *request.add_success()->mutable_put();
      operation.set_key(ToEtcd(put.key));
      operation.set_value(put.value);
      operation.set_lease(put.lease);
    }
    for (const Delete& deletion : transaction.deletes) {
      SetKeys(*request.add_success()->mutable_delete_range(), deletion.key, deletion.prefix);
    }
    const absl::StatusOr<etcd::TxnResponse> response = client_.Txn(request);
    if (absl::IsNotFound(response.status())) return LeaseEndedError();
    PTC_RETURN_IF_ERROR(response.status());
    if (!response->succeeded()) return std::nullopt;
    compactor_.NoteWrite(static_cast<int64_t>(request.ByteSizeLong()));
    return response->header().revision();
  }

  absl::StatusOr<LeaseId> GrantLease(absl::Duration ttl) override {
    return client_.GrantLease(absl::ToInt64Seconds(LeaseLife(ttl)));
  }

  absl::Status RenewLease(LeaseId lease) override { return client_.RenewLease(lease); }

  absl::Status RevokeLease(LeaseId lease) override {
    const absl::Status status = client_.RevokeLease(lease);
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  // Streams stay open between calls. A new one costs round trips, and etcd serves it up to 100 ms
  // late until it has caught up.
  absl::StatusOr<Changes> Watch(const std::string& prefix, Revision after,
                                absl::Duration timeout) override {
    const Deadline deadline = DeadlineIn(timeout);
    std::optional<OpenWatch> watch = TakeIdle(prefix, after);
    if (!watch) {
      PTC_ASSIGN_OR_RETURN(watch, StartWatch(prefix, after));
    }
    watch->position = after;
    absl::StatusOr<Changes> changes = watch->Next(deadline);
    if (changes.ok()) KeepIdle(*std::move(watch));
    if (absl::IsUnavailable(changes.status())) {
      // A broken stream is not resumed: etcd may have been restored from a backup meanwhile, and
      // have reached the same revision by other writes.
      PTC_RETURN_IF_ERROR(Range("", /*prefix=*/false).status());
      return HistoryGoneError(after);
    }
    return changes;
  }

 private:
  absl::StatusOr<Listing> Range(const std::string& key, bool prefix) {
    etcd::RangeRequest request;
    SetKeys(request, key, prefix);
    PTC_ASSIGN_OR_RETURN(etcd::RangeResponse response, client_.Range(request));
    Listing listing{.revision = response.header().revision()};
    for (etcd::KeyValue& pair : *response.mutable_kvs()) {
      listing.entries.push_back(
          {FromEtcd(pair.key()), std::move(*pair.mutable_value()), pair.mod_revision()});
    }
    return listing;
  }

  absl::StatusOr<OpenWatch> StartWatch(const std::string& prefix, Revision after) {
    // Finds a member that answers, and notices an etcd that has been replaced by an emptier one.
    PTC_ASSIGN_OR_RETURN(const Listing now, Range("", /*prefix=*/false));
    if (after > now.revision) return HistoryGoneError(after);
    etcd::WatchRequest request;
    SetKeys(*request.mutable_create_request(), prefix, /*prefix=*/true);
    // One early: etcd accepts a watch from the very revision that it compacted at, but may have
    // dropped that revision's deletions.
    request.mutable_create_request()->set_start_revision(std::max<Revision>(after, 1));
    return OpenWatch{prefix, after, client_.Watch(request)};
  }

  std::optional<OpenWatch> TakeIdle(const std::string& prefix, Revision after) {
    const absl::MutexLock lock(&mutex_);
    const auto found = std::find_if(idle_.begin(), idle_.end(), [&](const OpenWatch& watch) {
      return watch.prefix == prefix && watch.position <= after;
    });
    if (found == idle_.end()) return std::nullopt;
    OpenWatch watch = std::move(*found);
    idle_.erase(found);
    return watch;
  }

  void KeepIdle(OpenWatch watch) {
    // Closed after the lock is released.
    std::list<OpenWatch> evicted;
    const absl::MutexLock lock(&mutex_);
    idle_.push_front(std::move(watch));
    if (idle_.size() > kMaxIdleWatches) evicted.splice(evicted.end(), idle_, --idle_.end());
  }

  EtcdClient client_;
  EtcdCompactor compactor_{client_, std::string(kRoot)};
  absl::Mutex mutex_;
  // The most recently used comes first.
  std::list<OpenWatch> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> OpenEtcdCatalog(const std::vector<std::string>& endpoints,
                                                         const std::string& tls_dir) {
  if (endpoints.empty()) return absl::InvalidArgumentError("no etcd endpoint was given");
  std::vector<std::string> targets;
  for (const std::string& endpoint : endpoints) {
    const absl::StatusOr<HostPort> address = ParseHostPort(endpoint);
    if (!address.ok() || address->port == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the etcd endpoint '", endpoint, "' is not HOST:PORT"));
    }
    targets.push_back(address->ToString());
  }
  return std::make_unique<EtcdCatalog>(targets, tls_dir);
}

}  // namespace ptc
