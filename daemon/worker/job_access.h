#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/access/roles.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Fails unless the caller is an administrator or the job's owner.
absl::Status CheckMayUse(JobTable& jobs, const Caller& caller, const std::string& job);

}  // namespace ptc
