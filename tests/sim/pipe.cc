#include "tests/sim/pipe.h"

#include <utility>

namespace ptc::sim {

void Pipe::Close() {
  const MutexLock lock(&mutex_);
  closed_ = true;
  answer_.reset();
}

absl::StatusOr<Pipe::Answer> Pipe::Ask(v1::worker::Request request, absl::Duration timeout) {
  request.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
  const MutexLock lock(&mutex_);
  request_ = std::move(request);
  mutex_.Await([this] { return closed_ || answer_; });
  if (closed_) return absl::UnavailableError("the connection has closed");
  Answer answer = *std::exchange(answer_, std::nullopt);
  if (!answer.reply.has_error()) return answer;
  const auto code = static_cast<absl::StatusCode>(answer.reply.error().code());
  // As the clients do, it takes Cancelled to mean that the daemon is shutting down.
  closed_ = code == absl::StatusCode::kCancelled;
  return absl::Status(closed_ ? absl::StatusCode::kUnavailable : code,
                      answer.reply.error().message());
}

void Pipe::Serve(WorkerSession& session) {
  while (true) {
    v1::worker::Request request;
    {
      const MutexLock lock(&mutex_);
      mutex_.Await([this] { return closed_ || request_; });
      if (closed_) return;
      request = *std::exchange(request_, std::nullopt);
    }
    Answer answer;
    session.Answer(request,
                   {Now() + absl::Seconds(request.timeout_seconds()), [this] { return closed_; }},
                   answer.reply, answer.loans);
    const MutexLock lock(&mutex_);
    if (!closed_) answer_ = std::move(answer);
  }
}

}  // namespace ptc::sim
