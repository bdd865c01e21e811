#include "daemon/rpc/tcp_listener.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>

#include "absl/strings/str_format.h"
#include "daemon/base/runtime.h"
#include "proto/address.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"
#include <netinet/tcp.h>

namespace ptc {
namespace {

constexpr absl::Duration kCountAge = absl::Milliseconds(100);
constexpr absl::Duration kWarningPause = absl::Seconds(10);

void SetOption(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

std::string HostOf(const sockaddr_storage& address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), size, host.data(), host.size(), nullptr,
              0, NI_NUMERICHOST);
  return host.data();
}

ino_t InodeOf(int fd) {
  struct stat status = {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// No one says when a connection closes, so at a limit this looks which are left.
class Connections {
 public:
  bool Add(int fd, const std::string& host) {
    if (const auto reused = open_.find(fd); reused != open_.end()) Remove(reused);
    if (Full(host) && Now() > counted_ + kCountAge) {
      for (auto it = open_.begin(); it != open_.end();) {
        it = InodeOf(it->first) == it->second.inode ? std::next(it) : Remove(it);
      }
      counted_ = Now();
    }
    if (Full(host)) return false;
    open_[fd] = {InodeOf(fd), host};
    ++of_host_[host];
    return true;
  }

 private:
  struct Open {
    ino_t inode;
    std::string host;
  };

  bool Full(const std::string& host) const {
    const auto count = of_host_.find(host);
    return open_.size() >= TcpListener::kMaxConnections ||
           (count != of_host_.end() && count->second >= TcpListener::kMaxConnectionsOfHost);
  }

  std::map<int, Open>::iterator Remove(std::map<int, Open>::iterator it) {
    if (--of_host_[it->second.host] == 0) of_host_.erase(it->second.host);
    return open_.erase(it);
  }

  std::map<int, Open> open_;
  std::map<std::string, int> of_host_;
  Instant counted_;
};

}  // namespace

TcpListener::TcpListener(UniqueFd listener, int port, Handler handler)
    : listener_(std::move(listener)),
      port_(port),
      handler_(std::move(handler)),
      acceptor_([this](const std::stop_token& stop) { Accept(stop); }) {}

absl::StatusOr<std::unique_ptr<TcpListener>> TcpListener::Listen(const std::string& address,
                                                                 Handler handler) {
  const auto failure = [&](const char* reason) {
    return absl::UnavailableError(absl::StrFormat("cannot listen on %s: %s", address, reason));
  };
  PTC_ASSIGN_OR_RETURN(const HostPort wanted, ParseHostPort(address));
  const std::string port = std::to_string(wanted.port);
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(wanted.host.c_str(), port.c_str(), &hints, &first)) {
    return failure(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> found(first, freeaddrinfo);
  // Of a name's addresses, callers try all.
  const addrinfo* chosen = first;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;

  UniqueFd listener(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return failure(std::strerror(errno));
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (chosen->ai_family == AF_INET6) SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Both families have the port in the same place.
  sockaddr_in6 bound = {};
  socklen_t size = sizeof(bound);
  if (bind(listener.get(), chosen->ai_addr, chosen->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return failure(std::strerror(errno));
  }
  return std::unique_ptr<TcpListener>(
      new TcpListener(std::move(listener), ntohs(bound.sin6_port), std::move(handler)));
}

TcpListener::~TcpListener() {
  acceptor_.request_stop();
  shutdown(listener_.get(), SHUT_RDWR);  // Wakes it.
}

void TcpListener::Accept(const std::stop_token& stop) const {
  Connections connections;
  Instant warned;
  while (!stop.stop_requested()) {
    sockaddr_storage address = {};
    socklen_t size = sizeof(address);
    UniqueFd socket(accept4(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size,
                            SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket.valid()) {
      Sleep(absl::Milliseconds(1));  // There may be no descriptors.
    } else if (const std::string host = HostOf(address, size);
               connections.Add(socket.get(), host)) {
      SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      handler_(std::move(socket));
    } else if (Now() > warned + kWarningPause) {
      spdlog::warn("refusing connections from {}: the limits are {} for a host and {} in all", host,
                   kMaxConnectionsOfHost, kMaxConnections);
      warned = Now();
    }
  }
}

}  // namespace ptc
