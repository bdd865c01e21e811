// What the catalog's back ends must agree on.
#pragma once

#include <chrono>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "daemon/catalog/catalog.h"

namespace ptc {

inline constexpr size_t kMaxKeyBytes = 4096;

// The catalog's deadlines ignore changes to the time of day.
using Deadline = std::chrono::steady_clock::time_point;

// Takes any duration, an infinite or negative one too.
Deadline DeadlineIn(absl::Duration timeout);
// Negative once `deadline` has passed.
absl::Duration TimeLeft(Deadline deadline);

// Fails with InvalidArgument if `transaction` has an empty or overlong key, writes a key twice, or
// is over the limits. Conditions and writes are each limited to kMaxCommitOperations.
absl::Status CheckTransaction(const Catalog::Transaction& transaction);

// The life of a lease for which `ttl` was asked: whole seconds, and at least 2.
absl::Duration LeaseLife(absl::Duration ttl);

// The least string above all that start with `prefix`; empty if there is none.
std::string PrefixEnd(std::string prefix);

absl::Status LeaseEndedError();
absl::Status HistoryGoneError(Catalog::Revision after);

}  // namespace ptc
