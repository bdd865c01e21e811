#include "daemon/job/local_job.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/job/transitions.h"
#include "daemon/store/arena.h"
#include "ptc/byte_size.h"
#include "ptc/status.h"

namespace ptc {

LocalJob::LocalJob(const Node& node, JobCatalog::Stored stored, std::vector<StoredPart> adopted)
    : node_(node),
      uid_(stored.record.uid()),
      view_(node.catalog, std::move(stored)),
      sealer_(node, view_),
      committer_(node, view_),
      receiver_(node, view_, store_),
      loader_(node, store_) {
  for (StoredPart& part : adopted) store_.Add(std::move(part)).IgnoreError();  // Labelled already.
  gate_.Update(*view_.record());
  Tidy();
}

void LocalJob::Apply(JobCatalog::Stored stored) {
  view_.Set(std::move(stored), [this](const v1::JobRecord& job) {
    gate_.Update(job);
    Tidy(&job);
  });
}

void LocalJob::ApplyDeletion() {
  view_.SetDeleted();
  Tidy();
}

absl::Status LocalJob::Update(absl::FunctionRef<absl::Status(JobCatalog::Edit&)> change,
                              int64_t term) {
  PTC_ASSIGN_OR_RETURN(JobCatalog::Stored stored,
                       node_.catalog.Update(*view_.record(), change, term));
  Apply(std::move(stored));
  return absl::OkStatus();
}

void LocalJob::SetPinHeld(const std::string& id, bool held) {
  absl::MutexLock lock(&mutex_);
  if (held) {
    held_pins_.insert(id);
  } else {
    held_pins_.erase(id);
  }
}

bool LocalJob::PinHeld(const std::string& id) const {
  absl::MutexLock lock(&mutex_);
  return held_pins_.contains(id);
}

LocalJob::~LocalJob() {
  receiver_.Stop();
  if (view_.deleted()) Tidy();
}

void LocalJob::Tidy() {
  // With an older record, this could drop what a rescale that it does not know has just brought.
  view_.WhileUnchanged([this](const v1::JobRecord* job) { Tidy(job); });
}

void LocalJob::Tidy(const v1::JobRecord* job) {
  if (job == nullptr) {
    store_.Retain([](SnapshotId) { return false; }, absl::InfiniteFuture());
    node_.arena.KeepSpares(uid_, 0);
    return;
  }
  absl::MutexLock lock(&mutex_);
  if (std::exchange(generation_, job->generation().number()) != job->generation().number()) {
    part_bytes_.clear();
    const auto devices = ParseDevices(job->generation().devices());
    local_ranks_ = devices.ok() ? std::ranges::count(*devices, node_.name, &Device::node) : 0;
  }
  // A rank writes one block while the one before may still wait for its commit.
  node_.arena.KeepSpares(uid_, 2 * local_ranks_ + (job->has_rescale() ? 1 : 0));
  store_.Retain([&](SnapshotId id) { return MustKeep(*job, node_.name, id, users_ > 0); },
                absl::Now());
  if (users_ == 0) DropExtras(*job);
}

bool LocalJob::DropExtras(const v1::JobRecord& job) {
  if (job.has_rescale()) return false;  // Its plan may count on them.
  bool dropped = false;
  for (const v1::SnapshotRecord& kept : job.snapshots()) {
    dropped |= store_.DropExtras({kept.generation(), kept.step()}, kept.placed_by());
  }
  return dropped;
}

bool LocalJob::DropExtras() {
  bool dropped = false;
  view_.WhileUnchanged([&](const v1::JobRecord* job) { dropped = job && DropExtras(*job); });
  return dropped;
}

absl::Status LocalJob::DeclarePart(int64_t generation, int rank, int64_t size_bytes) {
  absl::MutexLock lock(&mutex_);
  if (generation != generation_) return absl::OkStatus();
  int64_t snapshot_bytes = size_bytes;
  for (const auto& [other, bytes] : part_bytes_) snapshot_bytes += other == rank ? 0 : bytes;
  if (2 * snapshot_bytes > node_.arena.capacity_bytes()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the arena of node '%s' is too small: a snapshot of its ranks takes %s, two must fit, and "
        "--memory is %s",
        node_.name, FormatBytes(snapshot_bytes), FormatBytes(node_.arena.capacity_bytes())));
  }
  part_bytes_[rank] = size_bytes;
  return absl::OkStatus();
}

LocalJob::Lead LocalJob::LeadOf(const v1::JobRecord& job, int rank) const {
  std::map<int, int> saves = store_.CountByRank([&](SnapshotId id) { return MayCommit(job, id); });
  Lead lead{.saves = saves[rank]};
  absl::MutexLock lock(&mutex_);
  const auto own = part_bytes_.find(rank);
  if (own == part_bytes_.end()) return lead;
  // A generation's first commit need not free anything.
  const int needed = job.generation().committed_steps().empty() ? 2 : 1;
  // Ranks that have yet to save are taken to be like this one.
  lead.owed_bytes = (local_ranks_ - std::ssize(part_bytes_)) * needed * own->second;
  for (const auto& [other, bytes] : part_bytes_) {
    if (other != rank) lead.owed_bytes += std::max(0, needed - saves[other]) * bytes;
  }
  return lead;
}

int64_t LocalJob::CommittedBytes() const {
  const JobView::Record job = view_.record();
  return store_.SizeBytes([&](SnapshotId id) {
    return !MayCommit(*job, id) && MustKeep(*job, node_.name, id, users_ > 0);
  });
}

}  // namespace ptc
