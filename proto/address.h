// Network addresses, as flags and records spell them.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ptc {

struct HostPort {
  // A name or an IP address, without brackets.
  std::string host;
  int port = 0;

  // With brackets around an IPv6 address, as gRPC needs them.
  std::string ToString() const;
};

// Parses HOST:PORT, with a port from 0 to 65535. The port is never left out, so an IPv6 address
// may come with or without brackets.
absl::StatusOr<HostPort> ParseHostPort(const std::string& text);

// Whether `host` is "localhost" or a loopback address. It resolves no names.
bool IsLoopback(const std::string& host);

}  // namespace ptc
