// What a job's record says, and how it may change. No I/O: JobCatalog::Update makes an edit atomic.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "daemon/cluster/job_catalog.h"
#include "daemon/store/store.h"
#include "ptc/layout/devices.h"
#include "ptc/layout/mesh.h"
#include "ptc/v1/peer.pb.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

v1::JobRef RefOf(const v1::JobRecord& job);
v1::SnapshotRef RefOf(const v1::JobRecord& job, const v1::SnapshotRecord& snapshot);
SnapshotId IdOf(const v1::SnapshotRecord& snapshot);

// Null if it is long past, or has not begun.
const v1::GenerationRecord* FindGeneration(const v1::JobRecord& job, int64_t number);

// The kept snapshot of that step, or with no step the latest. Null if there is none.
const v1::SnapshotRecord* FindSnapshot(const v1::JobRecord& job,
                                       std::optional<int64_t> step = std::nullopt);
// The one that a rescale would start from.
const v1::SnapshotRecord* StartSnapshot(const v1::JobRecord& job,
                                        const v1::RescaleRequest& request);
// NotFound, with the steps that are kept.
absl::Status NoSuchSnapshot(const v1::JobRecord& job, int64_t step);

// Fails with Aborted, which workers see as being fenced, unless `generation` is the current one.
absl::Status CheckCurrent(const v1::JobRecord& job, int64_t generation);

// Whether `generation` has not begun, and still may.
bool MayBegin(const v1::JobRecord& job, int64_t generation);

// Whether a snapshot has not committed, and still may. A generation that the record does not know
// yet counts: the record may be behind.
bool MayCommit(const v1::JobRecord& job, SnapshotId snapshot);
// OK if the snapshot has committed, an error if it never will, and null if that is open.
std::optional<absl::Status> Outcome(const v1::JobRecord& job, SnapshotId snapshot);

// Whether a rescale is moving the job's state, so that no snapshot commits.
bool IsMoving(const v1::JobRecord& job);
// Fails while the job lacks a first snapshot that is to come from files: workers would start with
// nothing.
absl::Status CheckNotAwaitingFiles(const v1::JobRecord& job);
bool HasPin(const v1::JobRecord& job, const std::string& id);

// Whether `node` must keep what it has of a snapshot. `in_use`: the node has workers or readers.
bool MustKeep(const v1::JobRecord& job, const std::string& node, SnapshotId snapshot, bool in_use);

// Empty unless the last snapshot that was settled in this generation was refused.
std::string DescribeLastRefusal(const v1::JobRecord& job);
// Empty if all replicas are equal.
std::string DescribeUnequal(const v1::SnapshotRecord& snapshot);

// Makes the next generation current, which fences the one before. It starts from the latest
// snapshot.
void OpenGeneration(v1::JobRecord& job, const Mesh& mesh, absl::Span<const Device> ranks);
// The same with an unchanged placement. No rescale is under way.
void Restart(v1::JobRecord& job, const std::string& recovery);
// Asks the coordinator for that, also if the job has ended.
void RequestRestart(JobCatalog::Edit& edit, const std::string& why);
// Whether the generation's workers have failed, and the next has yet to be opened.
bool AwaitsRestart(const v1::JobRecord& job);
// Whether the job has saved no new step since a rescale that can be undone.
bool MayRollBack(const v1::JobRecord& job);

// Both do nothing if the snapshot is settled already. They fail with Aborted for an old generation,
// and with Unavailable while a rescale is moving the latest snapshot.
absl::Status CommitSnapshot(v1::JobRecord& job, v1::SnapshotRecord snapshot);
absl::Status RefuseSnapshot(v1::JobRecord& job, SnapshotId snapshot, const std::string& reason);

// The `id` of the job's rescale with that number.
std::string OperationId(const v1::JobRecord& job, int64_t number);
// `request` has been checked, its spec is in the catalog, and no rescale is under way.
void BeginRescale(JobCatalog::Edit& edit, const v1::RescaleRequest& request);
// The same for a rescale that no scheduler has asked for, and that stops no workers.
void BeginRecovery(JobCatalog::Edit& edit, const v1::RescaleRequest& request,
                   const std::string& why);
// The number of the recent rescale that had this request id.
std::optional<int64_t> FindRequest(const v1::JobRecord& job, const std::string& request_id);
// These need a rescale under way.
void PublishStop(v1::JobRecord& job, int64_t step);
void FailRescale(JobCatalog::Edit& edit, const absl::Status& why);
// The nodes of `ranks`, if there are any, hold `start` between them. It is null if the job has no
// snapshot. One that the job does not keep replaces all that it does.
void CommitRescale(JobCatalog::Edit& edit, const Mesh& mesh, absl::Span<const Device> ranks,
                   const v1::SnapshotRecord* start);

}  // namespace ptc
