#include "proto/route.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "proto/unique_fd.h"

namespace ptc {
namespace {

// Empty for anything but an IP address.
std::string NumericHost(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6)) {
    const socklen_t size =
        address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return host.data();
}

}  // namespace

std::optional<std::string> SourceAddressFor(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_DGRAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &first) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> found(first, freeaddrinfo);
  for (const addrinfo* target = first; target != nullptr; target = target->ai_next) {
    // Connecting a datagram socket only chooses its route, so any port will do.
    const UniqueFd probe(socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage = {};
    socklen_t size = sizeof(storage);
    auto* source = reinterpret_cast<sockaddr*>(&storage);
    if (probe.valid() && connect(probe.get(), target->ai_addr, target->ai_addrlen) == 0 &&
        getsockname(probe.get(), source, &size) == 0) {
      return NumericHost(source);
    }
  }
  return std::nullopt;
}

std::optional<std::string> InterfaceWith(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> found(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (NumericHost(entry->ifa_addr) == address) return entry->ifa_name;
  }
  return std::nullopt;
}

}  // namespace ptc
