#pragma once

#include <cstdint>

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Checks the committed snapshots on this node against their digests, again and again, so that
// corrupt bytes are found while another copy of them still exists. The store discards those, and
// the JobSupervisor has them replaced. A job that is being rescaled is left alone.
class Scrubber {
 public:
  // Reads at most `bytes_per_second`, which is positive, over all jobs.
  Scrubber(JobTable& jobs, int64_t bytes_per_second)
      : jobs_(jobs), bytes_per_second_(bytes_per_second), thread_(&Scrubber::Run, this) {}
  ~Scrubber();

 private:
  void Run();
  void Scrub(LocalJob& job, const StoredPart& part);
  // Waits until the rate allows reading this much more. False as soon as `part` is no longer idle.
  bool AwaitTurn(LocalJob& job, const StoredPart& part, int64_t size_bytes);

  JobTable& jobs_;
  const int64_t bytes_per_second_;
  Notification closing_;
  Mutex mutex_;
  // When all that has been read so far is within the rate.
  Instant paid_at_ ABSL_GUARDED_BY(mutex_);
  Thread thread_;
};

}  // namespace ptc
