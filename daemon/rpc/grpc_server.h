#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/checkpoint/checkpoints.h"
#include "daemon/dataset/datasets.h"
#include "daemon/job/job_table.h"
#include "proto/unique_fd.h"

namespace ptc {

// Serves the Scheduler and Peer services over TCP, and on sockets that it is handed.
class GrpcServer {
 public:
  // With an empty token, any TCP caller is served.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const std::string& listen,
                                                           const std::string& token, JobTable& jobs,
                                                           Datasets& datasets,
                                                           Checkpoints& checkpoints);
  // Cancels the calls in progress, and waits for them.
  ~GrpcServer();

  int port() const;
  // Serves a non-blocking socket whose caller is trusted.
  void Adopt(UniqueFd socket);

 private:
  struct State;
  explicit GrpcServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ptc
