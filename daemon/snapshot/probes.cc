#include "daemon/snapshot/probes.h"

#include <algorithm>
#include <map>

#include "daemon/base/checksum.h"
#include "daemon/base/fan_out.h"
#include "ptc/status.h"

namespace ptc {

absl::StatusOr<v1::DigestReply> ServeDigests(const Store& store, const v1::DigestRequest& request) {
  absl::Status lacking = absl::NotFoundError("it no longer has a part that it reported");
  const auto parts = store.Parts({request.snapshot().generation(), request.snapshot().step()});
  v1::DigestReply reply;
  for (const v1::DigestRequest::Probe& probe : request.probes()) {
    const auto part = std::ranges::find(parts, std::optional(probe.rank()), &StoredPart::rank);
    if (part == parts.end() || probe.piece() < 0 ||
        probe.piece() >= part->contents->pieces().size()) {
      return lacking;
    }
    const Contents::Piece& piece = part->contents->pieces()[probe.piece()];
    View view = piece.view;
    PTC_ASSIGN_OR_RETURN(view.box, FromProto(probe.bounds()));
    if (view.box.size() != piece.view.box.size() ||
        Intersect(view.box, piece.view.box) != view.box) {
      return lacking;
    }
    for (size_t d = 0; d < view.box.size(); ++d) {
      view.offset_bytes += (view.box[d].begin - piece.view.box[d].begin) * view.strides_bytes[d];
    }
    reply.add_digests(Checksum(part->block->data(), view, piece.element_bytes));
  }
  return reply;
}

absl::StatusOr<std::vector<uint64_t>> DigestProbes(Peers& peers, const v1::SnapshotRef& snapshot,
                                                   absl::Span<const Device> ranks,
                                                   absl::Span<const ReplicaCheck::Probe> probes) {
  std::map<std::string, std::vector<size_t>> by_node;
  for (size_t i = 0; i < probes.size(); ++i) by_node[ranks[probes[i].rank].node].push_back(i);
  const std::vector<std::pair<std::string, std::vector<size_t>>> asked(by_node.begin(),
                                                                       by_node.end());

  std::vector<uint64_t> digests(probes.size());
  const auto ask = [&](const std::string& holder,
                       const std::vector<size_t>& indices) -> absl::Status {
    // So that no call outlasts its deadline, however much a node has to hash.
    constexpr int64_t kElementsPerCall = 1 << 28;
    for (size_t next = 0; next < indices.size();) {
      const size_t first = next;
      v1::DigestRequest request;
      *request.mutable_snapshot() = snapshot;
      for (int64_t elements = 0; next < indices.size() && elements < kElementsPerCall; ++next) {
        const ReplicaCheck::Probe& wanted = probes[indices[next]];
        v1::DigestRequest::Probe& probe = *request.add_probes();
        probe.set_rank(wanted.rank);
        probe.set_piece(wanted.piece);
        ToProto(wanted.box, *probe.mutable_bounds());
        elements += Volume(wanted.box);
      }
      PTC_ASSIGN_OR_RETURN(const v1::DigestReply reply, peers.Call(holder, rpc::kDigest, request));
      if (reply.digests_size() != request.probes_size()) {
        return absl::InternalError("digests are missing");
      }
      for (int i = 0; i < reply.digests_size(); ++i) digests[indices[first + i]] = reply.digests(i);
    }
    return absl::OkStatus();
  };
  std::vector<absl::Status> results(asked.size());
  FanOut(asked.size(), [&](size_t i) { results[i] = ask(asked[i].first, asked[i].second); });
  for (const absl::Status& result : results) PTC_RETURN_IF_ERROR(result);
  return digests;
}

}  // namespace ptc
