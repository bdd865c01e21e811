#include "daemon/job/delivery.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "daemon/cluster/membership.h"
#include "daemon/job/fan_out.h"
#include "daemon/job/inventory.h"
#include "daemon/transport/peer_client.h"
#include "ptc/status.h"

namespace ptc {

Delivery::Delivery(const Node& node, const v1::PrefetchRequest& purpose, const Manifest& manifest,
                   absl::Span<const NodeTraffic> nodes, absl::Span<const Transfer> transfers)
    : node_(node), recipients_(nodes.size()) {
  for (const Transfer& transfer : transfers) {
    Recipient& recipient = recipients_[transfer.receiver];
    if (recipient.node.empty()) {
      recipient = {
          .node = nodes[transfer.receiver].name, .request = purpose, .last_answer = absl::Now()};
    }
    const Fetch::Item& item = items_.emplace_back(Fetch::Item{nodes[transfer.source].name,
                                                              BoxOf(manifest, transfer.region),
                                                              transfer.relayed, transfer.bundle});
    v1::PrefetchRequest::Transfer& out = *recipient.request.add_transfers();
    out.set_source(item.source);
    out.set_relayed(item.relayed);
    out.set_bundle(item.bundle);
    ToProto(item.box, *out.mutable_box());
  }
  std::erase_if(recipients_, [](const Recipient& recipient) { return recipient.node.empty(); });
}

void Delivery::Ask(Recipient& recipient) const {
  v1::PrefetchReply reply;
  recipient.status =
      node_.peers.CallWatched(recipient.node, "/ptc.v1.Peer/Prefetch", recipient.request,
                              [&](auto& input) { return reply.ParseFromCodedStream(&input); });
  if (!recipient.status.ok()) return;
  recipient.request.clear_transfers();
  recipient.progress = reply;
  recipient.last_answer = absl::Now();
}

absl::Status Delivery::Judge(const Recipient& recipient) const {
  // For how long a node that is alive may fail to answer.
  constexpr absl::Duration kSilenceLimit = absl::Seconds(15);
  const absl::Status& status = recipient.status;
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return status;
  if (absl::Now() > recipient.last_answer + kSilenceLimit) {
    return absl::UnavailableError(status.message());
  }
  absl::SleepFor(absl::Milliseconds(50));
  return node_.membership.CheckAlive({recipient.node});
}

absl::Status Delivery::Run(absl::FunctionRef<absl::Status()> proceed) {
  const auto done = [](const Recipient& recipient) { return recipient.progress.done(); };
  while (!std::ranges::all_of(recipients_, done)) {
    PTC_RETURN_IF_ERROR(proceed());
    FanOut(recipients_.size(), [&](size_t i) {
      if (!done(recipients_[i])) Ask(recipients_[i]);
    });
    for (const Recipient& recipient : recipients_) {
      if (const absl::Status status = Judge(recipient); !status.ok()) {
        // To callers DataLoss would mean that no copy is left.
        return {absl::IsDataLoss(status) ? absl::StatusCode::kUnavailable : status.code(),
                absl::StrCat("the transfer failed: ", status.message())};
      }
      if (recipient.progress.failed_source().empty()) continue;
      failed_source_ = recipient.progress.failed_source();
      return absl::UnavailableError("the transfer failed: " + recipient.progress.failure());
    }
  }
  return absl::OkStatus();
}

int64_t Delivery::moved_bytes() const {
  int64_t total_bytes = 0;
  for (const Recipient& recipient : recipients_) total_bytes += recipient.progress.moved_bytes();
  return total_bytes;
}

absl::Status Delivery::Discard() {
  FanOut(recipients_.size(), [&](size_t i) {
    Recipient& recipient = recipients_[i];
    recipient.request.clear_transfers();
    recipient.request.set_discard(true);
    recipient.last_answer = absl::Now();
    do {
      Ask(recipient);
    } while (!recipient.status.ok() && Judge(recipient).ok());
  });
  for (const Recipient& recipient : recipients_) {
    PTC_RETURN_IF_ERROR(WithContext(recipient.status, "the transfer failed"));
  }
  return absl::OkStatus();
}

}  // namespace ptc
