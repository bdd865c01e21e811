#include "ptc/layout/devices.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr size_t kMaxNameLength = 128;

bool ReadIndex(absl::string_view text, int& index) {
  return absl::SimpleAtoi(text, &index) && index >= 0 && index < kMaxRanks;
}

}  // namespace

absl::StatusOr<std::vector<Device>> ParseDevices(absl::string_view text) {
  std::vector<Device> devices;
  if (absl::StripAsciiWhitespace(text) == "none") return devices;
  if (text.empty()) return absl::InvalidArgumentError("no devices; write them as in n0:0-3,n1:0");
  absl::flat_hash_set<std::pair<absl::string_view, int>> seen;
  for (absl::string_view item : absl::StrSplit(text, ',')) {
    item = absl::StripAsciiWhitespace(item);
    const std::pair<absl::string_view, absl::string_view> sides =
        absl::StrSplit(item, absl::MaxSplits(':', 1));
    const std::vector<absl::string_view> ends = absl::StrSplit(sides.second, '-');
    int first = 0;
    int last = 0;
    if (ends.empty() || ends.size() > 2 || !ReadIndex(ends.front(), first) ||
        !ReadIndex(ends.back(), last) || last < first) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "cannot read the devices '%s'; write NODE:INDEX or NODE:FIRST-LAST, as in n0:0-3,n1:0",
          absl::CHexEscape(item)));
    }
    PTC_RETURN_IF_ERROR(CheckName("node", sides.first));
    if (devices.size() + (last - first) >= kMaxRanks) {
      return absl::InvalidArgumentError(absl::StrCat("more than ", kMaxRanks, " devices"));
    }
    for (int index = first; index <= last; ++index) {
      if (!seen.emplace(sides.first, index).second) {
        return absl::InvalidArgumentError(
            absl::StrFormat("device %s:%d is listed twice", sides.first, index));
      }
      devices.push_back({std::string(sides.first), index});
    }
  }
  return devices;
}

std::string ToString(absl::Span<const Device> devices) {
  std::string text;
  for (size_t first = 0, last = 0; first < devices.size(); first = ++last) {
    while (last + 1 < devices.size() && devices[last + 1].node == devices[first].node &&
           devices[last + 1].index == devices[last].index + 1) {
      ++last;
    }
    absl::StrAppend(&text, first > 0 ? "," : "", devices[first].node, ":", devices[first].index);
    if (last > first) absl::StrAppend(&text, "-", devices[last].index);
  }
  return devices.empty() ? "none" : text;
}

std::vector<std::string> NodesOf(absl::Span<const Device> devices) {
  std::vector<std::string> nodes;
  absl::flat_hash_set<absl::string_view> seen;
  for (const Device& device : devices) {
    if (seen.insert(device.node).second) nodes.push_back(device.node);
  }
  return nodes;
}

absl::Status CheckDevicesFit(const Mesh& mesh, absl::Span<const Device> devices) {
  if (devices.size() == mesh.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "mesh %s needs %d device%s, but %d %s listed", mesh.ToString(), mesh.size(),
      mesh.size() == 1 ? "" : "s", devices.size(), devices.size() == 1 ? "is" : "are"));
}

absl::Status CheckName(absl::string_view kind, absl::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!name.empty() && name.size() <= kMaxNameLength && absl::ascii_isalnum(name.front()) &&
      std::all_of(name.begin(), name.end(), allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("'%s' is not a valid %s name; use 1 to %d letters, digits, '.', '_' and '-', "
                      "starting with a letter or digit",
                      absl::CHexEscape(name.substr(0, 2 * kMaxNameLength)), kind, kMaxNameLength));
}

}  // namespace ptc
