#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/checkpoint/safetensors.h"
#include "daemon/checkpoint/snapshot_reader.h"

namespace ptc::checkpoint {

// Some shards of a snapshot as a safetensors file, any range of which is assembled on demand.
// Immutable.
class StateFile {
 public:
  // The shards have different names, and their pieces refer to the snapshot's manifest.
  static absl::StatusOr<StateFile> Of(std::vector<Shard> shards,
                                      std::map<std::string, std::string> metadata = {});

  int64_t size_bytes() const { return header_.file_bytes; }

  // Fails if ranks saved different bytes for one of its tensors, so that it has no one content.
  absl::Status CheckReplicasAgree(const SnapshotReader& snapshot) const;
  // Fills `out`, which lies within the file.
  absl::Status Read(SnapshotReader& snapshot, int64_t offset, absl::Span<char> out) const;

 private:
  // The same, for a range that cuts no element.
  absl::Status ReadElements(SnapshotReader& snapshot, Range range, std::byte* out) const;

  struct Entry {
    Shard shard;
    Range bytes;
    bool padded = false;
  };

  Header header_;
  // In the order of their bytes, without the empty ones.
  std::vector<Entry> entries_;
};

// Each tensor whole and once: no per-rank value, and no serialised one.
absl::StatusOr<std::vector<Shard>> WholeTensors(const Manifest& manifest);

}  // namespace ptc::checkpoint
