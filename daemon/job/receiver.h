#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/job/job_view.h"
#include "daemon/job/node.h"
#include "daemon/store/store.h"
#include "daemon/transport/fetch.h"
#include "daemon/transport/inbox.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// A node's side of moving a job's bytes, one transfer at a time. The transfer runs in the
// background and ends when its rescale or pin does, so that the coordinator's calls are short.
// Thread-safe.
class Receiver {
 public:
  Receiver(const Node& node, const JobView& view, Store& store)
      : node_(node), view_(view), store_(store) {}
  ~Receiver() { Stop(); }
  // Ends the transfer, and waits for it. No other call is in progress or follows.
  void Stop();

  // The view knows the request's operation or pin. Prepare tells whether the node is ready.
  bool Prepare(const v1::PrepareRequest& request);
  absl::StatusOr<v1::PrefetchReply> Prefetch(const v1::PrefetchRequest& request);

  const Inbox& inbox() const { return inbox_; }
  // Over all transfers that have ended.
  int64_t received_bytes() const { return received_bytes_; }

 private:
  // What a transfer is for.
  struct Purpose {
    int64_t operation = 0;
    std::string pin;
    int attempt = 0;

    // Null: the job is deleted.
    bool StillHolds(const v1::JobRecord* job) const;
    friend bool operator==(const Purpose&, const Purpose&) = default;
  };

  // Ends the transfer that is running.
  absl::Status Interrupt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Start(const Purpose& purpose, const v1::PrefetchRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run(const Purpose& purpose, const Fetch& fetch);
  absl::Status Discard() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Node& node_;
  const JobView& view_;
  Store& store_;
  Inbox inbox_;
  std::atomic<bool> interrupted_ = false;
  std::atomic<int64_t> moved_bytes_ = 0;
  std::atomic<int64_t> received_bytes_ = 0;

  absl::Mutex mutex_;
  int64_t prepared_ ABSL_GUARDED_BY(mutex_) = 0;
  Purpose started_ ABSL_GUARDED_BY(mutex_);
  // Null while the transfer runs.
  std::optional<absl::Status> result_ ABSL_GUARDED_BY(mutex_) = absl::OkStatus();
  std::string failed_source_ ABSL_GUARDED_BY(mutex_);
  // What it has brought.
  SnapshotId snapshot_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<Block> block_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace ptc
