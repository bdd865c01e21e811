// Plans and placements as the Scheduler API gives them.
#pragma once

#include "absl/types/span.h"
#include "ptc/plan/planner.h"
#include "ptc/v1/scheduler.pb.h"

namespace ptc {

void ToProto(absl::Span<const Device> ranks, google::protobuf::RepeatedPtrField<v1::Rank>& out);
v1::Plan ToProto(const Plan& plan);

}  // namespace ptc
