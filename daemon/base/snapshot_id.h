#pragma once

#include <compare>
#include <cstdint>

namespace ptc {

// Names a snapshot within one job.
struct SnapshotId {
  int64_t generation = 0;
  int64_t step = 0;

  friend auto operator<=>(const SnapshotId&, const SnapshotId&) = default;
};

}  // namespace ptc
