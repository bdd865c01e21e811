#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "daemon/store/contents.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// Boxes travel in slices of at most this size, and small slices share a chunk. Every node cuts a
// box in the same way, so that a relay can pass on each slice as it arrives.
inline constexpr int64_t kSliceBytes = 1 << 20;
inline constexpr int64_t kChunkBytes = 2 << 20;

// Carries chunks between nodes. Receivers pull. Thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // Writes `slices`, packed one after another, to `target`, and returns how many it wrote: all,
  // unless they are `relayed` and the rest has not reached `source` yet. Returns within seconds.
  // Fails with DataLoss if the chunk was damaged on its way; it may then be pulled again.
  virtual absl::StatusOr<int> Pull(const std::string& source, const v1::SnapshotRef& snapshot,
                                   absl::Span<const TensorBox> slices, bool relayed,
                                   std::byte* target) = 0;
};

}  // namespace ptc
