#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/job/node.h"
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
  SourceCheck(const Node& node, const v1::SnapshotRef& snapshot,
              absl::Span<const Fetch::Item> items);

  struct Result {
    // A source that has found corrupt bytes, which it no longer offers; else empty.
    std::string corrupt;
    // One that could not be asked, and why.
    std::string silent;
    absl::Status silence;
  };
  // After the last read.
  Result Finish() const;

 private:
  struct Source {
    std::string node;
    v1::InventoryRequest question;
    absl::StatusOr<v1::InventoryReply> before = absl::UnknownError("not asked yet");
  };

  const Node& node_;
  std::vector<Source> sources_;
};

// RunFetch with a SourceCheck. If that fails, so does this, and `blamed` is the source that cannot
// be reached, if there is one.
absl::StatusOr<StoredPart> FetchChecked(const Node& node, const Fetch& fetch, std::string& blamed);

}  // namespace ptc
