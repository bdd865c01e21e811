#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "proto/unique_fd.h"

namespace ptc {

// Accepts TCP connections up to a limit, which gRPC's own listener lacks, and closes any more at
// once. Otherwise a stranger could take the descriptors that the arena needs.
class TcpListener {
 public:
  static constexpr int kMaxConnections = 16384;
  static constexpr int kMaxConnectionsOfHost = 1024;

  // Takes a non-blocking socket, which counts until that very descriptor is closed.
  using Handler = std::function<void(UniqueFd)>;

  // `address` is HOST:PORT.
  static absl::StatusOr<std::unique_ptr<TcpListener>> Listen(const std::string& address,
                                                             Handler handler);
  ~TcpListener();

  int port() const { return port_; }

 private:
  TcpListener(UniqueFd listener, int port, Handler handler);
  void Accept(const std::stop_token& stop) const;

  const UniqueFd listener_;
  const int port_;
  const Handler handler_;
  std::jthread acceptor_;
};

}  // namespace ptc
