#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/base/mutex.h"

namespace ptc {

// Lets threads that want the same thing share one call of the catalog. Thread-safe.
template <typename Request>
class Batcher {
 public:
  using Batch = std::vector<Request*>;

  // Returns once `request` has been through a `serve` that began after this call did: the caller's
  // own, or that of another with the same key. Those of one key run one at a time.
  void Run(const std::string& key, Request& request, absl::FunctionRef<void(const Batch&)> serve) {
    Batch batch;
    {
      const MutexLock lock(&mutex_);
      waiting_[key].push_back(&request);
      mutex_.Await([&] { return served_.contains(&request) || !busy_.contains(key); });
      if (served_.erase(&request) > 0) return;
      busy_.insert(key);
      batch = std::move(waiting_.extract(key).mapped());
    }
    serve(batch);
    const MutexLock lock(&mutex_);
    busy_.erase(key);
    served_.insert(batch.begin(), batch.end());
    served_.erase(&request);
  }

 private:
  Mutex mutex_;
  std::map<std::string, Batch> waiting_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> busy_ ABSL_GUARDED_BY(mutex_);
  // Until their callers have woken.
  std::set<Request*> served_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
