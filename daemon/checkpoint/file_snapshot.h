// Brings a snapshot from files into the memory of a job's nodes.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/checkpoint/work.h"
#include "daemon/node/pin.h"
#include "ptc/manifest/manifest.h"
#include "ptc/plan/planner.h"
#include "ptc/v1/checkpoint_peer.pb.h"

namespace ptc::checkpoint {

// A snapshot in files that this node can read.
struct FileSnapshot {
  // A region of at most kExtentBytes, packed row-major in one of the files.
  struct Extent {
    Region region;
    int file = 0;
    int64_t offset_bytes = 0;
    std::optional<uint64_t> checksum;
  };

  // Its step, and what is to be known of its tensors. With generation 0 it gets a new number.
  v1::SnapshotRecord record;
  Manifest manifest;
  std::vector<v1::FileVersion> files;
  // They cover the manifest's tensors, and do not overlap.
  std::vector<Extent> extents;
};

// Has each node of `target` read what its ranks will load; between them they get every byte. A node
// that does not see the files reads them through this one. Ranks are dealt in the listed order.
// The job does not know the snapshot yet: it lasts as long as the pin, whose record is fit to
// commit.
absl::StatusOr<std::unique_ptr<Pin>> LoadFromFiles(const Node& node,
                                                   const std::shared_ptr<LocalJob>& job,
                                                   const FileSnapshot& source, const Spec& spec,
                                                   Target target, const CallContext& call_context,
                                                   Progress& progress);

}  // namespace ptc::checkpoint
