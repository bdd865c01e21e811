#pragma once

#include <map>
#include <memory>
#include <string>

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/checkpoint/user_files.h"
#include "daemon/node/job_table.h"

namespace ptc::checkpoint {

// Keeps jobs' durable folders up with their latest snapshots, in the background. Of the nodes that
// hold a snapshot, the first one that is alive has all of them write their parts, and commits.
// Snapshots that come and go meanwhile are skipped.
class Persister {
 public:
  // All outlive it. Its work ends soon after `closing` is notified.
  Persister(JobTable& jobs, const UserFiles& files, const Notification& closing);

 private:
  // One job's attempts, one after another.
  struct Writer {
    std::atomic<bool> busy = false;
    // These belong to the thread while it is busy.
    Instant next_attempt;
    int failures = 0;
    Thread thread;
  };

  void Watch();
  void Attempt(const std::shared_ptr<LocalJob>& job, Writer& writer);

  JobTable& jobs_;
  const UserFiles& files_;
  const Notification& closing_;
  Thread watcher_;
};

}  // namespace ptc::checkpoint
