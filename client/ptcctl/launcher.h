// `ptcctl run`: keeps this node's workers in step with a job's generations.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ptc::ctl {

struct LaunchOptions {
  std::string socket_path;
  std::string job;
  std::vector<std::string> command;
  int max_restarts = 0;
};

struct LaunchResult {
  // 0 if the job has finished, the last crash's if it has failed, or 128 and a signal's number.
  int exit_status = 0;
  // Empty if the job has finished.
  std::string reason;
};

// Returns once the job has ended or a signal asks for that, with no worker left. Outlasts the
// daemon's absence, during which the workers are left alone. The process has no other threads.
absl::StatusOr<LaunchResult> Launch(const LaunchOptions& options);

}  // namespace ptc::ctl
