#pragma once

#include <compare>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ptc/layout/mesh.h"

namespace ptc {

struct Device {
  std::string node;
  int index = 0;

  friend auto operator<=>(const Device&, const Device&) = default;
};

// Reads "n0:0-3,n1:0-1,n1:3", in the listed order. "none" is the empty list. A device that is
// listed twice is an error.
absl::StatusOr<std::vector<Device>> ParseDevices(absl::string_view text);
// The shortest text that ParseDevices reads back as `devices`.
std::string ToString(absl::Span<const Device> devices);

// The nodes of `devices`, each once, in order of first appearance.
std::vector<std::string> NodesOf(absl::Span<const Device> devices);

// Fails, naming both counts, unless there is one device for each rank.
absl::Status CheckDevicesFit(const Mesh& mesh, absl::Span<const Device> devices);

// Names of nodes, jobs and datasets end up in paths and keys: 1 to 128 letters, digits, '.', '_'
// and '-', starting with a letter or digit. `kind` is for the message, such as "job".
absl::Status CheckName(absl::string_view kind, absl::string_view name);

}  // namespace ptc
