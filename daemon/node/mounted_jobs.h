#pragma once

#include "daemon/dataset/datasets.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Shows the job table to the mount.
class MountedJobs : public JobDirectory {
 public:
  explicit MountedJobs(JobTable& jobs) : jobs_(jobs) {}

  std::vector<std::string> JobNames() override;
  std::optional<MountedJob> FindJob(const std::string& name) override;
  absl::StatusOr<std::string> ReadSources(const MountedJob& job,
                                          const v1::Dataset& dataset) override;

 private:
  JobTable& jobs_;
};

}  // namespace ptc
