#include "client/ptcctl/follow_operation.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/ptcctl/transfer_progress.h"

namespace ptc::ctl {
namespace {

std::atomic<bool> interrupted = false;

// While it lives, the first Ctrl-C only sets `interrupted`.
class InterruptTrap {
 public:
  InterruptTrap() {
    struct sigaction action{};
    action.sa_handler = [](int) { interrupted = true; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(SIGINT, &action, &previous_);
  }
  InterruptTrap(const InterruptTrap&) = delete;
  InterruptTrap& operator=(const InterruptTrap&) = delete;
  ~InterruptTrap() { sigaction(SIGINT, &previous_, nullptr); }

 private:
  struct sigaction previous_{};
};

// Paces attempts, and ends them when the daemon has not been heard for too long.
class CallContext {
 public:
  void Heard() { heard_ = std::chrono::steady_clock::now(); }

  bool PauseToRetry() const {
    absl::SleepFor(absl::Milliseconds(100));
    return std::chrono::steady_clock::now() - heard_ < std::chrono::minutes(1);
  }

 private:
  std::chrono::steady_clock::time_point heard_ = std::chrono::steady_clock::now();
};

// Whether the error may pass. A daemon that shuts down cancels its streams.
bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

absl::Status OutcomeUnknown(const absl::Status& status) {
  return {status.code(),
          absl::StrCat(status.message(), "; the rescale may still go on, see `ptcctl job show`")};
}

void ShowPhase(v1::Operation::State state) {
  if (isatty(STDERR_FILENO) == 0) return;
  if (state == v1::Operation::PREPARING) PrintNote("preparing the nodes");
  if (state == v1::Operation::STOPPING) PrintNote("waiting for the workers to stop and save");
  if (state == v1::Operation::MOVING) PrintNote("moving state");
}

absl::StatusOr<v1::Operation> Outcome(v1::Operation operation) {
  if (operation.state() == v1::Operation::SUCCEEDED) {
    if (interrupted) PrintNote("too late to cancel: the rescale has committed");
    return operation;
  }
  if (interrupted && operation.state() == v1::Operation::CANCELLED) {
    return absl::CancelledError("cancelled in time: job " + operation.job() + " is as it was");
  }
  const auto code = static_cast<absl::StatusCode>(operation.error_code());
  return absl::Status(code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
                      operation.error());
}

}  // namespace

absl::StatusOr<v1::Operation> FollowOperation(
    SchedulerClient& client, absl::FunctionRef<absl::StatusOr<v1::Operation>()> start) {
  const InterruptTrap trap;
  CallContext call_context;
  absl::StatusOr<v1::Operation> started = start();
  while (!started.ok()) {
    if (client.connected()) return started.status();
    if (!call_context.PauseToRetry()) return OutcomeUnknown(started.status());
    started = start();
  }

  v1::Operation operation = *std::move(started);
  const std::string id = operation.id();
  ShowPhase(operation.state());
  std::optional<TransferProgress> progress;
  if (operation.state() == v1::Operation::MOVING) progress.emplace("Moving");
  const auto update = [&](const v1::Operation& next) {
    call_context.Heard();
    if (next.state() != operation.state()) {
      progress.reset();
      ShowPhase(next.state());
      if (next.state() == v1::Operation::MOVING) progress.emplace("Moving");
    }
    int64_t total_bytes = 0;
    for (const v1::NodeTraffic& node : next.plan().nodes()) total_bytes += node.receive_bytes();
    if (progress) progress->Show(next.moved_bytes(), total_bytes);
    operation = next;
  };
  call_context.Heard();
  bool cancel_answered = false;
  const auto must_cancel = [&] { return interrupted && !cancel_answered; };
  while (!operation.done()) {
    absl::Status status;
    if (must_cancel()) {
      status = client.CancelOperation(id).status();
      // In time or not, the operation's last state will tell.
      cancel_answered = status.ok() || absl::IsFailedPrecondition(status);
      if (cancel_answered) continue;
    } else {
      status = client.WatchOperation(id, update, must_cancel);
      if (operation.done() || must_cancel()) continue;
    }
    if (!status.ok() && !IsTransient(status)) return status;
    if (status.ok()) status = absl::UnavailableError("ptcd stopped reporting");
    if (!call_context.PauseToRetry()) return OutcomeUnknown(status);
  }
  return Outcome(std::move(operation));
}

}  // namespace ptc::ctl
