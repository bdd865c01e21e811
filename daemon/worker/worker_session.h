#pragma once

#include <string>

#include "daemon/access/roles.h"
#include "daemon/node/job_table.h"
#include "proto/connection.h"

namespace ptc {

// Answers one worker's calls until its connection closes.
void ServeWorker(Connection& connection, const absl::StatusOr<Caller>& caller, JobTable& jobs,
                 const std::string& mount);

}  // namespace ptc
