#include "daemon/node/pin.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "daemon/cluster/membership.h"
#include "daemon/record/queries.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// Ends the part that `leaver`, which is this node or a dead one, has in a pin.
absl::Status Release(const Node& node, LocalJob& job, const std::string& id, bool shared,
                     const std::string& leaver) {
  return job.Update([&](JobCatalog::Edit& edit) -> absl::Status {
    if (shared && leaver == node.name) {
      // In this order: a local reader that comes after the check makes the edit start again.
      PTC_RETURN_IF_ERROR(node.catalog.RemoveReader(edit, id, leaver));
      if (job.PinHeld(id)) {
        edit.other_keys = {};
        return absl::OkStatus();
      }
    }
    const v1::PinRecord* pin = FindPin(edit.record(), id);
    if (pin == nullptr || pin->node() != leaver) return absl::OkStatus();
    std::optional<std::string> heir;
    if (shared) {
      // A dead node's key went with its lease, so one that is there is of a node that is back.
      const std::string except = leaver == node.name ? leaver : "";
      PTC_ASSIGN_OR_RETURN(heir, node.catalog.FindReader(edit, id, except));
    }
    edit.ReleasePin(id, heir);
    return absl::OkStatus();
  });
}

bool IsStale(const Node& node, const LocalJob& job, const v1::PinRecord& pin,
             const LiveNodes& live_nodes) {
  return pin.node() == node.name ? !job.PinHeld(pin.id()) : !live_nodes.contains(pin.node());
}

absl::StatusOr<v1::SnapshotRecord> FindPinnable(const v1::JobRecord& job,
                                                std::optional<SnapshotId> id) {
  if (!id) {
    if (const v1::SnapshotRecord* latest = FindSnapshot(job)) return *latest;
    return absl::NotFoundError(absl::StrFormat("job '%s' has no snapshot yet", job.name()));
  }
  for (const v1::SnapshotRecord& kept : job.snapshots()) {
    if (IdOf(kept) == id) return kept;
  }
  for (const v1::PinRecord& pin : job.pins()) {
    if (IdOf(pin.snapshot()) == id) return pin.snapshot();
  }
  return NoSuchSnapshot(job, id->step);
}

absl::Status CheckReadLimit(const v1::JobRecord& job) {
  std::set<SnapshotId> read;
  for (const v1::PinRecord& pin : job.pins()) {
    if (pin.purpose() == v1::PinRecord::READING) read.insert(IdOf(pin.snapshot()));
  }
  if (read.size() <= Pin::kMaxRead) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%d other snapshots of job '%s' are being read, which is the limit",
                      Pin::kMaxRead, job.name()));
}

}  // namespace

Pin::Pin(const Node& node, std::shared_ptr<LocalJob> job, v1::PinRecord::Purpose purpose)
    : node_(node), job_(std::move(job)) {
  record_.set_purpose(purpose);
  record_.set_node(node.name);
}

void Pin::Hold(const std::string& id) {
  if (!id.empty()) job_->SetPinHeld(id, true);
  if (!record_.id().empty()) job_->SetPinHeld(record_.id(), false);
  record_.set_id(id);
}

absl::Status Pin::AddTo(JobCatalog::Edit& edit) {
  if (!record_.shared()) {
    Hold(RandomId().substr(0, 16));
    return edit.AddPin(record_);
  }
  const Catalog::LeaseId lease = node_.membership.lease();
  if (lease == 0) return absl::UnavailableError("this node has not joined the cluster yet");
  Hold(absl::StrFormat("read-%d-%d", snapshot().generation(), snapshot().step()));
  JobCatalog::AddReader(edit, id(), node_.name, lease);
  return edit.AddPin(record_);
}

absl::StatusOr<std::unique_ptr<Pin>> Pin::Take(const Node& node, std::shared_ptr<LocalJob> job,
                                               std::optional<SnapshotId> id,
                                               v1::PinRecord::Purpose purpose) {
  std::unique_ptr<Pin> pin(new Pin(node, std::move(job), purpose));
  pin->record_.set_shared(purpose == v1::PinRecord::READING);
  bool found = false;
  const absl::Status status = pin->job_->Update([&](JobCatalog::Edit& edit) -> absl::Status {
    found = false;
    PTC_ASSIGN_OR_RETURN(*pin->record_.mutable_snapshot(), FindPinnable(edit.record(), id));
    found = true;
    PTC_RETURN_IF_ERROR(pin->AddTo(edit));
    return CheckReadLimit(edit.record());
  });
  // What is missing then is this node's lease, which callers must not take for the snapshot.
  if (found && absl::IsNotFound(status)) return absl::UnavailableError(status.message());
  PTC_RETURN_IF_ERROR(status);
  return pin;
}

absl::StatusOr<std::unique_ptr<Pin>> Pin::Reserve(const Node& node, std::shared_ptr<LocalJob> job,
                                                  const v1::SnapshotRecord& snapshot) {
  std::unique_ptr<Pin> pin(new Pin(node, std::move(job), v1::PinRecord::READING));
  *pin->record_.mutable_snapshot() = snapshot;
  PTC_RETURN_IF_ERROR(pin->job_->Update([&](JobCatalog::Edit& edit) -> absl::Status {
    if (snapshot.generation() == 0) {
      PTC_ASSIGN_OR_RETURN(const int64_t generation, edit.ReserveGeneration());
      pin->record_.mutable_snapshot()->set_generation(generation);
    }
    return pin->AddTo(edit);
  }));
  return pin;
}

Pin::~Pin() {
  const std::string held = id();
  if (held.empty()) return;
  Hold("");
  if (!Release(node_, *job_, held, record_.shared(), node_.name).ok()) node_.changes.Raise();
}

bool HasStalePins(const Node& node, const LocalJob& job, const v1::JobRecord& record) {
  const std::shared_ptr<const LiveNodes> live_nodes = node.membership.live_nodes();
  return std::ranges::any_of(record.pins(), [&](const v1::PinRecord& pin) {
    return IsStale(node, job, pin, *live_nodes);
  });
}

absl::Status DropStalePins(const Node& node, LocalJob& job) {
  const JobView::Record record = job.view().record();
  if (!HasStalePins(node, job, *record)) return absl::OkStatus();
  // A pin may be newer than the live nodes as they are known.
  PTC_ASSIGN_OR_RETURN(const auto live_nodes, node.membership.ReadLiveNodes());
  for (const v1::PinRecord& pin : record->pins()) {
    if (!IsStale(node, job, pin, *live_nodes)) continue;
    PTC_RETURN_IF_ERROR(Release(node, job, pin.id(), pin.shared(), pin.node()));
  }
  return absl::OkStatus();
}

}  // namespace ptc
