#pragma once

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Looks after jobs between rescales, in the background. Every node reports what only it can know.
// A job's coordinator, which is one of its home nodes, makes its spare copies, restarts it, and
// shrinks it after the loss of a node.
class JobSupervisor {
 public:
  explicit JobSupervisor(JobTable& jobs) : jobs_(jobs), thread_(&JobSupervisor::Run, this) {}
  ~JobSupervisor();

 private:
  void Run();

  JobTable& jobs_;
  Notification closing_;
  Thread thread_;
};

}  // namespace ptc
