#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/access/credentials.h"
#include "daemon/access/roles.h"
#include "daemon/checkpoint/checkpoints.h"
#include "daemon/dataset/datasets.h"
#include "daemon/inspection/doctor.h"
#include "daemon/node/job_table.h"
#include "proto/unique_fd.h"

namespace ptc {

// Serves all services over TCP, and the public ones on Unix sockets that it is handed.
class GrpcServer {
 public:
  struct Options {
    std::string listen;
    // TCP callers need a certificate if this is set, else the token unless that is empty.
    std::string tls_dir;
    std::string token;
    Setup setup;
  };

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Options& options,
                                                           const Roles& roles, JobTable& jobs,
                                                           Datasets& datasets,
                                                           Checkpoints& checkpoints);
  // Cancels the calls in progress, and waits for them.
  ~GrpcServer();

  // Stops serving TCP: cancels those calls, and waits for them. `port` may not be called after it.
  void CloseTcp();
  int port() const;
  // Serves a non-blocking socket, at whose other end is `user`, while the result is held.
  // That must not be for longer than this lives.
  std::shared_ptr<void> Adopt(UniqueFd socket, const Credentials& user);

 private:
  struct State;
  explicit GrpcServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ptc
