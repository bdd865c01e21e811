#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"

namespace ptc {

// "512 B", "1.5 GiB".
inline std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", std::max<int64_t>(bytes, 0));
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; value >= 1024; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %ciB", value, *unit);
}

}  // namespace ptc
