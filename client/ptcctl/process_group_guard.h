#pragma once

#include <sys/types.h>

#include <array>

#include "absl/status/statusor.h"
#include "proto/unique_fd.h"

namespace ptc::ctl {

// Has the kernel kill a process group when this object is destroyed, or its process dies.
// PR_SET_PDEATHSIG would kill only the group's leader, such as the shell around a worker.
//
// It holds both ends of a pipe, each set to signal the group when the other closes. So it needs no
// helper process, which could be killed too, and the group inherits nothing.
class ProcessGroupGuard {
 public:
  static absl::StatusOr<ProcessGroupGuard> Create();

  // May be called in a child, between fork and exec. Sets errno if it fails.
  bool Guard(pid_t group) const;
  // Lets the group live on.
  void Release() const { Guard(0); }

 private:
  ProcessGroupGuard() = default;

  std::array<UniqueFd, 2> ends_;
};

}  // namespace ptc::ctl
