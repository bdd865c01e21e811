// Locks and waits, on the runtime. They follow abseil's, which cannot be simulated, and whose
// timeouts move with the system's clock.
#pragma once

#include <mutex>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "daemon/base/runtime.h"

namespace ptc {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { Runtime::Get().Lock(mutex_); }
  void Unlock() ABSL_UNLOCK_FUNCTION() {
    WakeSatisfied();
    Runtime::Get().Unlock(mutex_);
  }

  // The caller holds the mutex, which is released until `holds` is true, or for `timeout` at most.
  // Returns whether it is true. It may read only what this mutex guards, since it is called again
  // only when the mutex is released, by the thread that does so.
  bool Await(absl::FunctionRef<bool()> holds, absl::Duration timeout = absl::InfiniteDuration());

 private:
  struct Waiter;

  void WakeSatisfied();

  std::mutex mutex_;
  std::vector<Waiter*> waiters_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_->Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_->Unlock(); }

 private:
  Mutex* const mutex_;
};

// Something that happens once. Thread-safe.
class Notification {
 public:
  // It may be repeated.
  void Notify();
  bool HasBeenNotified() const { return Wait(absl::ZeroDuration()); }
  // Returns whether it has been notified.
  bool Wait(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  mutable Mutex mutex_;
  bool notified_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ptc
