#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/time/time.h"
#include "daemon/base/mutex.h"
#include "daemon/store/store.h"

namespace ptc {

// Checks snapshots against their digests in the background, since that may take longer than any
// call should. What is corrupt is taken out of the store. Thread-safe.
class Verifier {
 public:
  explicit Verifier(Store& store);
  // Ends the checks that are under way. No call is in progress.
  ~Verifier();

  struct Progress {
    bool done = false;
    int64_t verified_bytes = 0;
  };
  // Starts a check of these tensors, unless one with this `id` is known, and waits up to `wait` for
  // its end. A check that no one has asked about for half a minute is stopped and forgotten.
  Progress Poll(uint64_t id, SnapshotId snapshot, const TensorKeys& keys, absl::Duration wait);

  // Over all checks.
  int64_t verified_bytes() const { return verified_bytes_; }

 private:
  struct Check;

  void Run(Check& check, SnapshotId snapshot, const TensorKeys& keys);

  Store& store_;
  std::atomic<int64_t> verified_bytes_ = 0;
  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Check>> checks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
