#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "daemon/base/mutex.h"
#include "daemon/checkpoint/snapshot_reader.h"
#include "daemon/node/job_table.h"
#include "fuse/tree.h"

namespace ptc::checkpoint {

// JOB/state in the mount. It outlives the folders that it returns. Thread-safe.
class StateTrees {
 public:
  explicit StateTrees(JobTable& jobs) : jobs_(jobs) {}

  fuse::DirectoryPtr Of(const std::string& job, const std::string& uid);

  // With a fresh record. Null if the job is gone.
  std::shared_ptr<LocalJob> FindJob(const v1::JobRef& ref) const;
  // All files of a snapshot that are open on this node share one reader, and so one pin.
  absl::StatusOr<std::shared_ptr<SnapshotReader>> Share(const std::shared_ptr<LocalJob>& job,
                                                        SnapshotId id);

 private:
  JobTable& jobs_;
  Mutex mutex_;
  // By job uid and snapshot.
  std::map<std::pair<std::string, SnapshotId>, std::weak_ptr<SnapshotReader>> readers_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc::checkpoint
