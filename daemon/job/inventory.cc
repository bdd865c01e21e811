#include "daemon/job/inventory.h"

#include "absl/container/flat_hash_set.h"
#include "daemon/job/fan_out.h"
#include "daemon/transport/peer_client.h"
#include "ptc/status.h"

namespace ptc {
namespace {

absl::StatusOr<Holdings> Ask(const Node& node, const std::string& holder,
                             const v1::InventoryRequest& request, const Manifest& manifest,
                             int64_t& held_bytes) {
  absl::StatusOr<v1::InventoryReply> reply = node.peers.Call(holder, request);
  // The connection may have been to a daemon that has restarted since.
  if (absl::IsUnavailable(reply.status())) reply = node.peers.Call(holder, request);
  PTC_RETURN_IF_ERROR(reply.status());
  held_bytes = reply->held_bytes();
  Holdings holdings{.node = holder};
  for (const v1::KeyedBox& keyed : reply->boxes()) {
    PTC_ASSIGN_OR_RETURN(Box box, FromProto(keyed.bounds()));
    const std::optional<int> tensor = manifest.Find(keyed.key());
    if (!tensor || manifest.tensors()[*tensor].shape.size() != box.size()) {
      return absl::DataLossError("node '" + holder + "' holds a tensor that the snapshot lacks");
    }
    holdings.regions.push_back({*tensor, std::move(box)});
  }
  return holdings;
}

}  // namespace

v1::InventoryReply ServeInventory(Store& store, const v1::InventoryRequest& request) {
  const absl::flat_hash_set<std::string> keys(request.keys().begin(), request.keys().end());
  absl::flat_hash_set<TensorBox> listed;
  v1::InventoryReply reply;
  for (const StoredPart& part :
       store.PartsForPeer({request.snapshot().generation(), request.snapshot().step()})) {
    reply.set_held_bytes(reply.held_bytes() + part.block->size_bytes());
    for (const Contents::Piece& piece : part.contents->pieces()) {
      if (!keys.empty() && !keys.contains(piece.key)) continue;
      const TensorBox box{piece.key, piece.view.box, piece.element_bytes};
      if (listed.insert(box).second) ToProto(box, *reply.add_boxes());
    }
  }
  return reply;
}

absl::Status Inventory::Explain(const absl::Status& error) const {
  if (silent.empty()) return error;
  return {error.code(), absl::StrCat(error.message(), " (", silent, ")")};
}

Inventory TakeInventory(const Node& node, const std::vector<std::string>& holders,
                        const v1::InventoryRequest& request, const Manifest& manifest) {
  std::vector<absl::StatusOr<Holdings>> answers(holders.size());
  std::vector<int64_t> held_bytes(holders.size());
  FanOut(holders.size(),
         [&](size_t i) { answers[i] = Ask(node, holders[i], request, manifest, held_bytes[i]); });
  Inventory inventory;
  for (size_t i = 0; i < holders.size(); ++i) {
    absl::StatusOr<Holdings>& answer = answers[i];
    inventory.held_bytes[holders[i]] = held_bytes[i];
    if (answer.ok()) {
      inventory.holdings.push_back(*std::move(answer));
    } else {
      absl::StrAppend(&inventory.silent, inventory.silent.empty() ? "" : "; ",
                      answer.status().message());
    }
  }
  return inventory;
}

TensorBox BoxOf(const Manifest& manifest, const Region& region) {
  const Tensor& tensor = manifest.tensors()[region.tensor];
  return {tensor.Key(), region.box, ElementBytes(tensor.dtype)};
}

}  // namespace ptc
