#include "daemon/rpc/local_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/store/files.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

constexpr size_t kMaxCallers = 1024;

}  // namespace

LocalSocket::LocalSocket(std::filesystem::path path, UniqueFd listener, Handlers handlers)
    : path_(std::move(path)),
      listener_(std::move(listener)),
      handlers_(std::move(handlers)),
      acceptor_(&LocalSocket::Accept, this) {}

absl::Status LocalSocket::CheckPath(const std::filesystem::path& path) {
  constexpr size_t kMaxBytes = sizeof(sockaddr_un::sun_path) - 1;
  if (path.string().size() <= kMaxBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the socket's path, %s, is over %d bytes long; choose a shorter --dir",
                      path.string(), kMaxBytes));
}

absl::StatusOr<std::unique_ptr<LocalSocket>> LocalSocket::Listen(const std::filesystem::path& path,
                                                                 Handlers handlers) {
  PTC_RETURN_IF_ERROR(CheckPath(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.string().copy(address.sun_path, sizeof(address.sun_path) - 1);
  unlink(path.c_str());
  UniqueFd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener.valid() ||
      bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 ||
      chmod(path.c_str(), 0600) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return FileError("listen on", path);
  }
  return std::unique_ptr<LocalSocket>(
      new LocalSocket(path, std::move(listener), std::move(handlers)));
}

LocalSocket::~LocalSocket() {
  unlink(path_.c_str());
  closing_ = true;
  acceptor_.join();
}

void LocalSocket::Accept() {
  std::list<Caller> callers;
  while (!closing_) {
    pollfd request{.fd = listener_.get(), .events = POLLIN};
    const bool ready = poll(&request, 1, 100) > 0;
    callers.remove_if([](const Caller& caller) { return caller.done.load(); });
    if (!ready) continue;
    UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    UniqueFd copy(socket.valid() ? fcntl(socket.get(), F_DUPFD_CLOEXEC, 0) : -1);
    if (!copy.valid() || callers.size() == kMaxCallers) {
      spdlog::warn("refusing a connection: too many are open");
      absl::SleepFor(absl::Milliseconds(100));
      continue;
    }
    Caller& caller = callers.emplace_back(std::move(copy));
    caller.thread = std::jthread([this, &caller, socket = std::move(socket)]() mutable {
      Serve(std::move(socket));
      caller.done = true;
    });
  }
  for (const Caller& caller : callers) shutdown(caller.socket.get(), SHUT_RDWR);
}

void LocalSocket::Serve(UniqueFd socket) const {
  const timeval limit{.tv_sec = 60};
  setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
  std::array<char, kWorkerGreeting.size()> greeting{};
  // HTTP/2 begins with "PRI ".
  if (recv(socket.get(), greeting.data(), greeting.size(), MSG_PEEK) <= 0) return;
  if (std::string_view(greeting.data(), greeting.size()) != kWorkerGreeting) {
    fcntl(socket.get(), F_SETFL, O_NONBLOCK);
    handlers_.grpc(std::move(socket));
    return;
  }
  recv(socket.get(), greeting.data(), greeting.size(), 0);
  Connection connection(std::move(socket));
  handlers_.worker(connection);
}

}  // namespace ptc
