#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ptc {

// How the common name of a daemon's certificate begins. No Unix user's name has a colon.
inline constexpr char kDaemonNamePrefix[] = "ptcd:";

struct Caller {
  // The owner of the jobs that it creates.
  uid_t uid = -1;
  // May make any call, on any job.
  bool admin = false;
};

// Says what a known caller is. Root and the daemon's own user are administrators. A daemon that is
// not root can act for no other user, so it serves only administrators.
class Roles {
 public:
  // Each is a Unix user's name or number, or the common name of a certificate.
  explicit Roles(const std::vector<std::string>& admins);

  // Whether anyone but root and the daemon's user may be served.
  bool shared() const;
  bool IsAdmin(uid_t uid) const { return admin_uids_.contains(uid); }

  // Another daemon, or whoever has the token.
  static Caller Daemon();
  // Both fail with PermissionDenied for someone who is not served at all.
  absl::StatusOr<Caller> OfUser(uid_t uid) const;
  absl::StatusOr<Caller> OfCertificate(const std::string& common_name) const;

 private:
  std::set<std::string> admin_names_;
  std::set<uid_t> admin_uids_;
};

}  // namespace ptc
