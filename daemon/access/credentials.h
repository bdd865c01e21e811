#pragma once

#include <sys/types.h>

#include <compare>
#include <vector>

namespace ptc {

// A Unix user, with the groups that one of the user's processes had.
struct Credentials {
  uid_t uid = -1;
  // The primary group first. Empty if they are not known, and so have to be looked up.
  std::vector<gid_t> gids;

  auto operator<=>(const Credentials&) const = default;
};

}  // namespace ptc
