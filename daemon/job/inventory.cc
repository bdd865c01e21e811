#include "daemon/job/inventory.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "daemon/base/fault_point.h"
#include "daemon/cluster/membership.h"
#include "daemon/job/fan_out.h"
#include "daemon/transport/peer_client.h"
#include "ptc/status.h"

namespace ptc {
namespace {

absl::StatusOr<Holdings> Ask(const Node& node, const std::string& holder,
                             const v1::InventoryRequest& request, const Manifest& manifest,
                             v1::InventoryReply& totals) {
  PTC_ASSIGN_OR_RETURN(v1::InventoryReply reply, AskInventory(node, holder, request));
  Holdings holdings{.node = holder};
  for (const v1::KeyedBox& keyed : reply.boxes()) {
    PTC_ASSIGN_OR_RETURN(Box box, FromProto(keyed.bounds()));
    const std::optional<int> tensor = manifest.Find(keyed.key());
    if (!tensor || manifest.tensors()[*tensor].shape.size() != box.size()) {
      return absl::DataLossError("node '" + holder + "' holds a tensor that the snapshot lacks");
    }
    holdings.regions.push_back({*tensor, std::move(box)});
  }
  reply.clear_boxes();
  totals = reply;
  return holdings;
}

std::vector<int> PiecesAskedFor(const StoredPart& part,
                                const absl::flat_hash_set<std::string>& keys) {
  std::vector<int> pieces;
  for (int i = 0; i < part.contents->pieces().size(); ++i) {
    if (keys.empty() || keys.contains(part.contents->pieces()[i].key)) pieces.push_back(i);
  }
  return pieces;
}

}  // namespace

v1::InventoryReply ServeInventory(Store& store, const v1::InventoryRequest& request) {
  const absl::flat_hash_set<std::string> keys(request.keys().begin(), request.keys().end());
  const SnapshotId snapshot{request.snapshot().generation(), request.snapshot().step()};
  if (request.verify()) {
    for (const StoredPart& part : store.Parts(snapshot)) {
      FaultPoint("verify.part");
      store.Verify(part, PiecesAskedFor(part, keys));
    }
  }
  absl::flat_hash_set<TensorBox> listed;
  v1::InventoryReply reply;
  // A pin keeps the snapshot for as long as it is needed, and no longer.
  for (const StoredPart& part :
       request.pin().empty() ? store.PartsForPeer(snapshot) : store.Parts(snapshot)) {
    if (request.saved_only() && !part.rank) continue;
    reply.set_held_bytes(reply.held_bytes() + part.block->size_bytes());
    if (part.rank) reply.set_saved_bytes(reply.saved_bytes() + part.block->size_bytes());
    for (const int index : PiecesAskedFor(part, keys)) {
      const Contents::Piece& piece = part.contents->pieces()[index];
      const TensorBox box{piece.key, piece.view.box, piece.element_bytes};
      if (listed.insert(box).second) ToProto(box, *reply.add_boxes());
    }
  }
  reply.set_corruptions(store.Corruptions(snapshot));
  return reply;
}

absl::StatusOr<v1::InventoryReply> AskInventory(const Node& node, const std::string& holder,
                                                const v1::InventoryRequest& request) {
  v1::InventoryReply reply;
  const auto ask = [&] {
    return node.peers.CallWatched(holder, "/ptc.v1.Peer/Inventory", request,
                                  [&](auto& input) { return reply.ParseFromCodedStream(&input); });
  };
  absl::Status status = ask();
  // The connection may have been to a daemon that has restarted since.
  if (absl::IsUnavailable(status)) status = ask();
  // To the caller DeadlineExceeded would mean that its own time is up.
  if (absl::IsDeadlineExceeded(status)) return absl::UnavailableError(status.message());
  PTC_RETURN_IF_ERROR(status);
  return reply;
}

v1::InventoryRequest TotalsOnly(v1::InventoryRequest request) {
  request.clear_verify();
  request.clear_keys();
  request.add_keys("");  // No tensor has this one.
  return request;
}

absl::Status Inventory::Explain(const absl::Status& error) const {
  std::vector<std::string> reasons;
  reasons.reserve(silent.size());
  for (const auto& [node, why] : silent) reasons.push_back(why);
  for (const auto& [node, reply] : totals) {
    if (reply.corruptions() > 0) reasons.push_back("node '" + node + "' has found corrupt bytes");
  }
  if (reasons.empty() || error.ok()) return error;
  return {error.code(), absl::StrCat(error.message(), " (", absl::StrJoin(reasons, "; "), ")")};
}

absl::Status Inventory::Judge(const Membership& membership, const absl::Status& error) const {
  absl::Status explained = Explain(error);
  if (!absl::IsDataLoss(error) || silent.empty()) return explained;
  PTC_ASSIGN_OR_RETURN(const std::shared_ptr<const Roll> roll, membership.CallRoll());
  const bool may_answer =
      std::ranges::any_of(silent, [&](const auto& entry) { return roll->contains(entry.first); });
  return may_answer ? absl::UnavailableError(explained.message()) : explained;
}

Inventory TakeInventory(const Node& node, const std::vector<std::string>& holders,
                        const v1::InventoryRequest& request, const Manifest& manifest) {
  std::vector<absl::StatusOr<Holdings>> answers(holders.size());
  std::vector<v1::InventoryReply> totals(holders.size());
  FanOut(holders.size(),
         [&](size_t i) { answers[i] = Ask(node, holders[i], request, manifest, totals[i]); });
  Inventory inventory;
  for (size_t i = 0; i < holders.size(); ++i) {
    absl::StatusOr<Holdings>& answer = answers[i];
    if (answer.ok()) {
      inventory.holdings.push_back(*std::move(answer));
      inventory.totals[holders[i]] = totals[i];
    } else {
      inventory.silent[holders[i]] = std::string(answer.status().message());
    }
  }
  return inventory;
}

TensorBox BoxOf(const Manifest& manifest, const Region& region) {
  const Tensor& tensor = manifest.tensors()[region.tensor];
  return {tensor.Key(), region.box, ElementBytes(tensor.dtype)};
}

}  // namespace ptc
