// Who holds what of a snapshot. The catalog names only the nodes; each answers for its own memory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/snapshot/node.h"
#include "daemon/store/store.h"
#include "daemon/store/verifier.h"
#include "ptc/manifest/manifest.h"
#include "ptc/plan/planner.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// Is asked now and then during a long wait, perhaps from several threads. An error ends the wait.
using Proceed = absl::FunctionRef<absl::Status()>;

// The parts but those that a rescale has brought and not yet committed. Their source may still turn
// out to be corrupt, which their own digests would not show. `placed_by` is the snapshot's as the
// reader knows it, which may be later than in `job`.
std::vector<StoredPart> CheckedParts(std::vector<StoredPart> parts, const v1::JobRecord& job,
                                     int64_t placed_by);

// Leaves out `room_bytes`.
v1::InventoryReply ServeInventory(Store& store, Verifier& verifier, const v1::JobRecord& job,
                                  const v1::InventoryRequest& request);

// Gives up on a frozen node within seconds. One that is verifying gets as long as it makes
// progress, or until `proceed` fails.
absl::StatusOr<v1::InventoryReply> AskInventory(const Node& node, const std::string& holder,
                                                v1::InventoryRequest request,
                                                Proceed proceed = absl::OkStatus);
// The same question, but for no boxes.
v1::InventoryRequest TotalsOnly(v1::InventoryRequest request);

struct Inventory {
  // Of the holders that answered.
  std::vector<Holdings> holdings;
  // Their replies, without the boxes.
  std::map<std::string, v1::InventoryReply> totals;
  // The others, and why they did not.
  std::map<std::string, std::string> silent;

  // `error`, saying also which holders did not answer, or have found corrupt bytes.
  absl::Status Explain(const absl::Status& error) const;
  // The same, but DataLoss becomes Unavailable unless all the silent holders are dead.
  absl::Status Judge(const Membership& membership, const absl::Status& error) const;
};

// Asks `holders` what they have of the tensors in `request`.
Inventory TakeInventory(const Node& node, const std::vector<std::string>& holders,
                        const v1::InventoryRequest& request, const Manifest& manifest,
                        Proceed proceed = absl::OkStatus);

TensorBox BoxOf(const Manifest& manifest, const Region& region);

}  // namespace ptc
