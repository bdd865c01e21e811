#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace ptc {

// The nodes that are alive, each with a number that changes when it joins again.
using LiveNodes = absl::flat_hash_map<std::string, int64_t>;

}  // namespace ptc
