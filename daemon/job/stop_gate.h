#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ptc/v1/peer.pb.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// A node's side of the agreement on a stop step, for one job. Thread-safe, and never blocks.
//
// The coordinator has every node hold its ranks' should_stop calls and report the highest step that
// they have passed. It then publishes the highest of all plus one in the job's record, which ends
// the holds. So no rank has passed that step before it knows of it, and none is waited for.
//
// Calls that name a generation other than the current one do nothing.
class StopGate {
 public:
  // A hold ends by itself after this, so that training goes on if the catalog is unreachable.
  static constexpr absl::Duration kHoldLimit = absl::Seconds(20);

  void Update(const v1::JobRecord& job);

  void Attached(int64_t generation, int rank);
  void Saved(int64_t generation, int rank, int64_t step);
  void Detached(int64_t generation, int rank);

  // Does nothing unless `operation` is under way and has no stop yet.
  void Hold(int64_t operation, absl::Time now);
  v1::WorkersReply Describe(int64_t operation, absl::Time now) const;

  // A rank's should_stop: the rescale to stop for, or 0 to go on. Null while calls are held.
  // `generation` may also be the one before the current, whose ranks may still have to be told.
  std::optional<int64_t> Pass(int64_t generation, int rank, int64_t step, absl::Time now);

 private:
  struct Rank {
    bool attached = true;
    int64_t saved_step = -1;
    // The last rescale that it has stopped for.
    int64_t stopped_for = 0;
  };
  struct Stop {
    int64_t operation = 0;
    int64_t step = 0;
    absl::Time time;
  };
  struct Generation {
    int64_t number = 0;
    std::map<int, Rank> ranks;
    std::vector<v1::GenerationRecord::Stop> stops;
    std::optional<int64_t> passed_step;
    std::optional<absl::Time> held_until;
    // The last rescale whose hold ran out.
    int64_t missed = 0;
    // The first rank to be told of the last stop.
    Stop told;
  };

  mutable absl::Mutex mutex_;
  Generation current_ ABSL_GUARDED_BY(mutex_);
  Generation previous_ ABSL_GUARDED_BY(mutex_);
  // The rescale under way, until it has a stop; else 0.
  int64_t undecided_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ptc
