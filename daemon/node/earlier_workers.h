#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "daemon/store/store.h"
#include "ptc/instant.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// Tells whether a worker that had attached to this node's last daemon is still there. A worker
// reconnects only at its next call, which may be a long step away. But it keeps mapped the blocks
// that it has saved into or loaded from, and the kernel knows of that. So the last daemon, which
// may be of an older release, need not have recorded anything. Thread-safe.
class EarlierWorkers {
 public:
  // `job` and `adopted` are as this daemon found them, at the time `now`.
  EarlierWorkers(const v1::JobRecord& job, absl::Span<const StoredPart> adopted, Instant now);

  // For a rank of the generation that was found, which has not attached to this daemon.
  bool MayBeAlive(int rank, Instant now) const;

 private:
  struct Trace {
    std::weak_ptr<const Block> block;
    // The rank that saved it, if that was in the generation that was found.
    std::optional<int> saved_by;
  };

  std::vector<Trace> traces_;
  // A job without a snapshot has nothing to load, so a rank that has not saved leaves no trace.
  // It is presumed alive until then.
  const Instant presumed_alive_until_;
};

}  // namespace ptc
