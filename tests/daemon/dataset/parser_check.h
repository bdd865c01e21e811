// What must hold for any bytes given to a parser. The fuzzers and the tests share it.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace ptc::dataset {

// Parses `bytes` as a file of `format`, and returns how many samples it has; 0 if it is refused.
// Fails if a sample is outside its file, if scanning in pieces gives other samples, or if a part
// made from the samples does not parse to as many again.
absl::StatusOr<int64_t> CheckParser(const std::string& format, std::string_view bytes);

}  // namespace ptc::dataset
