#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "daemon/job/job_table.h"
#include "daemon/job/planning.h"
#include "daemon/job/stop_verdict.h"

namespace ptc {

// Drives one rescale, as the job's coordinator, from its request to its commit. Every step is a
// write of the job's record under the coordinator's term, and only the last changes the job.
class Rescale {
 public:
  // `record` has the rescale.
  Rescale(JobTable& jobs, std::shared_ptr<LocalJob> job, const v1::JobRecord& record, int64_t term,
          const absl::Notification& closing);

  // Returns once the rescale has ended, here or elsewhere. If it could not even record a failure,
  // the next Rescale of this operation does.
  void Run();

 private:
  absl::Status Drive();
  void Prepare();
  // Returns once the latest snapshot is the one to go on from, with the note on it if any.
  absl::StatusOr<std::string> StopWorkers();
  absl::StatusOr<int64_t> Move(const RescalePlan& planned);

  absl::StatusOr<Workforce> AskWorkers(bool hold);
  // Fails once the rescale has ended or the daemon is closing.
  absl::Status CheckRunning() const;
  absl::Status Update(absl::FunctionRef<absl::Status(JobCatalog::Edit&)> change);

  JobTable& jobs_;
  const Node& node_;
  const std::shared_ptr<LocalJob> job_;
  const int64_t number_;
  const v1::RescaleRequest request_;
  const int64_t term_;
  const absl::Notification& closing_;
  const absl::Time deadline_;
  // Of the new generation.
  Spec spec_;
  // When the first rank was told to stop.
  std::optional<absl::Time> stopped_;
};

}  // namespace ptc
