#include "daemon/record/transitions.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/base/checksum.h"
#include "daemon/record/retention.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// How much of the past a record keeps.
constexpr int kGenerations = 4;
constexpr int kCommittedSteps = 64;
constexpr int kRefusals = 4;
constexpr int kRequests = 64;
constexpr int kStops = 16;

template <typename Field>
void KeepLast(Field& field, int count) {
  if (field.size() > count) field.erase(field.begin(), field.end() - count);
}

template <typename Field, typename Value>
bool Contains(const Field& field, const Value& value) {
  return std::find(field.begin(), field.end(), value) != field.end();
}

// -1 if it has committed nothing.
int64_t LastCommitted(const v1::GenerationRecord& generation) {
  const auto& steps = generation.committed_steps();
  return steps.empty() ? -1 : *steps.rbegin();
}

int64_t LastRefused(const v1::GenerationRecord& generation) {
  return generation.refusals().empty() ? -1 : generation.refusals().rbegin()->step();
}

const v1::GenerationRecord::Refusal* FindRefusal(const v1::GenerationRecord& generation,
                                                 int64_t step) {
  for (const auto& refusal : generation.refusals()) {
    if (refusal.step() == step) return &refusal;
  }
  return nullptr;
}

std::string Describe(const v1::GenerationRecord::Refusal& refusal) {
  return absl::StrFormat("the snapshot of step %d did not commit: %s", refusal.step(),
                         refusal.reason());
}

absl::Status CheckTakesSnapshots(const v1::JobRecord& job, int64_t generation) {
  PTC_RETURN_IF_ERROR(CheckCurrent(job, generation));
  if (IsMoving(job)) return absl::UnavailableError("a rescale is moving the job's state");
  return absl::OkStatus();
}

void Advance(v1::JobRecord& job, v1::GenerationRecord next) {
  if (job.has_generation()) {
    v1::GenerationRecord& past = *job.add_past_generations();
    past = job.generation();
    past.clear_devices();
    past.clear_launch();
    past.clear_rollback();
    KeepLast(*job.mutable_past_generations(), kGenerations);
  }
  if (!job.has_rescale()) job.set_last_generation(job.last_generation() + 1);
  next.set_number(job.last_generation());
  next.set_spec_hash(job.spec_hash());
  if (const v1::SnapshotRecord* latest = FindSnapshot(job)) next.set_start_step(latest->step());
  *job.mutable_generation() = std::move(next);
}

v1::Operation& Finish(JobCatalog::Edit& edit, v1::Operation::State state) {
  edit.finished = edit.record.rescale();
  edit.record.clear_rescale();
  v1::Operation& operation = *edit.finished->mutable_operation();
  operation.set_state(state);
  operation.set_done(true);
  return operation;
}

}  // namespace

v1::JobRef RefOf(const v1::JobRecord& job) {
  v1::JobRef ref;
  ref.set_name(job.name());
  ref.set_uid(job.uid());
  return ref;
}

v1::SnapshotRef RefOf(const v1::JobRecord& job, const v1::SnapshotRecord& snapshot) {
  v1::SnapshotRef ref;
  *ref.mutable_job() = RefOf(job);
  ref.set_generation(snapshot.generation());
  ref.set_step(snapshot.step());
  ref.set_placed_by(snapshot.placed_by());
  return ref;
}

SnapshotId IdOf(const v1::SnapshotRecord& snapshot) {
  return {snapshot.generation(), snapshot.step()};
}

const v1::GenerationRecord* FindGeneration(const v1::JobRecord& job, int64_t number) {
  if (job.generation().number() == number) return &job.generation();
  for (const v1::GenerationRecord& past : job.past_generations()) {
    if (past.number() == number) return &past;
  }
  return nullptr;
}

const v1::SnapshotRecord* FindSnapshot(const v1::JobRecord& job, std::optional<int64_t> step) {
  const v1::SnapshotRecord* found = nullptr;
  for (const v1::SnapshotRecord& snapshot : job.snapshots()) {
    if (!step || snapshot.step() == *step) found = &snapshot;
  }
  return found;
}

const v1::SnapshotRecord* StartSnapshot(const v1::JobRecord& job,
                                        const v1::RescaleRequest& request) {
  return request.has_step() ? FindSnapshot(job, request.step()) : FindSnapshot(job);
}

