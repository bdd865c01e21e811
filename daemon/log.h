#pragma once

namespace ptc {

// Sends the log to standard error, one line for each message whatever text it holds.
void StartLog();

}  // namespace ptc
