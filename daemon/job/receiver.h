#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/job/job_view.h"
#include "daemon/job/node.h"
#include "daemon/store/store.h"
#include "daemon/transport/inbox.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// A node's side of moving a job's bytes in a rescale. The transfer runs in the background and ends
// when its rescale does, so that the coordinator's calls are short. Thread-safe.
class Receiver {
 public:
  Receiver(const Node& node, const JobView& view, Store& store)
      : node_(node), view_(view), store_(store) {}
  ~Receiver() { Stop(); }
  // Ends the transfer, and waits for it. No other call is in progress or follows.
  void Stop();

  // The view knows the request's operation.
  v1::PrepareReply Prepare(const v1::PrepareRequest& request);
  absl::StatusOr<v1::PrefetchReply> Prefetch(const v1::PrefetchRequest& request);

  const Inbox& inbox() const { return inbox_; }

 private:
  absl::Status Start(const v1::PrefetchRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Node& node_;
  const JobView& view_;
  Store& store_;
  Inbox inbox_;
  std::atomic<bool> closing_ = false;
  std::atomic<int64_t> moved_bytes_ = 0;

  absl::Mutex mutex_;
  int64_t prepared_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  // Null while the transfer runs.
  std::optional<absl::Status> result_ ABSL_GUARDED_BY(mutex_) = absl::OkStatus();
  std::thread thread_;
};

}  // namespace ptc
