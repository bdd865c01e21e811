#include "daemon/job/source_check.h"

#include <map>
#include <set>

#include "daemon/job/fan_out.h"
#include "daemon/job/inventory.h"

namespace ptc {

SourceCheck::SourceCheck(const Node& node, const v1::SnapshotRef& snapshot,
                         absl::Span<const Fetch::Item> items)
    : node_(node) {
  std::map<std::string, std::set<std::string>> keys;
  for (const Fetch::Item& item : items) {
    if (!item.relayed) keys[item.source].insert(item.box.key);
  }
  for (const auto& [name, read] : keys) {
    Source& source = sources_.emplace_back(Source{name});
    *source.question.mutable_snapshot() = snapshot;
    source.question.set_verify(true);
    source.question.mutable_keys()->Assign(read.begin(), read.end());
  }
  FanOut(sources_.size(), [&](size_t i) {
    sources_[i].before = AskInventory(node_, sources_[i].node, TotalsOnly(sources_[i].question));
  });
}

SourceCheck::Result SourceCheck::Finish() const {
  std::vector<absl::StatusOr<v1::InventoryReply>> after(sources_.size());
  FanOut(sources_.size(), [&](size_t i) {
    const Source& source = sources_[i];
    after[i] =
        source.before.ok() ? AskInventory(node_, source.node, source.question) : source.before;
    // It dropped the snapshot before it was asked.
    if (after[i].ok() && after[i]->held_bytes() == 0) {
      after[i] = absl::NotFoundError("node '" + source.node + "' no longer has the snapshot");
    }
  });
  Result result;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    if (!after[i].ok()) {
      result.silent = source.node;
      result.silence = after[i].status();
    } else if (after[i]->corruptions() != source.before->corruptions()) {
      result.corrupt = source.node;
    }
  }
  return result;
}

absl::StatusOr<StoredPart> FetchChecked(const Node& node, const Fetch& fetch, std::string& blamed) {
  const SourceCheck check(node, fetch.snapshot, fetch.items);
  absl::StatusOr<StoredPart> part = RunFetch(fetch, node.transport, node.arena);
  if (!part.ok()) {
    blamed = FailedSource(part.status()).value_or("");
    return part;
  }
  const SourceCheck::Result result = check.Finish();
  if (result.corrupt.empty() && result.silent.empty()) return part;
  blamed = result.silent;
  if (!blamed.empty()) return result.silence;
  return absl::DataLossError("node '" + result.corrupt + "' has found corrupt bytes");
}

}  // namespace ptc