absl::Status NoSuchSnapshot(const v1::JobRecord& job, int64_t step) {
  std::vector<int64_t> steps;
  for (const v1::SnapshotRecord& snapshot : job.snapshots()) steps.push_back(snapshot.step());
  return absl::NotFoundError(
      absl::StrFormat("job '%s' has no snapshot of step %d; it has %s", job.name(), step,
                      steps.empty() ? "none" : "step " + absl::StrJoin(steps, " and ")));
}

absl::Status CheckCurrent(const v1::JobRecord& job, int64_t generation) {
  if (job.generation().number() == generation) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "generation %d of job '%s' is fenced: the job was restarted or rescaled, and is at "
      "generation %d",
      generation, job.name(), job.generation().number()));
}

bool MayBegin(const v1::JobRecord& job, int64_t generation) {
  return generation > job.last_generation() ||
         (job.has_rescale() && generation == job.rescale().generation());
}

bool MayCommit(const v1::JobRecord& job, SnapshotId snapshot) {
  const v1::GenerationRecord& current = job.generation();
  if (snapshot.generation != current.number()) return snapshot.generation > current.number();
  return snapshot.step > std::max(LastCommitted(current), LastRefused(current));
}

std::optional<absl::Status> Outcome(const v1::JobRecord& job, SnapshotId snapshot) {
  if (MayCommit(job, snapshot)) return std::nullopt;
  if (const v1::GenerationRecord* generation = FindGeneration(job, snapshot.generation)) {
    const auto& steps = generation->committed_steps();
    if (Contains(steps, snapshot.step)) return absl::OkStatus();
    if (const auto* refusal = FindRefusal(*generation, snapshot.step)) {
      return absl::InvalidArgumentError(Describe(*refusal));
    }
    if (steps.size() == kCommittedSteps && snapshot.step < steps[0]) {
      return absl::OutOfRangeError(
          absl::StrFormat("step %d is too long past to tell whether it committed; step %d has",
                          snapshot.step, LastCommitted(*generation)));
    }
  }
  PTC_RETURN_IF_ERROR(CheckCurrent(job, snapshot.generation));
  return absl::NotFoundError(absl::StrFormat(
      "the snapshot of step %d did not commit: not every rank saved it, or its parts did not fit",
      snapshot.step));
}

bool IsMoving(const v1::JobRecord& job) {
  return job.rescale().operation().state() == v1::Operation::MOVING;
}

absl::Status CheckNotAwaitingFiles(const v1::JobRecord& job) {
  if (!job.snapshots().empty()) return absl::OkStatus();
  if (!job.restoring_node().empty()) {
    return absl::AbortedError(absl::StrFormat(
        "node '%s' is still reading the first snapshot of job '%s' from files; try again later",
        job.restoring_node(), job.name()));
  }
  if (!job.import_interrupted()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the import into job '%s' was interrupted; run `ptcctl import` again, or delete the job",
      job.name()));
}

bool HasPin(const v1::JobRecord& job, const std::string& id) {
  return std::any_of(job.pins().begin(), job.pins().end(),
                     [&](const v1::PinRecord& pin) { return pin.id() == id; });
}

bool MustKeep(const v1::JobRecord& job, const std::string& node, SnapshotId snapshot, bool in_use) {
  for (const v1::PinRecord& pin : job.pins()) {
    if (IdOf(pin.snapshot()) != snapshot) continue;
    if (pin.node() == node || pin.purpose() == v1::PinRecord::COPYING ||
        Contains(pin.snapshot().holders(), node)) {
      return true;
    }
  }
  for (const v1::SnapshotRecord& kept : job.snapshots()) {
    if (IdOf(kept) != snapshot) continue;
    // What a rescale has brought here so far, the record names only when it commits.
    return in_use || job.has_rescale() || Contains(kept.holders(), node);
  }
  // A number that was given out and opened no generation: only a pin keeps what came under it.
  if (snapshot.generation > job.generation().number()) return MayBegin(job, snapshot.generation);
  return MayCommit(job, snapshot);
}

