#include "daemon/job/receiver.h"

#include "daemon/base/fault_point.h"
#include "daemon/job/source_check.h"
#include "daemon/job/transitions.h"
#include "daemon/store/arena.h"
#include "ptc/status.h"

namespace ptc {
namespace {

absl::Status Ended() { return absl::AbortedError("the transfer is no longer wanted"); }

}  // namespace

bool Receiver::Purpose::StillHolds(const v1::JobRecord* job) const {
  if (job == nullptr) return false;
  return pin.empty() ? job->rescale().number() == operation : HasPin(*job, pin);
}

void Receiver::Stop() {
  interrupted_ = true;
  if (thread_.joinable()) thread_.join();
}

bool Receiver::Prepare(const v1::PrepareRequest& request) {
  if (request.receive_bytes() == 0) return true;
  absl::MutexLock lock(&mutex_);
  if (request.operation() > prepared_) {
    prepared_ = request.operation();
    node_.arena.Warm(request.job().uid(), request.receive_bytes());
  }
  const std::vector<std::string> sources(request.sources().begin(), request.sources().end());
  const bool connected = node_.transport.Connect(sources, request.receive_bytes());
  return connected && !node_.arena.Warming(request.job().uid());
}

absl::StatusOr<v1::PrefetchReply> Receiver::Prefetch(const v1::PrefetchRequest& request) {
  const Purpose purpose{request.operation(), request.pin(), request.attempt()};
  if (!purpose.StillHolds(view_.record().get())) return Ended();
  absl::MutexLock lock(&mutex_);
  const auto is_new = [&] {
    return purpose.operation != started_.operation || purpose.pin != started_.pin ||
           purpose.attempt > started_.attempt;
  };
  if (!request.transfers().empty() && is_new()) {
    PTC_RETURN_IF_ERROR(Interrupt());
    if (is_new()) PTC_RETURN_IF_ERROR(Start(purpose, request));
  } else if (request.discard() && purpose == started_) {
    PTC_RETURN_IF_ERROR(Discard());
    return v1::PrefetchReply();
  } else if (request.transfers().empty()) {
    const auto idle = [this] { return result_.has_value(); };
    mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Milliseconds(250));
  }
  if (purpose != started_) return absl::FailedPreconditionError("it restarted during the transfer");

  v1::PrefetchReply reply;
  reply.set_moved_bytes(moved_bytes_);
  reply.set_done(result_.has_value());
  if (!result_ || result_->ok()) return reply;
  if (!failed_source_.empty()) {
    reply.set_failed_source(failed_source_);
    reply.set_failure(std::string(result_->message()));
    return reply;
  }
  // As Unavailable it would pass for a failure of this call, which the coordinator repeats.
  return absl::IsUnavailable(*result_) ? absl::FailedPreconditionError(result_->message())
                                       : *result_;
}

absl::Status Receiver::Interrupt() {
  if (!result_) interrupted_ = true;
  const auto idle = [this] { return result_.has_value(); };
  if (mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Seconds(1))) return absl::OkStatus();
  return absl::UnavailableError("an earlier transfer has not ended yet");
}

absl::Status Receiver::Discard() {
  const Purpose purpose = started_;
  PTC_RETURN_IF_ERROR(Interrupt());
  const std::shared_ptr<Block> block = block_.lock();
  bool dropped = false;
  // Once the rescale has ended, others may count on the part.
  view_.WhileUnchanged([&](const v1::JobRecord* job) {
    dropped = purpose == started_ && purpose.StillHolds(job);
    if (dropped)
      store_.Drop(snapshot_, [&](const StoredPart& part) { return part.block == block; });
  });
  return dropped ? absl::OkStatus() : Ended();
}

absl::Status Receiver::Start(const Purpose& purpose, const v1::PrefetchRequest& request) {
  const bool rescaling = purpose.pin.empty();
  Fetch fetch{.snapshot = request.snapshot(),
              .inbox = rescaling ? &inbox_ : nullptr,
              .moved_bytes = &moved_bytes_,
              .use_gpu = rescaling};
  for (const v1::PrefetchRequest::Transfer& transfer : request.transfers()) {
    PTC_ASSIGN_OR_RETURN(TensorBox box, FromProto(transfer.box()));
    fetch.items.push_back(
        {transfer.source(), std::move(box), transfer.relayed(), transfer.bundle()});
  }
  fetch.proceed = [this, purpose] {
    const bool wanted = !interrupted_ && !view_.deleted();
    return wanted && purpose.StillHolds(view_.record().get()) ? absl::OkStatus() : Ended();
  };
  if (thread_.joinable()) thread_.join();
  started_ = purpose;
  result_.reset();
  block_.reset();
  interrupted_ = false;
  moved_bytes_ = 0;
  thread_ = std::thread(&Receiver::Run, this, purpose, std::move(fetch));
  return absl::OkStatus();
}

void Receiver::Run(const Purpose& purpose, const Fetch& fetch) {
  std::string blamed;
  // A rescale's sources serve many nodes each, so its coordinator checks them once for all.
  absl::StatusOr<StoredPart> part = purpose.pin.empty()
                                        ? RunFetch(fetch, node_.transport, node_.arena)
                                        : FetchChecked(node_, fetch, blamed);
  received_bytes_ += moved_bytes_;
  absl::Status status = part.status();
  if (part.ok()) {
    FaultPoint(purpose.pin.empty() ? "move.received" : "copy.received");
    part->brought_by = purpose.operation;
    view_.WhileUnchanged([&](const v1::JobRecord* job) {
      status = purpose.StillHolds(job) ? store_.Add(*part) : Ended();
    });
  }
  // A copy counts once it can be verified, but a rescale does not wait for that.
  const bool digest_first = !purpose.pin.empty();
  if (status.ok() && digest_first) store_.Digest(*part);
  {
    absl::MutexLock lock(&mutex_);
    failed_source_ = FailedSource(status).value_or(blamed);
    result_ = status;
    if (status.ok()) {
      snapshot_ = part->snapshot;
      block_ = part->block;
    }
  }
  if (status.ok() && !digest_first) store_.Digest(*part);
}

}  // namespace ptc
