#pragma once

#include <cstdint>

#include "daemon/base/mutex.h"

namespace ptc {

// Something that happens again and again. It counts, so that a waiter misses nothing that happens
// between its last look and its wait. Thread-safe.
class Signal {
 public:
  void Raise() {
    const MutexLock lock(&mutex_);
    ++count_;
  }

  // Returns the count once it differs from `seen`, or the deadline has come.
  int64_t Await(int64_t seen, Instant deadline) const {
    const MutexLock lock(&mutex_);
    mutex_.Await([&] { return count_ != seen; }, deadline - Now());
    return count_;
  }

 private:
  mutable Mutex mutex_;
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ptc
