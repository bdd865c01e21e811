// Who holds what of a snapshot. The catalog names only the nodes; each answers for its own memory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/job/node.h"
#include "daemon/store/store.h"
#include "ptc/manifest.h"
#include "ptc/planner.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

v1::InventoryReply ServeInventory(Store& store, const v1::InventoryRequest& request);

struct Inventory {
  // Of the holders that answered.
  std::vector<Holdings> holdings;
  // The memory that the snapshot takes on each.
  std::map<std::string, int64_t> held_bytes;
  // Why the others did not; empty if all did.
  std::string silent;

  // `error`, saying also which holders did not answer.
  absl::Status Explain(const absl::Status& error) const;
};

// Asks `holders` what they have of the tensors in `request`.
Inventory TakeInventory(const Node& node, const std::vector<std::string>& holders,
                        const v1::InventoryRequest& request, const Manifest& manifest);

TensorBox BoxOf(const Manifest& manifest, const Region& region);

}  // namespace ptc
