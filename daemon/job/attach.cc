// How an attachment begins.
#include "absl/strings/str_format.h"
#include "daemon/job/attachment.h"
#include "daemon/job/transitions.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

absl::Status CheckPlacement(const v1::JobRecord& job, const std::string& node, int rank) {
  PTC_ASSIGN_OR_RETURN(const std::vector<Device> ranks, ParseDevices(job.generation().devices()));
  if (ranks.empty()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("job '%s' is suspended; rescale it onto some devices", job.name()));
  }
  if (rank < 0 || rank >= ranks.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("job '%s' has no rank %d: its mesh %s has ranks 0 to %d", job.name(), rank,
                        job.generation().mesh(), ranks.size() - 1));
  }
  if (ranks[rank].node != node) {
    return absl::FailedPreconditionError(
        absl::StrFormat("rank %d of job '%s' is placed on node '%s', and this is node '%s'", rank,
                        job.name(), ranks[rank].node, node));
  }
  return absl::OkStatus();
}

bool IsMoving(const v1::JobRecord& job) {
  return job.rescale().operation().state() == v1::Operation::MOVING;
}

// Enters `rank` into the generation of `record`. If it has been there before, opens the next one
// instead, and returns false.
absl::StatusOr<bool> Enter(const Node& node, LocalJob& job, const v1::JobRecord& record, int rank,
                           bool may_restart) {
  const int64_t generation = record.generation().number();
  PTC_RETURN_IF_ERROR(CheckPlacement(record, node.name, rank));
  PTC_ASSIGN_OR_RETURN(bool first, node.catalog.MarkAttached(record, node.name, rank));
  PTC_ASSIGN_OR_RETURN(const bool false_start, node.catalog.IsFalseStart(record));
  // If a launch dies with only some ranks attached, the others join its generation next time, only
  // to be fenced by the first. That could repeat for ever, so after two in a row all start anew.
  if (may_restart && false_start && record.generation().after_false_start()) first = false;
  if (first && record.started()) return true;
  if (!first && !may_restart) {
    return absl::AbortedError(
        absl::StrFormat("rank %d has attached in generation %d of job '%s' before; unset "
                        "PTC_GENERATION to restart the job",
                        rank, generation, record.name()));
  }
  // The last worker's final save should not be lost to its successor's haste.
  if (!first) job.sealer().Flush(absl::Seconds(10));
  const auto change = [&](JobCatalog::Edit& edit) {
    edit.record.set_started(true);
    if (!first && edit.record.generation().number() == generation && !IsMoving(edit.record)) {
      Restart(edit);
      edit.record.mutable_generation()->set_after_false_start(false_start);
    }
    return absl::OkStatus();
  };
  PTC_RETURN_IF_ERROR(job.Update(change));
  if (!first) spdlog::info("job '{}': rank {} has restarted", record.name(), rank);
  return first;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Attachment>> Attach(JobTable& jobs, const std::string& name,
                                                   std::optional<int> rank,
                                                   std::optional<int64_t> generation,
                                                   const Patience& patience) {
  PTC_RETURN_IF_ERROR(CheckName("job", name));
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> job, jobs.Refresh(name));
  std::unique_ptr<Attachment> attachment;
  const auto attach = [&](const v1::JobRecord& record) -> absl::Status {
    if (generation > record.generation().number()) {
      return absl::AbortedError(absl::StrFormat(
          "generation %d of job '%s' will not begin: its rescale failed", *generation, name));
    }
    if (rank && generation) PTC_RETURN_IF_ERROR(CheckCurrent(record, *generation));
    PTC_ASSIGN_OR_RETURN(const Spec spec, job->view().spec(record.spec_hash()));
    PTC_ASSIGN_OR_RETURN(Mesh mesh, ParseMesh(spec, record.generation().mesh()));
    if (rank) {
      PTC_ASSIGN_OR_RETURN(const bool entered,
                           Enter(jobs.node(), *job, record, *rank, !generation));
      if (!entered) return absl::OkStatus();
    }
    attachment = std::make_unique<Attachment>(jobs, job, record, spec, std::move(mesh), rank);
    return absl::OkStatus();
  };
  const std::string what = generation ? absl::StrFormat("generation %d to begin", *generation)
                                      : "a rescale of the job to end";
  PTC_RETURN_IF_ERROR(job->view().Await(
      patience, what, [&](const v1::JobRecord& record) -> std::optional<absl::Status> {
        if (generation && MayBegin(record, *generation)) return std::nullopt;
        if (rank && IsMoving(record)) return std::nullopt;
        absl::Status status = attach(record);
        if (status.ok() && attachment == nullptr) return std::nullopt;
        return status;
      }));
  return attachment;
}

}  // namespace ptc
