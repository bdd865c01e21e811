// How plans and placements are printed, by every command that has one.
#pragma once

#include "client/ptcctl/output.h"
#include "ptc/plan/planner.h"
#include "ptc/v1/scheduler.pb.h"

namespace ptc::ctl {

// A list of {rank, node, device}; as text, a table with a row for each run of ranks on a node.
Output DescribeRanks(const google::protobuf::RepeatedPtrField<v1::Rank>& ranks);

// A daemon's plan.
Output DescribePlan(const v1::Plan& plan);
// One that was made here, of which more is known.
Output DescribePlan(const Plan& plan, const Target& target);

}  // namespace ptc::ctl
