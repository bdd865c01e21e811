#include "daemon/base/mutex.h"

namespace ptc {

struct Mutex::Waiter {
  absl::FunctionRef<bool()> holds;
  std::condition_variable signal;
};

void Mutex::WakeSatisfied() {
  for (Waiter* waiter : waiters_) {
    if (waiter->holds()) Runtime::Get().Wake(waiter->signal);
  }
}

bool Mutex::Await(absl::FunctionRef<bool()> holds, absl::Duration timeout) {
  bool held = holds();
  if (held || timeout <= absl::ZeroDuration()) return held;
  const Instant deadline = Now() + timeout;
  WakeSatisfied();  // The wait releases the mutex too.
  Waiter waiter{holds};
  waiters_.push_back(&waiter);
  do {
    Runtime::Get().Wait(waiter.signal, mutex_, deadline);
    held = holds();
  } while (!held && Now() < deadline);
  std::erase(waiters_, &waiter);
  return held;
}

void Notification::Notify() {
  const MutexLock lock(&mutex_);
  notified_ = true;
}

bool Notification::Wait(absl::Duration timeout) const {
  const MutexLock lock(&mutex_);
  return mutex_.Await([this] { return notified_; }, timeout);
}

}  // namespace ptc
