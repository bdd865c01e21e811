#include "daemon/job/rescale.h"

#include <algorithm>
#include <map>

#include "absl/time/clock.h"
#include "daemon/cluster/membership.h"
#include "daemon/job/fan_out.h"
#include "daemon/job/inventory.h"
#include "daemon/job/transitions.h"
#include "daemon/transport/peer_client.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

constexpr absl::Duration kPollTime = absl::Milliseconds(50);
// For how long a node that is alive may fail to answer during the transfer.
constexpr absl::Duration kSilenceLimit = absl::Seconds(30);

absl::Duration AllowedTime(const v1::RescaleRequest& request) {
  return absl::Seconds(request.deadline().seconds()) +
         absl::Nanoseconds(request.deadline().nanos());
}

v1::Operation& OperationOf(JobCatalog::Edit& edit) {
  return *edit.record.mutable_rescale()->mutable_operation();
}

// What one node receives.
struct Delivery {
  std::string node;
  // Its transfers are cleared once the node has them.
  v1::PrefetchRequest request;
  v1::PrefetchReply progress;
  absl::Status status;
  absl::Time last_answer = absl::Now();
};

std::vector<Delivery> Deliveries(const RescalePlan& planned, int64_t operation) {
  std::vector<Delivery> deliveries(planned.plan.nodes.size());
  for (const Transfer& transfer : planned.plan.transfers) {
    Delivery& delivery = deliveries[transfer.receiver];
    if (delivery.node.empty()) {
      delivery.node = planned.plan.nodes[transfer.receiver].name;
      *delivery.request.mutable_snapshot() = planned.snapshot;
      delivery.request.set_operation(operation);
    }
    v1::PrefetchRequest::Transfer& out = *delivery.request.add_transfers();
    out.set_source(planned.plan.nodes[transfer.source].name);
    out.set_relayed(transfer.relayed);
    ToProto(BoxOf(*planned.manifest, transfer.region), *out.mutable_box());
  }
  std::erase_if(deliveries, [](const Delivery& delivery) { return delivery.node.empty(); });
  return deliveries;
}

}  // namespace

Rescale::Rescale(JobTable& jobs, std::shared_ptr<LocalJob> job, const v1::JobRecord& record,
                 int64_t term, const absl::Notification& closing)
    : jobs_(jobs),
      node_(jobs.node()),
      job_(std::move(job)),
      number_(record.rescale().number()),
      request_(record.rescale().request()),
      term_(term),
      closing_(closing),
      deadline_(absl::Now() + AllowedTime(request_)) {}

void Rescale::Run() {
  const absl::Status status = Drive();
  if (status.ok()) return;
  const absl::Status recorded = Update([&](JobCatalog::Edit& edit) {
    // Cancelled is for what a user has asked for.
    FailRescale(edit,
                absl::IsCancelled(status) ? absl::UnavailableError(status.message()) : status);
    return absl::OkStatus();
  });
  if (recorded.ok()) {
    spdlog::warn("job '{}': the rescale failed: {}", request_.job(), std::string(status.message()));
  }
}

absl::Status Rescale::CheckRunning() const {
  if (closing_.HasBeenNotified()) {
    return absl::UnavailableError("its coordinator, node '" + node_.name + "', shut down");
  }
  if (job_->view().deleted() || job_->view().record()->rescale().number() != number_) {
    return absl::AbortedError("the rescale has ended");
  }
  return absl::OkStatus();
}

absl::Status Rescale::Update(absl::FunctionRef<absl::Status(JobCatalog::Edit&)> change) {
  const auto guarded = [&](JobCatalog::Edit& edit) {
    return edit.record.rescale().number() == number_ ? change(edit)
                                                     : absl::AbortedError("the rescale has ended");
  };
  return job_->Update(guarded, term_);
}

