#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/options.h"

namespace ptc {

// One node: all parts of the daemon, started in order and stopped in reverse.
class Daemon {
 public:
  // Once this returns, the node is alive in the cluster and serves.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const Options& options);
  // Unmounts and leaves the cluster. The snapshots stay in shared memory for the next start.
  ~Daemon();

 private:
  struct Parts;
  Daemon();

  std::unique_ptr<Parts> parts_;
};

}  // namespace ptc
