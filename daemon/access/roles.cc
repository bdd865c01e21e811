#include "daemon/access/roles.h"

#include <unistd.h>

#include "absl/strings/str_format.h"
#include "daemon/access/unix_user.h"

namespace ptc {

Roles::Roles(const std::vector<std::string>& admins)
    : admin_names_(admins.begin(), admins.end()), admin_uids_({0, geteuid()}) {
  for (const std::string& name : admins) {
    if (const std::optional<uid_t> uid = FindUser(name)) admin_uids_.insert(*uid);
  }
}

bool Roles::shared() const { return geteuid() == 0 || !admin_names_.empty(); }

Caller Roles::Daemon() { return {.uid = geteuid(), .admin = true}; }

absl::StatusOr<Caller> Roles::OfUser(uid_t uid) const {
  const bool admin = IsAdmin(uid);
  if (geteuid() == 0) return Caller{uid, admin};
  if (admin) return Daemon();
  return absl::PermissionDeniedError(absl::StrFormat(
      "this ptcd is that of %s, and does not serve %s; to serve several users, run it as root",
      DescribeUser(geteuid()), DescribeUser(uid)));
}

absl::StatusOr<Caller> Roles::OfCertificate(const std::string& common_name) const {
  if (common_name.starts_with(kDaemonNamePrefix)) return Daemon();
  if (const std::optional<uid_t> uid = FindUser(common_name)) return OfUser(*uid);
  if (admin_names_.contains(common_name)) return Daemon();
  return absl::PermissionDeniedError(absl::StrFormat(
      "the certificate is for '%s', which is neither a Unix user here nor named by --admin",
      common_name));
}

}  // namespace ptc
