// Asks the kernel how it would reach a host. Nothing is sent to the host, but a name is resolved.
#pragma once

#include <optional>
#include <string>

namespace ptc {

// The address that a connection to `host` would come from. For this machine's own address, that
// is an address of the same interface. Absent if there is no such host, or no route.
std::optional<std::string> SourceAddressFor(const std::string& host);

// The name of the network interface that has this numeric address.
std::optional<std::string> InterfaceWith(const std::string& address);

}  // namespace ptc
