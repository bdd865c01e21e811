#include "daemon/base/call_context.h"

#include "daemon/base/runtime.h"

namespace ptc {

absl::Status CallContext::Check(const std::string& what) const {
  if (abandoned()) return absl::CancelledError("the caller left while waiting for " + what);
  if (Now() >= deadline) return absl::DeadlineExceededError("timed out waiting for " + what);
  return absl::OkStatus();
}

}  // namespace ptc
