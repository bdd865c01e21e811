// How jobs, nodes and rescales are shown.
#pragma once

#include <vector>

#include "client/ptcctl/output.h"
#include "ptc/v1/scheduler.pb.h"

namespace ptc::ctl {

Output DescribeJob(const v1::Job& job);
// Each has an array as its JSON.
Output DescribeJobs(const v1::ListJobsReply& reply);
// For a table's column, such as "dead" or "alive,cordoned".
std::string StateOf(const v1::Node& node, const std::string& if_alive);
Output DescribeNodes(const v1::ListNodesReply& reply);
Output DescribeHistory(const google::protobuf::RepeatedPtrField<v1::Operation>& operations);

// What needs attention: its failure, its dead nodes and its warnings.
std::vector<std::string> Concerns(const v1::Job& job);

// Without its plan.
Json ToJson(const v1::Operation& operation);

}  // namespace ptc::ctl
