#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/snapshot/inventory.h"
#include "daemon/store/store.h"
#include "daemon/transport/fetch.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// Proves that what some nodes have sent was not corrupt in their memory. A chunk's checksum covers
// only its way, and a piece's digest only the whole piece, so the sources verify what was read from
// them once it has been read.
class SourceCheck {
 public:
  // Before the first read.
  SourceCheck(const InventoryClient& inventories, const v1::SnapshotRef& snapshot,
              absl::Span<const Fetch::Item> items);

  // The sources whose bytes cannot be trusted, and why. DataLoss: it has found corrupt bytes, which
  // it no longer offers. Any other error: it could not be checked.
  using Faults = std::map<std::string, absl::Status>;
  // After the last read. Adds to the `faults` that are known, and does not ask those sources.
  Faults Finish(Proceed proceed, Faults faults = {}) const;

 private:
  struct Source {
    std::string node;
    // By tensor key.
    std::map<std::string, std::vector<Box>> read;
    absl::StatusOr<v1::InventoryReply> before = absl::UnknownError("not asked yet");
  };

  absl::Status Check(const Source& source, Proceed proceed) const;

  const InventoryClient& inventories_;
  v1::InventoryRequest question_;
  std::vector<Source> sources_;
};

// RunFetch with a SourceCheck. If that fails, so does this, and `blamed` is the source that cannot
// be reached, if there is one.
absl::StatusOr<StoredPart> FetchChecked(const Fetch& fetch, const InventoryClient& inventories,
                                        Transport& transport, Arena& arena, std::string& blamed);

}  // namespace ptc
