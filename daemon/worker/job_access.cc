#include "daemon/worker/job_access.h"

#include "absl/strings/str_format.h"
#include "daemon/access/unix_user.h"
#include "ptc/status.h"

namespace ptc {

absl::Status CheckMayUse(JobTable& jobs, const Caller& caller, const std::string& job) {
  PTC_RETURN_IF_ERROR(CheckName("job", job));
  if (caller.admin) return absl::OkStatus();
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<LocalJob> found, jobs.Find(job));
  const uid_t owner = found->view().record()->owner_uid();
  if (owner == caller.uid) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "job '%s' belongs to %s, not to %s", job, DescribeUser(owner), DescribeUser(caller.uid)));
}

}  // namespace ptc
