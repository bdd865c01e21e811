#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "ptc/instant.h"

namespace ptc {

// How long a caller will wait.
struct CallContext {
  Instant deadline;
  // True once the caller has gone.
  std::function<bool()> abandoned = [] { return false; };

  // Fails with DeadlineExceeded or Cancelled, saying that it was waiting for `what`.
  absl::Status Check(const std::string& what) const;
};

}  // namespace ptc