std::string DescribeUnequal(const v1::SnapshotRecord& snapshot) {
  constexpr int kShown = 5;
  const auto& names = snapshot.unequal_replicas();
  if (names.empty()) return "";
  return absl::StrFormat(
      "ranks saved different bytes for '%s'%s, which should be replicas; mark values that differ "
      "by rank as PerRank",
      absl::StrJoin(names.begin(), names.begin() + std::min(names.size(), kShown), "', '"),
      names.size() > kShown ? " and more" : "");
}

std::string DescribeLastRefusal(const v1::JobRecord& job) {
  if (LastRefused(job.generation()) <= LastCommitted(job.generation())) return "";
  return Describe(*job.generation().refusals().rbegin());
}

void OpenGeneration(v1::JobRecord& job, const Mesh& mesh, absl::Span<const Device> ranks) {
  v1::GenerationRecord next;
  next.set_mesh(mesh.ToString());
  next.set_devices(ToString(ranks));
  next.set_data_size(ranks.empty() ? 0 : mesh.DataSize());
  Advance(job, std::move(next));
}

void Restart(v1::JobRecord& job, const std::string& recovery) {
  v1::GenerationRecord next;
  next.set_recovery(recovery);
  if (MayRollBack(job)) *next.mutable_rollback() = job.generation().rollback();
  next.set_mesh(job.generation().mesh());
  next.set_devices(job.generation().devices());
  next.set_data_size(job.generation().data_size());
  Advance(job, std::move(next));
}

void RequestRestart(JobCatalog::Edit& edit, const std::string& why) {
  v1::JobRecord& job = edit.record;
  if (HasEnded(job)) {
    job.mutable_generation()->clear_launch();
    job.clear_crashes();
    edit.claimed_devices = job.generation().devices();
  }
  if (!AwaitsRestart(job)) job.mutable_generation()->mutable_launch()->set_crash(why);
}

bool AwaitsRestart(const v1::JobRecord& job) {
  return !job.generation().launch().crash().empty() && !HasEnded(job);
}

bool MayRollBack(const v1::JobRecord& job) {
  // An older daemon leaves `rollback` in place when it commits a step.
  const v1::GenerationRecord& generation = job.generation();
  return generation.has_rollback() && LastCommitted(generation) <= generation.start_step();
}

absl::Status CommitSnapshot(v1::JobRecord& job, v1::SnapshotRecord snapshot) {
  PTC_RETURN_IF_ERROR(CheckTakesSnapshots(job, snapshot.generation()));
  if (!MayCommit(job, {snapshot.generation(), snapshot.step()})) return absl::OkStatus();
  job.mutable_generation()->add_committed_steps(snapshot.step());
  KeepLast(*job.mutable_generation()->mutable_committed_steps(), kCommittedSteps);
  if (snapshot.step() > job.generation().start_step() && !AwaitsRestart(job)) job.clear_crashes();
  if (!MayRollBack(job)) job.mutable_generation()->clear_rollback();
  snapshot.set_copies(1);
  *job.add_snapshots() = std::move(snapshot);
  DropUnneededSnapshots(job);
  return absl::OkStatus();
}

absl::Status RefuseSnapshot(v1::JobRecord& job, SnapshotId snapshot, const std::string& reason) {
  PTC_RETURN_IF_ERROR(CheckTakesSnapshots(job, snapshot.generation));
  if (!MayCommit(job, snapshot)) return absl::OkStatus();
  v1::GenerationRecord::Refusal& refusal = *job.mutable_generation()->add_refusals();
  refusal.set_step(snapshot.step);
  refusal.set_reason(reason);
  KeepLast(*job.mutable_generation()->mutable_refusals(), kRefusals);
  return absl::OkStatus();
}

std::string OperationId(const v1::JobRecord& job, int64_t number) {
  return absl::StrFormat("%s/%s/%d", job.name(), job.uid(), number);
}

