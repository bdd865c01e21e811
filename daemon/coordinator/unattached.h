#pragma once

#include <string>

#include "daemon/cluster/job_catalog.h"

namespace ptc {

// For a rescale's notes, if the job has ranks whose workers it knows nothing of; else empty.
std::string WarnOfUnattached(JobCatalog& catalog, const v1::JobRecord& job);

}  // namespace ptc
