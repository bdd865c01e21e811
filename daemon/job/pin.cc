#include "daemon/job/pin.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "daemon/cluster/membership.h"
#include "daemon/job/transitions.h"
#include "ptc/status.h"

namespace ptc {
namespace {

absl::Status DropPins(LocalJob& job, absl::FunctionRef<bool(const v1::PinRecord&)> dropped) {
  return job.Update([&](JobCatalog::Edit& edit) {
    auto& pins = *edit.record.mutable_pins();
    pins.erase(std::remove_if(pins.begin(), pins.end(), dropped), pins.end());
    return absl::OkStatus();
  });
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
    : job_(std::move(job)) {
  record_.set_id(RandomId().substr(0, 16));
  record_.set_purpose(purpose);
  record_.set_node(node.name);
  job_->SetPinHeld(id(), true);
}

absl::StatusOr<std::unique_ptr<Pin>> Pin::Take(const Node& node, std::shared_ptr<LocalJob> job,
                                               std::optional<SnapshotId> id,
                                               v1::PinRecord::Purpose purpose) {
  std::unique_ptr<Pin> pin(new Pin(node, std::move(job), purpose));
  PTC_RETURN_IF_ERROR(pin->job_->Update([&](JobCatalog::Edit& edit) -> absl::Status {
    if (purpose == v1::PinRecord::COPYING && IsMoving(edit.record)) {
      return absl::AbortedError("a rescale is moving the job's state");
    }
    PTC_ASSIGN_OR_RETURN(*pin->record_.mutable_snapshot(), FindPinnable(edit.record, id));
    *edit.record.add_pins() = pin->record_;
    return CheckReadLimit(edit.record);
  }));
  return pin;
}

absl::StatusOr<std::unique_ptr<Pin>> Pin::Reserve(const Node& node, std::shared_ptr<LocalJob> job,
                                                  const v1::SnapshotRecord& snapshot) {
  std::unique_ptr<Pin> pin(new Pin(node, std::move(job), v1::PinRecord::READING));
  *pin->record_.mutable_snapshot() = snapshot;
  PTC_RETURN_IF_ERROR(pin->job_->Update([&](JobCatalog::Edit& edit) {
    if (snapshot.generation() == 0) {
      if (edit.record.has_rescale()) return absl::AbortedError("the job is being rescaled");
      edit.record.set_last_generation(edit.record.last_generation() + 1);
      pin->record_.mutable_snapshot()->set_generation(edit.record.last_generation());
    }
    *edit.record.add_pins() = pin->record_;
    return absl::OkStatus();
  }));
  return pin;
}

Pin::~Pin() {
  job_->SetPinHeld(id(), false);
  DropPins(*job_, [&](const v1::PinRecord& pin) { return pin.id() == id(); }).IgnoreError();
}

absl::Status DropStalePins(const Node& node, LocalJob& job) {
  const JobView::Record record = job.view().record();
  if (record->pins().empty()) return absl::OkStatus();
  PTC_ASSIGN_OR_RETURN(const auto alive, node.membership.AliveNodes());
  std::set<std::string> stale;
  for (const v1::PinRecord& pin : record->pins()) {
    if (pin.node() == node.name ? !job.PinHeld(pin.id()) : !alive.contains(pin.node())) {
      stale.insert(pin.id());
    }
  }
  if (stale.empty()) return absl::OkStatus();
  return DropPins(job, [&](const v1::PinRecord& pin) { return stale.contains(pin.id()); });
}

}  // namespace ptc
