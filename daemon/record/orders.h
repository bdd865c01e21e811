// What a node's launcher is told to run. It follows from the job's record alone.
#pragma once

#include <string>

#include "ptc/v1/records.pb.h"
#include "ptc/v1/worker.pb.h"

namespace ptc {

v1::worker::Orders OrdersFor(const v1::JobRecord& job, const std::string& node);

}  // namespace ptc