void BeginRescale(JobCatalog::Edit& edit, const v1::RescaleRequest& request) {
  v1::JobRecord& job = edit.record;
  const int64_t number = job.last_operation() + 1;
  job.set_last_operation(number);
  job.mutable_rescale()->set_number(number);
  job.set_last_generation(job.last_generation() + 1);
  job.mutable_rescale()->set_generation(job.last_generation());
  *job.mutable_rescale()->mutable_request() = request;
  job.mutable_rescale()->mutable_request()->clear_spec();
  job.mutable_rescale()->set_spec_hash(request.has_spec() ? ContentHash(request.spec())
                                                          : job.spec_hash());
  v1::Operation& operation = *job.mutable_rescale()->mutable_operation();
  operation.set_id(OperationId(job, number));
  operation.set_job(job.name());
  operation.set_state(v1::Operation::PREPARING);
  operation.set_mesh(request.mesh());
  operation.set_devices(request.devices());
  if (!request.request_id().empty()) {
    v1::JobRecord::Request& seen = *job.add_requests();
    seen.set_id(request.request_id());
    seen.set_operation(number);
    KeepLast(*job.mutable_requests(), kRequests);
  }
  edit.claimed_devices = request.devices();
}

void BeginRecovery(JobCatalog::Edit& edit, const v1::RescaleRequest& request,
                   const std::string& why) {
  BeginRescale(edit, request);
  edit.record.mutable_rescale()->set_recovery(true);
  edit.record.mutable_rescale()->mutable_operation()->add_notes(why);
}

std::optional<int64_t> FindRequest(const v1::JobRecord& job, const std::string& request_id) {
  for (const v1::JobRecord::Request& request : job.requests()) {
    if (request.id() == request_id) return request.operation();
  }
  return std::nullopt;
}

void PublishStop(v1::JobRecord& job, int64_t step) {
  v1::GenerationRecord::Stop& stop = *job.mutable_generation()->add_stops();
  stop.set_operation(job.rescale().number());
  stop.set_step(step);
  KeepLast(*job.mutable_generation()->mutable_stops(), kStops);
  job.mutable_rescale()->mutable_operation()->set_state(v1::Operation::STOPPING);
}

void FailRescale(JobCatalog::Edit& edit, const absl::Status& why) {
  v1::Operation& operation =
      Finish(edit, absl::IsCancelled(why) ? v1::Operation::CANCELLED : v1::Operation::FAILED);
  operation.set_error_code(why.raw_code());
  operation.set_error(std::string(why.message()));
}

void CommitRescale(JobCatalog::Edit& edit, const Mesh& mesh, absl::Span<const Device> ranks,
                   const v1::SnapshotRecord* start) {
  v1::JobRecord& job = edit.record;
  std::set<std::string> leaving = NeededNodes(job);
  const std::vector<std::string> nodes = NodesOf(ranks);
  for (const std::string& node : nodes) leaving.erase(node);
  if (start != nullptr) {
    AbandonAfter(job, IdOf(*start));
    if (job.snapshots().empty()) *job.add_snapshots() = *start;
    v1::SnapshotRecord& latest = *job.mutable_snapshots()->rbegin();
    // Damage may have been reported since, and what was read from disk knows no earlier placement.
    const v1::SnapshotRecord kept = std::exchange(latest, *start);
    latest.set_copies(std::max(1, std::min(kept.copies(), start->copies())));
    latest.set_placed_by(std::max(kept.placed_by(), start->placed_by()));
    latest.clear_unequal_replicas();  // If there were any, the request accepted them.
    latest.clear_more_unequal();
  }
  job.set_spec_hash(job.rescale().spec_hash());
  job.clear_unprotected();
  if (!job.rescale().recovery()) job.clear_crashes();
  OpenGeneration(job, mesh, ranks);
  *job.mutable_generation()->mutable_launch() = job.rescale().launch();
  if (start != nullptr && !nodes.empty()) {
    // The old holders stay until the new ones have all the copies between them.
    std::vector<std::string> holders = nodes;
    if (WantedCopies(job) > 1) {
      std::copy_if(start->holders().begin(), start->holders().end(), std::back_inserter(holders),
                   [&](const std::string& node) { return leaving.contains(node); });
    }
    Place(*job.mutable_snapshots()->rbegin(), holders,
          std::min(FindSnapshot(job)->copies(), WantedCopies(job)));
  }
  DropUnneededSnapshots(job);

  v1::Operation& operation = Finish(edit, v1::Operation::SUCCEEDED);
  operation.set_generation(job.generation().number());
  if (job.generation().has_start_step()) operation.set_step(job.generation().start_step());
  for (const std::string& node : leaving) operation.add_releases()->set_node(node);
}

}  // namespace ptc
