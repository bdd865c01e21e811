// A job's spare copies: making them, and counting those that are lost.
#pragma once

#include <memory>
#include <set>

#include "absl/status/status.h"
#include "daemon/node/local_job.h"

namespace ptc {

// Brings every byte of the newest snapshot that is whole to as many live home nodes as the job
// wants, and records that, which frees older snapshots and former nodes. Also records what it finds
// to be lost, and that there is no room for copies. With `verify`, counts only bytes that match
// their digests. After an error it may be repeated. Ends early if a rescale begins to move.
absl::Status Protect(const Node& node, const std::shared_ptr<LocalJob>& job, int64_t term,
                     bool verify, const CallContext& call_context);

// Records that this node has discarded corrupt bytes of these snapshots. Each counts one copy
// fewer, so that the coordinator repairs it, or none if those bytes are on no other node. After an
// error it may be repeated.
absl::Status ReportDamage(const Node& node, LocalJob& job, const std::set<SnapshotId>& damaged);

}  // namespace ptc
