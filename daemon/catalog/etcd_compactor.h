#pragma once

#include <cstdint>
#include <future>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/catalog/etcd_client.h"
#include "daemon/catalog/rules.h"

namespace ptc {

// Keeps etcd within its quota. etcd stores every old value until its history is compacted, and a
// compaction applies to all keys. So this compacts only an etcd that no other program has keys in.
// Thread-safe.
class EtcdCompactor {
 public:
  // An eighth of etcd's default quota.
  static constexpr int64_t kDefaultLimitBytes = int64_t{256} << 20;

  // Keys that start with `root` are ptcd's. `client` outlives it.
  EtcdCompactor(EtcdClient& client, std::string root, int64_t limit_bytes = kDefaultLimitBytes);

  // Now and then runs CompactIfDue in the background: after a minute, or after many bytes.
  void NoteWrite(int64_t size_bytes);
  // Compacts if etcd uses more than the limit and has only ptcd's keys, and says whether it did.
  absl::StatusOr<bool> CompactIfDue();

 private:
  EtcdClient& client_;
  const std::string root_;
  const int64_t limit_bytes_;
  absl::Mutex mutex_;
  int64_t written_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Deadline next_check_ ABSL_GUARDED_BY(mutex_);
  // Last, since its destructor waits for the check.
  std::future<void> check_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