absl::Status Rescale::Drive() {
  PTC_RETURN_IF_ERROR(Update([&](JobCatalog::Edit& edit) {
    if (edit.record.rescale().term() != 0) {
      return absl::UnavailableError("its coordinator was lost; nothing changed, so try again");
    }
    edit.record.mutable_rescale()->set_term(term_);
    return absl::OkStatus();
  }));
  PTC_ASSIGN_OR_RETURN(spec_, job_->view().spec(job_->view().record()->rescale().spec_hash()));
  std::string note;
  if (!request_.has_step()) {
    PTC_ASSIGN_OR_RETURN(note, StopWorkers());
  }

  // From here on no snapshot commits, so the start snapshot and its holders stay as they are.
  const absl::Time frozen = absl::Now();
  PTC_RETURN_IF_ERROR(Update([&](JobCatalog::Edit& edit) {
    OperationOf(edit).set_state(v1::Operation::MOVING);
    if (!note.empty()) OperationOf(edit).add_notes(note);
    return absl::OkStatus();
  }));
  PTC_ASSIGN_OR_RETURN(const RescalePlan planned,
                       MakePlan(node_, job_->view(), *job_->view().record(), spec_, request_));
  const absl::Time moving = absl::Now();
  PTC_ASSIGN_OR_RETURN(const int64_t moved_bytes, Move(planned));
  const absl::Duration transfer_time = absl::Now() - moving;

  const std::vector<std::string> nodes = NodesOf(planned.plan.ranks);
  PTC_RETURN_IF_ERROR(node_.membership.CheckAlive(nodes));
  PTC_ASSIGN_OR_RETURN(const Mesh mesh, ParseMesh(spec_, request_.mesh()));
  PTC_RETURN_IF_ERROR(Update([&](JobCatalog::Edit& edit) {
    v1::Operation& operation = OperationOf(edit);
    *operation.mutable_plan() = ToProto(planned.plan);
    operation.set_moved_bytes(moved_bytes);
    operation.set_transfer_seconds(absl::ToDoubleSeconds(transfer_time));
    operation.set_switch_seconds(absl::ToDoubleSeconds(absl::Now() - stopped_.value_or(frozen)));
    CommitRescale(edit, mesh, planned.plan.ranks);
    // This node may be about to be taken away.
    edit.resign = std::ranges::count(nodes, node_.name) == 0;
    return absl::OkStatus();
  }));
  spdlog::info("job '{}' is now {} on {}; {} bytes moved", request_.job(), request_.mesh(),
               ToString(planned.plan.ranks), moved_bytes);
  return absl::OkStatus();
}

void Rescale::Prepare() {
  // The latest snapshot is only a guide to the one that will move, so no failure counts here.
  const JobView::Record record = job_->view().record();
  const absl::StatusOr<RescalePlan> guess = MakePlan(node_, job_->view(), *record, spec_, request_);
  if (!guess.ok()) return;
  const absl::Time limit = deadline_ - AllowedTime(request_) * 3 / 4;
  FanOut(guess->plan.nodes.size(), [&](size_t i) {
    v1::PrepareRequest request;
    *request.mutable_job() = RefOf(*record);
    request.set_operation(number_);
    request.set_receive_bytes(guess->plan.nodes[i].receive_bytes);
    while (request.receive_bytes() > 0 && CheckRunning().ok() && absl::Now() < limit) {
      const auto reply = node_.peers.Call(guess->plan.nodes[i].name, request);
      if (!reply.ok() || reply->ready()) break;
      absl::SleepFor(kPollTime);
    }
  });
}

