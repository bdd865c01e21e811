#include "client/ptcctl/process_group_guard.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>

namespace ptc::ctl {

absl::StatusOr<ProcessGroupGuard> ProcessGroupGuard::Create() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  ProcessGroupGuard guard;
  guard.ends_ = {UniqueFd(ends[0]), UniqueFd(ends[1])};
  for (const int end : ends) {
    if (fcntl(end, F_SETSIG, SIGKILL) != 0 || fcntl(end, F_SETFL, O_ASYNC) != 0) {
      return absl::ErrnoToStatus(errno, "cannot tie a worker's life to the launcher's");
    }
  }
  return guard;
}

bool ProcessGroupGuard::Guard(pid_t group) const {
  return std::ranges::all_of(
      ends_, [&](const UniqueFd& end) { return fcntl(end.get(), F_SETOWN, -group) == 0; });
}

}  // namespace ptc::ctl
