#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/worker/worker_session.h"

namespace ptc::sim {

// Stands for the socket between a worker or launcher and its daemon.
class Pipe {
 public:
  struct Answer {
    v1::worker::Reply reply;
    std::vector<UniqueFd> loans;
  };

  // From either end.
  void Close();
  bool closed() const { return closed_; }

  // Fails with the daemon's error, or with Unavailable, after which it is closed.
  absl::StatusOr<Answer> Ask(v1::worker::Request request, absl::Duration timeout);
  // Returns once it is closed.
  void Serve(WorkerSession& session);

 private:
  Mutex mutex_;
  std::optional<v1::worker::Request> request_;
  std::optional<Answer> answer_;
  bool closed_ = false;
};

}  // namespace ptc::sim