absl::StatusOr<Workforce> Rescale::AskWorkers(bool hold) {
  const JobView::Record record = job_->view().record();
  PTC_ASSIGN_OR_RETURN(const auto devices, ParseDevices(record->generation().devices()));
  const std::vector<std::string> nodes = NodesOf(devices);
  v1::WorkersRequest request;
  *request.mutable_job() = RefOf(*record);
  request.set_operation(number_);
  request.set_hold(hold);
  std::vector<absl::StatusOr<v1::WorkersReply>> replies(nodes.size());
  FanOut(nodes.size(), [&](size_t i) { replies[i] = node_.peers.Call(nodes[i], request); });

  Workforce workforce;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (replies[i].ok()) {
      workforce.Add(*replies[i]);
    } else if (absl::IsFailedPrecondition(node_.membership.CheckAlive({nodes[i]}))) {
      workforce.dead_node = nodes[i];
    } else {
      workforce.silence = std::string(replies[i].status().message());
    }
  }
  // The record must be at least as new as the answers.
  PTC_RETURN_IF_ERROR(jobs_.Refresh(record->name()).status());
  PTC_RETURN_IF_ERROR(CheckRunning());
  return workforce;
}

absl::StatusOr<std::string> Rescale::StopWorkers() {
  enum class Phase { kUnprepared, kHolding, kAgreed };
  Phase phase = Phase::kUnprepared;
  std::optional<absl::Time> held;
  while (true) {
    if (phase == Phase::kHolding && !held) held = absl::Now();
    PTC_ASSIGN_OR_RETURN(const Workforce workforce, AskWorkers(phase == Phase::kHolding));
    if (workforce.total.has_stopped_step()) {
      stopped_ = absl::Now() - absl::Seconds(workforce.total.stopped_seconds());
    }
    const JobView::Record record = job_->view().record();
    PTC_ASSIGN_OR_RETURN(StopVerdict verdict,
                         JudgeStop(*record, workforce, absl::Now() >= deadline_));
    if (verdict.go_on) return std::move(verdict.note);

    if (phase == Phase::kAgreed || !workforce.silence.empty() || workforce.total.attached() == 0) {
      job_->view().AwaitChange(record, kPollTime);
    } else if (phase == Phase::kUnprepared) {
      Prepare();
      phase = Phase::kHolding;
    } else {
      PTC_RETURN_IF_ERROR(Update([&](JobCatalog::Edit& edit) {
        // The stop must reach every node while it still holds its ranks.
        if (absl::Now() > *held + StopGate::kHoldLimit / 2) {
          return absl::UnavailableError("the ranks could not agree on a step in time; try again");
        }
        PublishStop(edit.record, workforce.NextStep());
        return absl::OkStatus();
      }));
      phase = Phase::kAgreed;
    }
  }
}

absl::StatusOr<int64_t> Rescale::Move(const RescalePlan& planned) {
  std::vector<Delivery> deliveries = Deliveries(planned, number_);
  absl::Time reported = absl::Now();
  while (true) {
    PTC_RETURN_IF_ERROR(CheckRunning());
    FanOut(deliveries.size(), [&](size_t i) {
      Delivery& delivery = deliveries[i];
      if (delivery.progress.done()) return;
      const auto reply = node_.peers.Call(delivery.node, delivery.request);
      delivery.status = reply.status();
      if (!reply.ok()) return;
      delivery.request.clear_transfers();
      delivery.progress = *reply;
      delivery.last_answer = absl::Now();
    });
    bool done = true;
    int64_t moved_bytes = 0;
    for (const Delivery& delivery : deliveries) {
      if (absl::IsUnavailable(delivery.status) &&
          absl::Now() < delivery.last_answer + kSilenceLimit) {
        PTC_RETURN_IF_ERROR(node_.membership.CheckAlive({delivery.node}));
        absl::SleepFor(kPollTime);
      } else {
        PTC_RETURN_IF_ERROR(WithContext(delivery.status, "the transfer failed"));
      }
      done &= delivery.progress.done();
      moved_bytes += delivery.progress.moved_bytes();
    }
    if (done) return moved_bytes;
    if (absl::Now() < reported + absl::Milliseconds(500)) continue;
    reported = absl::Now();
    PTC_RETURN_IF_ERROR(Update([&](JobCatalog::Edit& edit) {
      *OperationOf(edit).mutable_plan() = ToProto(planned.plan);
      OperationOf(edit).set_moved_bytes(moved_bytes);
      return absl::OkStatus();
    }));
  }
}

}  // namespace ptc
