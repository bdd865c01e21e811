// What the workers of the simulated job have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/base/mutex.h"
#include "tests/sim/model.h"
#include "tests/sim/world.h"

namespace ptc::sim {

// The ranks of one generation, which make their steps together.
class Collective {
 public:
  explicit Collective(int size) : reached_(size, -1) {}

  int size() const { return static_cast<int>(reached_.size()); }
  // Waits until all ranks have come to `step`. False if one has gone, or is a minute late.
  bool Meet(int rank, int64_t step);
  void Leave();

  // Since when all ranks have been training; null if they have not begun, or one has gone.
  std::optional<Instant> intact_since() const { return broken_ ? std::nullopt : begun_; }
  // The last that all have come to.
  int64_t step() const;

 private:
  Mutex mutex_;
  std::vector<int64_t> reached_;
  std::optional<Instant> begun_;
  bool broken_ = false;
};

struct Training {
  absl::Duration step_time;
  int save_steps = 1;
  // If not 0, steps that are multiples of it are saved with unequal replicas.
  int unequal_steps = 0;
  // Whether the next generation's workers attach early.
  bool early = false;
  // By generation.
  std::map<int64_t, std::shared_ptr<Collective>> collectives;
  // Told of each load, with null if it found no snapshot.
  std::function<void(int64_t generation, std::optional<SnapshotId>)> on_load;
};

}  // namespace ptc::sim
