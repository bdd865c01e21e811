#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/job/node.h"
#include "daemon/transport/fetch.h"
#include "ptc/planner.h"
#include "ptc/v1/peer.pb.h"

namespace ptc {

// The coordinator's side of one attempt at a plan's transfers.
class Delivery {
 public:
  // `purpose` is a request without transfers. The transfers refer to `nodes` and `manifest`.
  Delivery(const Node& node, const v1::PrefetchRequest& purpose, const Manifest& manifest,
           absl::Span<const NodeTraffic> nodes, absl::Span<const Transfer> transfers);

  // All that the receivers will read.
  const std::vector<Fetch::Item>& items() const { return items_; }

  // Returns once all has arrived, something has failed, or `proceed` fails, which it calls several
  // times a second.
  absl::Status Run(absl::FunctionRef<absl::Status()> proceed);
  int64_t moved_bytes() const;
  // After Run has failed: the source that is to blame, if one is.
  const std::string& failed_source() const { return failed_source_; }

  // Has the receivers drop what they have got.
  absl::Status Discard();

 private:
  struct Recipient {
    std::string node;
    // Its transfers are cleared once the node has them.
    v1::PrefetchRequest request;
    v1::PrefetchReply progress;
    absl::Status status;
    absl::Time last_answer;
  };

  void Ask(Recipient& recipient) const;
  // OK also while the node may yet answer.
  absl::Status Judge(const Recipient& recipient) const;

  const Node& node_;
  std::vector<Fetch::Item> items_;
  std::vector<Recipient> recipients_;
  std::string failed_source_;
};

}  // namespace ptc
