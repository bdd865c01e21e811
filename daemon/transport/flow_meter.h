#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "daemon/base/mutex.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// Measures how fast each source of a fetch delivers. Only the time during which a source has been
// asked for something counts, so one that waits its turn behind a slow one is not taken for slow.
// Thread-safe.
class FlowMeter {
 public:
  void Clear();
  void Expect(const std::string& source, int64_t size_bytes);
  // Around each pull.
  void Begin(const std::string& source);
  void End(const std::string& source, int64_t moved_bytes);

  // Adds the flows to `reply`.
  void Describe(v1::PrefetchReply& reply) const;

 private:
  struct Flow {
    int64_t expected_bytes = 0;
    int64_t moved_bytes = 0;
    int pulls = 0;
    // Without the time since `busy_since`, if there are pulls.
    absl::Duration busy{};
    Instant busy_since;
  };

  mutable Mutex mutex_;
  std::map<std::string, Flow> flows_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
