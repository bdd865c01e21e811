#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "daemon/store/arena.h"
#include "daemon/store/store.h"
#include "daemon/transport/flow_meter.h"
#include "daemon/transport/inbox.h"
#include "daemon/transport/transport.h"

namespace ptc {

struct Fetch {
  struct Item {
    std::string source;
    TensorBox box;
    // The source is receiving exactly this box itself.
    bool relayed = false;
    // The plan's Transfer::bundle, by which a relay and its receivers pull in one order.
    int bundle = 0;
  };

  v1::SnapshotRef snapshot;
  std::vector<Item> items;
  // Asked between chunks, from several threads. An error ends the fetch.
  std::function<absl::Status()> proceed;
  // If set, other nodes can read the slices from here as they arrive.
  Inbox* inbox = nullptr;
  // If set, counts the bytes as they arrive.
  std::atomic<int64_t>* moved_bytes = nullptr;
  // Training is paused for it, so it may take the GPUs.
  bool use_gpu = false;
  // If set, measures the items that are not relayed.
  FlowMeter* meter = nullptr;
};

// Pulls the items into one new block, a bounded number of chunks at a time. The part is in no
// store yet. All or nothing. A chunk that is damaged, or whose source cannot be reached, is tried
// again. A source that is dead or frozen fails the fetch within seconds, with Unavailable.
absl::StatusOr<StoredPart> RunFetch(const Fetch& fetch, Transport& transport, Arena& arena);

// What a fetch has brought, even if it has failed.
struct Fetched {
  absl::Status status;
  // Has exactly the slices that arrived. Without a block if the fetch could not begin.
  StoredPart part;
  // By the offset of each piece, the index of the item that it belongs to.
  absl::flat_hash_map<int64_t, int> items;
};
// RunFetch, but not all or nothing.
Fetched RunPartialFetch(const Fetch& fetch, Transport& transport, Arena& arena);

// The source that is to blame for an error of RunFetch, if one is. WithContext loses this.
std::optional<std::string> FailedSource(const absl::Status& status);

}  // namespace ptc
