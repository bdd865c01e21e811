#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/access/credentials.h"
#include "daemon/access/roles.h"
#include "daemon/base/thread.h"
#include "proto/connection.h"

namespace ptc {

// The daemon's Unix socket. It asks the kernel who each caller is, and tells workers from gRPC
// callers by their first bytes.
class LocalSocket {
 public:
  struct Handlers {
    // Runs in a thread of its own, and returns once the connection has closed.
    std::function<void(Connection&, uid_t)> worker;
    // The result is held until the connection has closed.
    std::function<std::shared_ptr<void>(UniqueFd, const Credentials&)> grpc;
  };

  // Fails if the path is too long for a socket.
  static absl::Status CheckPath(const std::filesystem::path& path);
  // Replaces a socket that a dead daemon left. `roles` outlives the result.
  static absl::StatusOr<std::unique_ptr<LocalSocket>> Listen(const std::filesystem::path& path,
                                                             const Roles& roles, Handlers handlers);
  // Closes the workers' connections, and waits for their handlers.
  ~LocalSocket();

 private:
  struct Guest {
    // Shares the socket with the handler, to shut it down.
    UniqueFd socket;
    Credentials user;
    std::atomic<bool> done = false;
    Thread thread;
  };

  LocalSocket(std::filesystem::path path, UniqueFd listener, const Roles& roles, Handlers handlers);
  void Accept();
  absl::Status CheckRoom(const std::list<Guest>& guests, uid_t uid) const;
  void Serve(UniqueFd socket, const Guest& guest) const;

  const std::filesystem::path path_;
  const UniqueFd listener_;
  const Roles& roles_;
  const Handlers handlers_;
  std::atomic<bool> closing_ = false;
  Thread acceptor_;
};

}  // namespace ptc
