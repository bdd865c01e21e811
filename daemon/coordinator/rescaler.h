#pragma once

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Runs the rescales of the jobs that this node coordinates, each in a thread. It takes office for
// a job that has a rescale and no coordinator, so one whose coordinator died does not hang.
class Rescaler {
 public:
  explicit Rescaler(JobTable& jobs) : jobs_(jobs), thread_(&Rescaler::Run, this) {}
  // Aborts the rescales that it is running.
  ~Rescaler();

 private:
  void Run();

  JobTable& jobs_;
  Notification closing_;
  Thread thread_;
};

}  // namespace ptc
