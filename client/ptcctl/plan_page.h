#pragma once

#include <string>

#include "ptc/plan/planner.h"

namespace ptc::ctl {

// An HTML page that needs no script and no other file: the ranks of each node before and after, and
// the traffic between nodes. Of very many nodes, it draws the busiest.
std::string PlanPage(const Origin& origin, const Target& target, const Plan& plan);

}  // namespace ptc::ctl
