#pragma once

#include <string>

namespace ptc {

// Sends the log to standard error, one line for each message whatever text it holds. `level` is
// one of spdlog's names.
void StartLog(bool json, const std::string& level);

}  // namespace ptc
