#include "daemon/coordinator/rollback.h"

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/base/fan_out.h"
#include "daemon/cluster/membership.h"
#include "daemon/record/transitions.h"
#include "daemon/wire/peer_client.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

constexpr int kMaxAttempts = 3;

// Fails with FailedPrecondition or NotFound if one of the nodes could not start workers now.
absl::Status CheckLaunchers(const Node& node, const v1::JobRecord& job,
                            const std::vector<std::string>& nodes) {
  PTC_RETURN_IF_ERROR(node.membership.CheckAlive(nodes));
  v1::WorkersRequest request;
  *request.mutable_job() = RefOf(job);
  std::vector<absl::StatusOr<v1::WorkersReply>> replies(nodes.size());
  FanOut(nodes.size(), [&](size_t i) { replies[i] = node.peers.Call(nodes[i], request); });
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (replies[i].ok() && replies[i]->no_launcher()) {
      return absl::FailedPreconditionError(
          absl::StrFormat("node '%s' no longer has a `ptcctl run` for the job", nodes[i]));
    }
  }
  return absl::OkStatus();
}

// Fails with FailedPrecondition or NotFound if the job cannot go back.
absl::Status CheckUsable(const Node& node, const v1::JobRecord& job,
                         const v1::RollbackRecord& rollback) {
  if (rollback.attempts() >= kMaxAttempts) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%d rescales to there have failed, as `ptcctl job history` shows", rollback.attempts()));
  }
  PTC_RETURN_IF_ERROR(node.catalog.CheckFree(job.name(), rollback.devices()));
  PTC_ASSIGN_OR_RETURN(const std::vector<Device> ranks, ParseDevices(rollback.devices()));
  const absl::Time limit = absl::Now() + kRestartTime;
  while (true) {
    absl::Status status = CheckLaunchers(node, job, NodesOf(ranks));
    if (!absl::IsFailedPrecondition(status) || absl::Now() > limit) return status;
    absl::SleepFor(absl::Milliseconds(100));
  }
}

v1::RescaleRequest RequestFor(const v1::JobRecord& job, const v1::RollbackRecord& rollback) {
  v1::RescaleRequest request;
  request.set_job(job.name());
  request.set_mesh(rollback.mesh());
  request.set_devices(rollback.devices());
  request.set_placement(v1::RescaleRequest::FIXED);
  return request;
}

// Begins the way back if `usable` is OK, and otherwise fails the job. Returns what it has done.
std::string Decide(JobCatalog::Edit& edit, const absl::Status& usable) {
  v1::GenerationRecord& generation = *edit.record.mutable_generation();
  const v1::RollbackRecord rollback = generation.rollback();
  std::string story = absl::StrFormat("the workers of rescale %d could not make a step (%s)",
                                      rollback.operation(), generation.launch().crash());
  if (!usable.ok()) {
    absl::StrAppendFormat(&story, ", and the job has failed, since it cannot go back to %s: %s",
                          rollback.devices(), usable.message());
    generation.clear_rollback();
    generation.mutable_launch()->set_failed(true);
    generation.mutable_launch()->set_crash(story);
    return story;
  }
  absl::StrAppendFormat(&story, ", so the job goes back to %s on %s", rollback.mesh(),
                        rollback.devices());
  // It stays due, so that it is tried again if this rescale fails.
  generation.mutable_rollback()->set_attempts(rollback.attempts() + 1);
  edit.record.clear_crashes();
  BeginRecovery(edit, RequestFor(edit.record, rollback), story);
  edit.record.mutable_rescale()->set_spec_hash(rollback.spec_hash());
  return story;
}

}  // namespace

std::optional<v1::RollbackRecord> PlanRollback(const v1::JobRecord& job,
                                               absl::Span<const Device> ranks) {
  const v1::GenerationRecord& old = job.generation();
  const v1::RescaleRecord& rescale = job.rescale();
  if (rescale.recovery() || ranks.empty() || HasEnded(job)) return std::nullopt;
  v1::RollbackRecord rollback;
  if (MayRollBack(job)) {
    // The placement that is being left has not proved itself either.
    rollback = old.rollback();
    rollback.clear_due();
    rollback.clear_attempts();
  } else if (job.started() && !old.launch().rendezvous().empty() && !AwaitsRestart(job)) {
    rollback.set_mesh(old.mesh());
    rollback.set_devices(old.devices());
    rollback.set_spec_hash(job.spec_hash());
  } else {
    return std::nullopt;
  }
  if (rollback.mesh() == rescale.request().mesh() && rollback.devices() == ToString(ranks) &&
      rollback.spec_hash() == rescale.spec_hash()) {
    return std::nullopt;
  }
  rollback.set_operation(rescale.number());
  return rollback;
}

bool AwaitsFirstStep(const v1::JobRecord& job, const v1::Operation& operation) {
  if (job.has_rescale()) return job.rescale().recovery() && !operation.workers_failure().empty();
  const v1::RollbackRecord& rollback = job.generation().rollback();
  // An older daemon shows a first step only by timing the pause.
  return MayRollBack(job) && rollback.launched() && !HasEnded(job) &&
         operation.id() == OperationId(job, rollback.operation()) && !operation.has_pause_seconds();
}

absl::Status RollBack(const Node& node, LocalJob& job, int64_t term) {
  const JobView::Record seen = job.view().record();
  const v1::RollbackRecord& rollback = seen->generation().rollback();
  if (!rollback.due()) return absl::OkStatus();
  const absl::Status usable = CheckUsable(node, *seen, rollback);
  if (!absl::IsFailedPrecondition(usable) && !absl::IsNotFound(usable)) PTC_RETURN_IF_ERROR(usable);

  std::string story;
  const auto decide = [&](JobCatalog::Edit& edit) -> absl::Status {
    story.clear();
    const v1::GenerationRecord& generation = edit.record.generation();
    if (generation.number() != seen->generation().number() || !generation.rollback().due() ||
        edit.record.has_rescale()) {
      return absl::OkStatus();
    }
    PTC_ASSIGN_OR_RETURN(const std::optional<v1::Operation> undone,
                         node.catalog.GetFinished(seen->uid(), rollback.operation()));
    story = Decide(edit, usable);
    if (undone) {
      edit.finished.emplace().set_number(rollback.operation());
      *edit.finished->mutable_operation() = *undone;
      edit.finished->mutable_operation()->set_workers_failure(story);
    }
    return absl::OkStatus();
  };
  // If another job has claimed the devices meanwhile, this fails, and the next call finds that out.
  PTC_RETURN_IF_ERROR(job.Update(decide, term));
  if (!story.empty()) spdlog::warn("job '{}': {}", seen->name(), story);
  return absl::OkStatus();
}

}  // namespace ptc
