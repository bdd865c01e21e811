#pragma once

#include <string_view>

namespace ptc {

// Sends the lines that gRPC would write to standard error to `sink`, from any thread. Call it once,
// before gRPC is used.
void RedirectGrpcLog(void (*sink)(std::string_view line));

}  // namespace ptc
