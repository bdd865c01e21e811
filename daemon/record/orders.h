// What launchers are told, and what their reports change in a job's record. No I/O.
#pragma once

#include <string>

#include "daemon/cluster/job_catalog.h"
#include "ptc/v1/worker.pb.h"

namespace ptc {

v1::worker::Orders OrdersFor(const v1::JobRecord& job, const std::string& node);

// `host` is where the other nodes reach `node`. Repeating a report changes nothing.
void TakeReport(JobCatalog::Edit& edit, const std::string& node, const std::string& host,
                const v1::worker::Follow& report);

}  // namespace ptc
