// A job's spare copies.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "daemon/node/local_job.h"

namespace ptc {

// Brings every byte of the newest snapshot that is whole to as many live home nodes as the job
// wants, and records that, which frees older snapshots and former nodes. Also records what it finds
// to be lost, and that there is no room for copies. With `verify`, counts only bytes that match
// their digests. After an error it may be repeated. Ends early if a rescale begins to move.
absl::Status Protect(const Node& node, const std::shared_ptr<LocalJob>& job, int64_t term,
                     bool verify, const CallContext& call_context);

}  // namespace ptc
