#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace ptc::dataset {

// Keeps the most recently used values up to a total cost, and always the newest. Thread-safe.
template <typename Value>
class LruCache {
 public:
  using Result = absl::StatusOr<std::shared_ptr<Value>>;

  explicit LruCache(
      int64_t capacity, std::function<int64_t(const Value&)> cost = [](const Value&) { return 1; })
      : capacity_(capacity), cost_(std::move(cost)) {}

  // Calls `make`, without a lock, if `key` is absent. Callers that come meanwhile share its
  // result. A failure is not kept.
  Result Get(const std::string& key, absl::FunctionRef<Result()> make) {
    const auto [slot, added] = FindOrAdd(key);
    if (added) {
      slot->result = make();
      slot->made.Notify();
      Admit(*slot);
    }
    slot->made.WaitForNotification();
    return slot->result;
  }

  bool Contains(const std::string& key) const {
    const absl::MutexLock lock(&mutex_);
    return places_.contains(key);
  }

  void Erase(const std::string& key) {
    Slots removed;
    const absl::MutexLock lock(&mutex_);
    if (const auto place = places_.find(key); place != places_.end()) {
      Remove(place->second, removed);
    }
  }

 private:
  struct Slot {
    std::string key;
    absl::Notification made;
    Result result;
    int64_t cost = 0;
  };
  using Slots = std::list<std::shared_ptr<Slot>>;

  std::pair<std::shared_ptr<Slot>, bool> FindOrAdd(const std::string& key) {
    const absl::MutexLock lock(&mutex_);
    const auto [place, added] = places_.try_emplace(key);
    if (added) {
      slots_.push_front(std::make_shared<Slot>());
      slots_.front()->key = key;
      place->second = slots_.begin();
    } else {
      slots_.splice(slots_.begin(), slots_, place->second);
    }
    return {slots_.front(), added};
  }

  void Admit(Slot& slot) {
    Slots removed;
    const absl::MutexLock lock(&mutex_);
    const auto place = places_.find(slot.key);
    if (place == places_.end() || place->second->get() != &slot) return;
    if (!slot.result.ok()) {
      Remove(place->second, removed);
      return;
    }
    slot.cost = cost_(**slot.result);
    total_ += slot.cost;
    slots_.splice(slots_.begin(), slots_, place->second);
    while (total_ > capacity_ && slots_.size() > 1) Remove(std::prev(slots_.end()), removed);
  }

  // The caller destroys `removed` after releasing the lock, since a destructor may be slow.
  void Remove(typename Slots::iterator slot, Slots& removed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    total_ -= (*slot)->cost;
    places_.erase((*slot)->key);
    removed.splice(removed.end(), slots_, slot);
  }

  const int64_t capacity_;
  const std::function<int64_t(const Value&)> cost_;
  mutable absl::Mutex mutex_;
  // The most recently used first.
  Slots slots_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, typename Slots::iterator> places_ ABSL_GUARDED_BY(mutex_);
  int64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ptc::dataset
