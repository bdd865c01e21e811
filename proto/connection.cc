#include "proto/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "ptc/status.h"

namespace ptc {
namespace {

struct FrameHeader {
  uint32_t length_bytes = 0;
  uint32_t descriptors = 0;
};
static_assert(std::endian::native == std::endian::little);

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

absl::Status Lost(std::string_view why) {
  return absl::UnavailableError(absl::StrCat("the connection was lost: ", std::string(why)));
}

}  // namespace

absl::StatusOr<Connection> Connection::Dial(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return absl::InvalidArgumentError(absl::StrCat("the socket path ", path, " is too long"));
  }
  path.copy(address.sun_path, path.size());
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd.valid() ||
      connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot reach ptcd at unix:", path, ": ", std::strerror(errno)));
  }
  Connection connection(std::move(fd));
  PTC_RETURN_IF_ERROR(connection.Write(kWorkerGreeting, nullptr, SteadyNow() + absl::Seconds(10)));
  return connection;
}

absl::Status Connection::Send(const google::protobuf::MessageLite& message,
                              absl::Span<const UniqueFd> fds, Instant deadline) {
  const FrameHeader header{static_cast<uint32_t>(message.ByteSizeLong()),
                           static_cast<uint32_t>(fds.size())};
  std::string frame(reinterpret_cast<const char*>(&header), sizeof(header));
  message.AppendToString(&frame);
  PTC_RETURN_IF_ERROR(Write(frame, nullptr, deadline));
  for (const UniqueFd& fd : fds) PTC_RETURN_IF_ERROR(Write("F", &fd, deadline));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<UniqueFd>> Connection::Receive(google::protobuf::MessageLite& message,
                                                          Instant deadline) {
  FrameHeader header;
  PTC_RETURN_IF_ERROR(Read({reinterpret_cast<char*>(&header), sizeof(header)}, nullptr, deadline));
  if (header.length_bytes > kMaxFrameBytes) {
    return absl::InvalidArgumentError(absl::StrCat("a message of ", header.length_bytes,
                                                   " bytes is over the limit, ", kMaxFrameBytes));
  }
  std::string body(header.length_bytes, '\0');
  PTC_RETURN_IF_ERROR(Read(absl::MakeSpan(body), nullptr, deadline));
  if (!message.ParseFromString(body)) return absl::InvalidArgumentError("a message is malformed");
  std::vector<UniqueFd> fds;
  for (uint32_t i = 0; i < header.descriptors; ++i) {
    char carrier = 0;
    PTC_RETURN_IF_ERROR(Read({&carrier, 1}, &fds.emplace_back(), deadline));
    if (!fds.back().valid()) return Lost("a descriptor did not arrive; raise `ulimit -n`");
  }
  return fds;
}

bool Connection::Closed() const {
  pollfd request{.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&request, 1, 0) > 0;
}

void Connection::Shutdown() { shutdown(socket_.get(), SHUT_RDWR); }

absl::Status Connection::Await(int16_t events, Instant deadline) const {
  const absl::Duration left = std::min(deadline - SteadyNow(), absl::Hours(1));
  if (left <= absl::ZeroDuration()) {
    return absl::DeadlineExceededError("the other end of the socket did not answer in time");
  }
  pollfd request{.fd = socket_.get(), .events = events};
  poll(&request, 1, static_cast<int>(absl::ToInt64Milliseconds(left)) + 1);
  return absl::OkStatus();
}

absl::Status Connection::Write(std::string_view bytes, const UniqueFd* fd, Instant deadline) {
  while (!bytes.empty()) {
    iovec vector{const_cast<char*>(bytes.data()), bytes.size()};
    msghdr message{.msg_iov = &vector, .msg_iovlen = 1};
    Control control;
    if (fd != nullptr) {
      message.msg_control = control.bytes.data();
      message.msg_controllen = control.bytes.size();
      cmsghdr* header = CMSG_FIRSTHDR(&message);
      header->cmsg_len = CMSG_LEN(sizeof(int));
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      const int number = fd->get();
      std::memcpy(CMSG_DATA(header), &number, sizeof(number));
    }
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
    } else if (errno == EAGAIN || errno == EINTR) {
      PTC_RETURN_IF_ERROR(Await(POLLOUT, deadline));
    } else {
      return Lost(std::strerror(errno));
    }
  }
  return absl::OkStatus();
}

absl::Status Connection::Read(absl::Span<char> bytes, UniqueFd* fd, Instant deadline) {
  while (!bytes.empty()) {
    iovec vector{bytes.data(), bytes.size()};
    msghdr message{.msg_iov = &vector, .msg_iovlen = 1};
    Control control;
    if (fd != nullptr) {
      message.msg_control = control.bytes.data();
      // Room for exactly one: the kernel closes any more.
      message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    const ssize_t received = recvmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received == 0) return Lost("the other end closed it");
    if (received < 0) {
      if (errno != EAGAIN && errno != EINTR) return Lost(std::strerror(errno));
      PTC_RETURN_IF_ERROR(Await(POLLIN, deadline));
      continue;
    }
    bytes.remove_prefix(received);
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    if (fd != nullptr && header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header), sizeof(number));
      *fd = UniqueFd(number);
    }
  }
  return absl::OkStatus();
}

}  // namespace ptc
