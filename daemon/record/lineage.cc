#include "daemon/record/lineage.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/base/runtime.h"

namespace ptc {
namespace {

const v1::GenerationRecord* Remembered(const v1::JobRecord& job, int64_t number) {
  if (job.generation().number() == number) return &job.generation();
  const auto& past = job.past_generations();
  const auto found = std::ranges::find(past, number, &v1::GenerationRecord::number);
  return found == past.end() ? nullptr : &*found;
}

// A record names only its last few generations.
bool HasForgotten(const v1::JobRecord& job, int64_t number) {
  return !job.past_generations().empty() && number < job.past_generations(0).number();
}

int64_t LastStep(const v1::GenerationRecord& generation) {
  return generation.committed_steps().empty() ? -1 : *generation.committed_steps().rbegin();
}

const v1::SnapshotRecord& Latest(const v1::JobRecord& job) {
  return job.snapshots().empty() ? v1::SnapshotRecord::default_instance()
                                 : *job.snapshots().rbegin();
}

// Never falls from one write of a record to the next. The count of edits comes last, since a node
// that does not know of a restore raises it too.
auto Progress(const v1::JobRecord& job) {
  return std::tuple(job.generation().number(), LastStep(job.generation()), Latest(job).placed_by(),
                    job.datasets_size(), job.edits());
}

// With `restored`, a generation that `job` has forgotten may belong to another history, so it
// counts only if `job` has got at least as far.
bool Includes(const v1::JobRecord& job, const v1::JobRecord& other, bool restored) {
  if (job.resolutions() != other.resolutions()) return job.resolutions() > other.resolutions();
  if (restored && HasForgotten(job, other.generation().number()) &&
      Latest(job).step() < Latest(other).step()) {
    return false;
  }
  return HasPassed(job, other) && Progress(job) >= Progress(other);
}

}  // namespace

Lineage Compare(const StoredJob& known, const StoredJob& found) {
  const bool restored =
      known.record.write_backs() != found.record.write_backs() || found.revision < known.revision;
  const bool includes_known = Includes(found.record, known.record, restored);
  if (includes_known && found.order() >= known.order()) return Lineage::kCurrent;
  if (Includes(known.record, found.record, /*restored=*/true)) return Lineage::kOutdated;
  return includes_known ? Lineage::kOvertaken : Lineage::kDiverged;
}

absl::Status CountEdit(const v1::JobRecord& before, v1::JobRecord& after) {
  after.set_edits(before.edits() + 1);
  if (after.generation().number() != before.generation().number()) NameGeneration(after);
  if (Includes(after, before, /*restored=*/false)) return absl::OkStatus();
  return absl::InternalError("an edit would turn back the record of job '" + before.name() + "'");
}

void NameGeneration(v1::JobRecord& job) { job.mutable_generation()->set_id(RandomBits()); }

bool HasPassed(const v1::JobRecord& job, const v1::JobRecord& other) {
  const v1::GenerationRecord& theirs = other.generation();
  const v1::GenerationRecord* ours = Remembered(job, theirs.number());
  if (ours == nullptr) return HasForgotten(job, theirs.number());
  return ours->id() == theirs.id() && LastStep(*ours) >= LastStep(theirs);
}

bool DisagreeOn(const v1::JobRecord& a, const v1::JobRecord& b, int64_t generation) {
  const v1::GenerationRecord* in_a = Remembered(a, generation);
  const v1::GenerationRecord* in_b = Remembered(b, generation);
  return in_a != nullptr && in_b != nullptr && in_a->id() != in_b->id();
}

void Supersede(v1::JobRecord& job, const v1::JobRecord& other) {
  job.set_write_backs(std::max(job.write_backs(), other.write_backs()) + 1);
  job.set_last_operation(std::max(job.last_operation(), other.last_operation()));
  // A rescale under way opens the last number, and its workers may have been told it.
  if (job.has_rescale()) return;
  job.set_last_generation(std::max(job.last_generation(), other.last_generation()) +
                          kGenerationsSkipped);
}

void NoteRestore(v1::JobRecord& job) {
  constexpr char kRestoredNote[] =
      "the catalog was restored, and the nodes put back what it had lost";
  std::string& recovery = *job.mutable_generation()->mutable_recovery();
  if (absl::StrContains(recovery, kRestoredNote)) return;
  absl::StrAppend(&recovery, recovery.empty() ? "" : "; ", kRestoredNote);
}

}  // namespace ptc
