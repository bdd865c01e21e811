#pragma once

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>

namespace ptc {

// The name of a daemon's socket within its folder.
inline constexpr char kSocketName[] = "ptcd.sock";
inline constexpr char kSystemDir[] = "/var/lib/ptcd";

// The folder of a `ptcd` that this user starts without --dir: /var/lib/ptcd for root, else
// $XDG_STATE_HOME/ptcd, else ~/.local/state/ptcd. It need not exist.
inline std::filesystem::path DefaultDaemonDir() {
  if (geteuid() == 0) return kSystemDir;
  // The XDG specification has relative values ignored.
  const char* state = std::getenv("XDG_STATE_HOME");
  if (state != nullptr && *state == '/') return std::filesystem::path(state) / "ptcd";
  const char* home = std::getenv("HOME");
  passwd user{};
  std::array<char, 4096> buffer{};
  if (home == nullptr || *home != '/') {
    passwd* found = nullptr;
    getpwuid_r(geteuid(), &user, buffer.data(), buffer.size(), &found);
    if (found == nullptr) return kSystemDir;
    home = user.pw_dir;
  }
  return std::filesystem::path(home) / ".local/state/ptcd";
}

// The socket of this user's own daemon, unless there is only root's, which serves all users.
inline std::filesystem::path DefaultSocket() {
  std::filesystem::path own = DefaultDaemonDir() / kSocketName;
  std::filesystem::path system = std::filesystem::path(kSystemDir) / kSocketName;
  return access(own.c_str(), F_OK) != 0 && access(system.c_str(), F_OK) == 0 ? system : own;
}

}  // namespace ptc
