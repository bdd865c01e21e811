#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ptc {

// Small, linearizable cluster metadata: keys and values with revisions, leases and watches.
// Thread-safe. No call blocks for more than a few seconds beyond its own timeout; Unavailable means
// that the catalog could not be reached, and that a write may or may not have happened.
// ResourceExhausted means that it is full: it still serves reads, and its leases do not run out
// while they are being renewed.
class Catalog {
 public:
  // Every write that takes effect gets a higher revision than all before it. 0 is no revision.
  using Revision = int64_t;
  using LeaseId = int64_t;

  // Both back ends refuse a commit beyond these, with InvalidArgument.
  static constexpr size_t kMaxCommitBytes = 1400 << 10;
  static constexpr size_t kMaxCommitOperations = 128;

  struct Entry {
    std::string key;
    std::string value;
    // Of its last write.
    Revision revision = 0;

    friend bool operator==(const Entry&, const Entry&) = default;
  };
  struct Listing {
    // Sorted by key.
    std::vector<Entry> entries;
    // The catalog's, at the moment of the listing.
    Revision revision = 0;
  };
  // Holds if `key` was last written at `revision`; with 0, if it does not exist.
  struct Condition {
    std::string key;
    Revision revision = 0;
  };
  struct Put {
    std::string key;
    std::string value;
    // If not 0, the key is deleted when this lease ends.
    LeaseId lease = 0;
  };
  struct Delete {
    std::string key;
    // Deletes all keys that start with `key`.
    bool prefix = false;
  };
  // No key is written twice.
  struct Transaction {
    std::vector<Condition> conditions;
    std::vector<Put> puts;
    std::vector<Delete> deletes;
  };
  struct Changes {
    // The keys that were written or deleted, each once and as it is at `revision`. A deleted one
    // has revision 0. Sorted by key, and empty after a timeout.
    std::vector<Entry> entries;
    // To pass as `after` next time.
    Revision revision = 0;
  };

  // Opens "sqlite:PATH" or "etcd://HOST:PORT,...", the latter with the TLS folder, if any, of
  // proto/tls.h.
  static absl::StatusOr<std::unique_ptr<Catalog>> Open(const std::string& url,
                                                       const std::string& tls_dir = "");

  virtual ~Catalog() = default;

  virtual absl::StatusOr<std::optional<Entry>> Get(const std::string& key) = 0;
  virtual absl::StatusOr<Listing> List(const std::string& prefix) = 0;

  // Applies all writes if all conditions hold, and returns their revision; otherwise applies none
  // and returns null. Fails with NotFound if a lease has ended.
  virtual absl::StatusOr<std::optional<Revision>> Commit(const Transaction& transaction) = 0;

  // A lease ends `ttl` (at least 2 s) after its last renewal.
  virtual absl::StatusOr<LeaseId> GrantLease(absl::Duration ttl) = 0;
  // Fails with NotFound if the lease has ended.
  virtual absl::Status RenewLease(LeaseId lease) = 0;
  // Succeeds also if it has ended already.
  virtual absl::Status RevokeLease(LeaseId lease) = 0;

  // Returns as soon as a key under `prefix` has changed after the revision `after`. Fails with
  // OutOfRange if the history no longer goes back that far, or may have been replaced: List, and
  // watch from there.
  virtual absl::StatusOr<Changes> Watch(const std::string& prefix, Revision after,
                                        absl::Duration timeout) = 0;
};

}  // namespace ptc
