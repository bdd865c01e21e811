#include "daemon/job/receiver.h"

#include "daemon/transport/fetch.h"
#include "ptc/status.h"

namespace ptc {

void Receiver::Stop() {
  closing_ = true;
  if (thread_.joinable()) thread_.join();
}

v1::PrepareReply Receiver::Prepare(const v1::PrepareRequest& request) {
  absl::MutexLock lock(&mutex_);
  if (request.operation() > prepared_) {
    prepared_ = request.operation();
    node_.arena.Warm(request.job().uid(), request.receive_bytes());
  }
  v1::PrepareReply reply;
  reply.set_ready(!node_.arena.Warming(request.job().uid()));
  return reply;
}

absl::StatusOr<v1::PrefetchReply> Receiver::Prefetch(const v1::PrefetchRequest& request) {
  absl::MutexLock lock(&mutex_);
  const auto idle = [this] { return result_.has_value(); };
  if (request.transfers().empty()) {
    mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Milliseconds(250));
  } else if (request.operation() > started_) {
    // The transfer of an aborted rescale may still be ending.
    if (!mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Seconds(1))) {
      return absl::UnavailableError("an earlier transfer has not ended yet");
    }
    if (request.operation() > started_) PTC_RETURN_IF_ERROR(Start(request));
  }
  if (request.operation() != started_) {
    return absl::FailedPreconditionError("it restarted during the transfer");
  }
  if (result_ && absl::IsUnavailable(*result_)) {
    // As Unavailable it would pass for a failure of this call, which the coordinator repeats.
    return absl::FailedPreconditionError(result_->message());
  }
  if (result_) PTC_RETURN_IF_ERROR(*result_);
  v1::PrefetchReply reply;
  reply.set_done(result_.has_value());
  reply.set_moved_bytes(moved_bytes_);
  return reply;
}

absl::Status Receiver::Start(const v1::PrefetchRequest& request) {
  Fetch fetch{.snapshot = request.snapshot(), .inbox = &inbox_, .moved_bytes = &moved_bytes_, .use_gpu = true};
  for (const v1::PrefetchRequest::Transfer& transfer : request.transfers()) {
    PTC_ASSIGN_OR_RETURN(TensorBox box, FromProto(transfer.box()));
    fetch.items.push_back({transfer.source(), std::move(box), transfer.relayed()});
  }
  fetch.proceed = [this, operation = request.operation()] {
    if (closing_) return absl::UnavailableError("it is shutting down");
    if (view_.deleted() || view_.record()->rescale().number() != operation) {
      return absl::AbortedError("the rescale has ended");
    }
    return absl::OkStatus();
  };
  if (thread_.joinable()) thread_.join();
  started_ = request.operation();
  result_.reset();
  moved_bytes_ = 0;
  thread_ = std::thread([this, fetch = std::move(fetch)] {
    absl::Status status = RunFetch(fetch, node_.transport, node_.arena, store_).status();
    absl::MutexLock lock(&mutex_);
    result_ = std::move(status);
  });
  return absl::OkStatus();
}

}  // namespace ptc
