#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/catalog/catalog.h"
#include "daemon/cluster/membership.h"

namespace ptc {

// Finds out whether the catalog takes reads and writes. It tries only on request, and then every
// second for as long as that fails, so a healthy catalog is not polled. Thread-safe.
class CatalogCheck {
 public:
  struct Result {
    absl::Status read;
    // OK if `read` is not.
    absl::Status write;

    bool ok() const { return read.ok() && write.ok(); }
  };

  CatalogCheck(Catalog& catalog, const Membership& membership);
  ~CatalogCheck();

  Result last() const;
  // Starts a check in the background, unless one has begun within `max_age`.
  void Request(absl::Duration max_age);
  // The same, and waits a moment for its result, unless the last one was a failure.
  void Refresh(absl::Duration max_age);
  // A read has failed elsewhere. That stands until a check succeeds.
  void NoteFailedRead(const absl::Status& failure);

 private:
  Result Check() const;
  void Run();

  Catalog& catalog_;
  const Membership& membership_;
  mutable Mutex mutex_;
  Result last_ ABSL_GUARDED_BY(mutex_);
  Instant requested_at_ ABSL_GUARDED_BY(mutex_);
  // Counts of requests. One check answers all that came before it began.
  int64_t requested_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t answered_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  Thread thread_;
};

}  // namespace ptc
