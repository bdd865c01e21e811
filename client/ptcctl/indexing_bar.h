#pragma once

#include <thread>

#include "absl/synchronization/notification.h"
#include "client/ptcctl/scheduler_client.h"

namespace ptc::ctl {

// While it lives, shows how far the daemon has indexed for `request`, if standard error is a
// terminal. It erases itself at the end. Its arguments outlive it.
class IndexingBar {
 public:
  IndexingBar(SchedulerClient& client, const v1::AddDatasetRequest& request);
  ~IndexingBar() { ended_.Notify(); }

 private:
  absl::Notification ended_;
  std::jthread painter_;
};

}  // namespace ptc::ctl
