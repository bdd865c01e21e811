#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/access/roles.h"
#include "daemon/node/job_table.h"
#include "proto/connection.h"
#include "ptc/v1/worker.pb.h"

namespace ptc {

// Translates between the messages of one worker or launcher, and its attachment. Used by one
// thread.
class WorkerSession {
 public:
  static std::unique_ptr<WorkerSession> Begin(absl::StatusOr<Caller> caller, JobTable& jobs,
                                              std::string mount);
  virtual ~WorkerSession() = default;

  // Fills `reply`, and `loans` with the descriptors that go with it.
  virtual void Answer(const v1::worker::Request& request, const CallContext& call_context,
                      v1::worker::Reply& reply, std::vector<UniqueFd>& loans) = 0;
  virtual bool attached() const = 0;
};

// Answers one worker's calls until its connection closes.
void ServeWorker(Connection& connection, WorkerSession& session);

}  // namespace ptc
