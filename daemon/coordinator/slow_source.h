// Notices a source that holds a transfer up although other nodes have its bytes. No I/O.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "daemon/coordinator/planning.h"
#include "daemon/coordinator/transfer_attempt.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// A source is replaced only by one that is this many times as fast.
inline constexpr int kBetterSourceFactor = 4;

// Watches one attempt at a plan. Speeds alone cannot tell a slow source from a slow receiver, so it
// only suspects: the receiver must then show that it gets another holder's bytes much faster.
class SlowSourceDetector {
 public:
  struct Suspicion {
    std::string source;
    std::string receiver;
    // If the receiver passes this, the source is slow.
    v1::TestSourceRequest test;
  };

  // `planned` outlives this. Those `known_slow` are neither suspected nor offered in exchange.
  SlowSourceDetector(const RescalePlan& planned, std::set<std::string> known_slow)
      : planned_(planned), known_slow_(std::move(known_slow)) {}

  // Takes the flows as they are `elapsed` after the attempt began. Judges them every few seconds.
  std::optional<Suspicion> Observe(const Flows& flows, absl::Duration elapsed);

 private:
  // The flow that will end last.
  struct Laggard {
    FlowEnds ends;
    int64_t remaining_bytes = 0;
    // At most, in bytes a second: of the flow, and of all that its source sends.
    double speed = 0;
    double source_speed = 0;
  };

  // Also updates `shown_speeds_`.
  std::optional<Laggard> FindLaggard(const Flows& flows);
  // By holder, its boxes among those that the laggard has yet to bring. Leaves out holders that are
  // known not to reach `speed`. Sets `replaceable_bytes` to what they have between them.
  std::map<std::string, std::vector<TensorBox>> FindOffers(const Laggard& laggard, double speed,
                                                           int64_t& replaceable_bytes) const;

  const RescalePlan& planned_;
  const std::set<std::string> known_slow_;
  absl::Duration window_ = absl::Seconds(2);
  absl::Duration window_start_;
  Flows at_window_start_;
  // By source, the most that it has been seen to send in a second.
  std::map<std::string, double> shown_speeds_;
  // By holder, how often it has been put to the test.
  std::map<std::string, int> tests_;
};

}  // namespace ptc
