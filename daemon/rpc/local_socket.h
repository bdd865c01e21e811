#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "proto/connection.h"

namespace ptc {

// The daemon's Unix socket, which only its own user and root can reach. It tells workers from gRPC
// callers by their first bytes.
class LocalSocket {
 public:
  struct Handlers {
    // Runs in a thread of its own, and returns once the connection has closed.
    std::function<void(Connection&)> worker;
    std::function<void(UniqueFd)> grpc;
  };

  // Fails if the path is too long for a socket.
  static absl::Status CheckPath(const std::filesystem::path& path);
  // Replaces a socket that a dead daemon left.
  static absl::StatusOr<std::unique_ptr<LocalSocket>> Listen(const std::filesystem::path& path,
                                                             Handlers handlers);
  // Closes the workers' connections, and waits for their handlers.
  ~LocalSocket();

 private:
  struct Caller {
    // Shares the socket with the handler, to shut it down.
    UniqueFd socket;
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  LocalSocket(std::filesystem::path path, UniqueFd listener, Handlers handlers);
  void Accept();
  void Serve(UniqueFd socket) const;

  const std::filesystem::path path_;
  const UniqueFd listener_;
  const Handlers handlers_;
  std::atomic<bool> closing_ = false;
  std::thread acceptor_;
};

}  // namespace ptc
