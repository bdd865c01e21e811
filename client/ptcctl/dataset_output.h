#pragma once

#include "client/ptcctl/output.h"
#include "ptc/v1/dataset.pb.h"

namespace ptc::ctl {

// The text is one line.
Output DescribeDataset(const v1::Dataset& dataset);

}  // namespace ptc::ctl
